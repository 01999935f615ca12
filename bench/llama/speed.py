"""Tokens a second from llama-bench, with stock `-fa on`, stock `-fa off` and ours in turn."""

import json
import os
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from ..timing import Measure, alternate
from .programs import MODEL, Command, check_log, command, launch
from .shapes import SHAPES, write_model

SIDES = {"-fa on": ("on", False), "-fa off": ("off", False), "bandattn": ("on", True)}
QUANTISED = ("q8_0", "q4_0")
DEEP, DEEP_SPEEDUP, DEEP_QUANTISED_PROMPT = 3000, 1.7, 4
NOISE = 0.03  # how far under 1 the median of a few ratios can fall when the two sides are level


@contextmanager
def stepped(words: Command, ours: bool) -> Iterator[Measure]:
    """A llama-bench that runs one of its tests each time that it is measured.

    Filling the cache takes far longer than a test, and llama-bench does it only once for tests at
    one depth. So each side keeps its process, which is stopped while the others run. It stops
    while it sets up its next context, before the warm-up and so before the clock starts.
    """
    started: list[subprocess.Popen[str]] = []

    def step() -> float:
        if started:
            os.killpg(started[0].pid, signal.SIGCONT)
        else:
            started.append(
                subprocess.Popen(
                    words,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    process_group=0,
                )
            )
        if not (line := next(started[0].stdout or iter([]), "")):
            finish()
        os.killpg(started[0].pid, signal.SIGSTOP)
        return float(json.loads(line)["avg_ts"])

    def finish() -> None:
        os.killpg(started[0].pid, signal.SIGCONT)
        started[0].communicate()
        log.seek(0)
        check_log(log.read(), started[0].returncode, ours)

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            yield step
            finish()
        finally:
            if started and started[0].poll() is None:
                os.killpg(started[0].pid, signal.SIGKILL)


def _sides(args: Namespace) -> dict[str, tuple[str, bool]]:
    """llama.cpp takes quantised values only with flash attention."""
    return {
        name: side for name, side in SIDES.items() if side[0] == "on" or args.cache not in QUANTISED
    }


def _rates(
    args: Namespace, depth: int, model: Path = MODEL, *extra: object
) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """Each side's tokens a second in each round: of the prompt, and then of generation."""
    rounds = args.rounds if depth else 3 * args.rounds  # a small margin needs more of them
    options = ["-r", 1, "-o", "jsonl", "-d", depth, "-ctk", args.cache, "-ctv", args.cache]
    options += ["-p", ",".join([str(args.prompt)] * rounds)]
    options += ["-n", ",".join([str(args.generate)] * rounds)]
    with ExitStack() as stack:
        measures = {
            name: stack.enter_context(
                stepped(
                    launch(
                        command(
                            "llama-bench", args.threads, "-fa", flash, *options, *extra, model=model
                        ),
                        ours,
                    ),
                    ours,
                )
            )
            for name, (flash, ours) in _sides(args).items()
        }
        rates = {test: alternate(measures, rounds) for test in ("prompt", "generation")}
    yield from rates.items()


def _speedup(rates: dict[str, list[float]], peer: str) -> float:
    return median(a / b for a, b in zip(rates["bandattn"], rates[peer], strict=True))


def _target(args: Namespace, depth: int, test: str, peer: str) -> float:
    if peer == "-fa off":
        return 1 if depth >= DEEP else 0
    if depth < DEEP:
        return 1 - NOISE
    return DEEP_QUANTISED_PROMPT if test == "prompt" and args.cache in QUANTISED else DEEP_SPEEDUP


def check(args: Namespace) -> Iterator[str]:
    """Prints the table, and yields each target that is missed."""
    sides = list(_sides(args))
    peers = sides[:-1]
    print(f"| Depth | Test | {' | '.join([*sides, *(f'Against {peer}' for peer in peers)])} |")
    print("|--:|---|" + "--:|" * (len(sides) + len(peers)))
    for depth in args.depths:
        for test, rates in _rates(args, depth):
            speedups = {peer: _speedup(rates, peer) for peer in peers}
            cells = [f"{median(rates[side]):.1f}" for side in sides]
            cells += [f"{speedup:.2f}x" for speedup in speedups.values()]
            print(f"| {depth:,} | {test} | {' | '.join(cells)} |", flush=True)
            for peer, speedup in speedups.items():
                if speedup < _target(args, depth, test, peer):
                    yield f"{test} at depth {depth} is {speedup:.2f}x stock with {peer}"


def check_shapes(args: Namespace) -> Iterator[str]:
    """The same on larger models' layers, against the faster of the two stock settings."""
    sides = list(_sides(args))
    print(f"| Layers of | Depth | Test | {' | '.join(sides)} | Against the best stock |")
    print("|---|--:|---|" + "--:|" * (len(sides) + 1))
    for name in args.shapes:
        for depth in args.shape_depths:
            # Without -embd, a prompt would skip the last layer's feed-forward network.
            for test, rates in _rates(args, depth, write_model(name), "-embd", 1):
                speedup = min(_speedup(rates, peer) for peer in sides[:-1])
                cells = " | ".join(f"{median(rates[side]):.1f}" for side in sides)
                title = SHAPES[name].title
                print(f"| {title} | {depth:,} | {test} | {cells} | {speedup:.2f}x |", flush=True)
                if speedup < (1 if depth >= DEEP else 1 - NOISE):
                    yield f"{title}: {test} at depth {depth} is {speedup:.2f}x the best stock"
