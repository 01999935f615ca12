"""Alternating runs. A shared machine drifts, so only ratios within a round mean anything."""

import time
from collections.abc import Callable, Mapping
from statistics import median

Run = Callable[[], object]


def seconds_per_call(run: Run, at_least: float = 0.03) -> float:
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < at_least:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def alternate(runs: Mapping[str, Run], rounds: int) -> dict[str, list[float]]:
    """Each run's seconds in each round. Every other round goes backwards."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds_per_call(runs[name]))
    return times


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return median(a / b for a, b in zip(numerators, denominators, strict=True))
