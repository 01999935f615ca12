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
from typing import NamedTuple

from ..timing import Measure, alternate
from .programs import MODEL, Command, check_log, command, launch
from .shapes import SHAPES, write_model


class Side(NamedTuple):
    flash_attention: str
    ours: bool
    cache: str
    environment: tuple[str, ...] = ()


QUANTISED = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "f8_e4m3")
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


def _sides(args: Namespace) -> dict[str, Side]:
    """llama.cpp takes quantised values only with flash attention."""
    stock = ["on"] if args.cache in QUANTISED else ["on", "off"]
    return {
        **{f"-fa {setting}": Side(setting, False, args.cache) for setting in stock},
        "bandattn": Side("on", True, args.cache),
    }


def _rates(
    args: Namespace, sides: dict[str, Side], depth: int, model: Path = MODEL, *extra: object
) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """Each side's tokens a second in each round: of the prompt, and then of generation."""
    rounds = args.rounds if depth else 3 * args.rounds  # a small margin needs more of them
    options = ["-r", 1, "-o", "jsonl", "-d", depth, *extra]
    options += ["-p", ",".join([str(args.prompt)] * rounds)]
    options += ["-n", ",".join([str(args.generate)] * rounds)]
    with ExitStack() as stack:
        measures = {}
        for name, side in sides.items():
            own = ["-fa", side.flash_attention, "-ctk", side.cache, "-ctv", side.cache]
            words = command("llama-bench", args.threads, *own, *options, model=model)
            words = ["env", *side.environment, *launch(words, side.ours)]
            measures[name] = stack.enter_context(stepped(words, side.ours))
        rates = {test: alternate(measures, rounds) for test in ("prompt", "generation")}
    yield from rates.items()


def _speedup(rates: dict[str, list[float]], peer: str, side: str = "bandattn") -> float:
    return median(a / b for a, b in zip(rates[side], rates[peer], strict=True))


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
        for test, rates in _rates(args, _sides(args), depth):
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
            for test, rates in _rates(args, _sides(args), depth, write_model(name), "-embd", 1):
                speedup = min(_speedup(rates, peer) for peer in sides[:-1])
                cells = " | ".join(f"{median(rates[side]):.1f}" for side in sides)
                title = SHAPES[name].title
                print(f"| {title} | {depth:,} | {test} | {cells} | {speedup:.2f}x |", flush=True)
                if speedup < (1 if depth >= DEEP else 1 - NOISE):
                    yield f"{title}: {test} at depth {depth} is {speedup:.2f}x the best stock"


def check_caches(args: Namespace) -> Iterator[str]:
    """bandattn alone, on Qwen3 4B's layers: each cache against f16, and f16 without the integer
    kernels."""
    sides = {name: Side("on", True, name) for name in ("f16", *args.caches)}
    sides["f16, computed in f32"] = Side("on", True, "f16", ("BANDATTN_GGML_COMPUTE=f32",))
    print(
        f"| Cache, {args.cache_depth:,} deep | Test | bandattn | Against f16 |\n|---|---|--:|--:|"
    )
    for test, rates in _rates(args, sides, args.cache_depth, write_model("qwen3-4b"), "-embd", 1):
        for name in sides:
            speedup = _speedup(rates, "f16", name)
            print(f"| {name} | {test} | {median(rates[name]):.1f} | {speedup:.2f}x |", flush=True)
            if (name, test) == ("q8_0", "generation") and speedup < 1 - NOISE:
                yield f"generation with q8_0 is {speedup:.2f}x that with f16"
