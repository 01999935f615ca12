"""The speed of Ollama and whisper.cpp with bandattn, and of the copied file against the preload."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from statistics import median

from ..llama.programs import MODEL, convert_model
from ..llama.speed import stepped
from ..timing import Measure, alternate, median_ratio
from . import ollama, whisper
from .ways import HOSTS, THREADS, Way, installed

LEVEL = 0.97
# What is measured, the other side's figure, ours, the speedup and its floor.
Row = tuple[str, float, float, float, float]


def _row(name: str, theirs: list[float], ours: list[float], floor: float) -> Row:
    """From rates, which are higher when faster."""
    return name, median(theirs), median(ours), median_ratio(ours, theirs), floor


def _ollama_rates(
    servers: dict[str, ollama.Generate], sentences: int, test: str, rounds: int
) -> dict[str, list[float]]:
    """Each server's rate in each round. A new first word keeps Ollama from reusing its cache, and
    generation goes on from the last round's prompt."""
    filler = "The grass is green, and the sky is blue. " * sentences
    firsts = {
        name: iter(range(rounds, 0, -1)) if test == "prompt" else repeat(1) for name in servers
    }
    key, tokens = ("prompt_eval", 1) if test == "prompt" else ("eval", 12)

    def rate(name: str) -> float:
        answer = servers[name](f"{next(firsts[name])}. {filler}", tokens)
        return float(1e9 * answer[f"{key}_count"] / answer[f"{key}_duration"])

    return alternate({name: partial(rate, name) for name in servers}, rounds)


_SIDES: dict[str, tuple[Way, bool]] = {
    "stock": ("stock", True),
    "without flash attention": ("stock", False),
    "preload": ("preload", True),
    "copy": ("copy", True),
}


def _ollama(sentences: int, tests: dict[str, tuple[int, float]], rounds: int) -> Iterator[Row]:
    """`tests` has the turns and the floor of each. A process keeps a few percent of luck for its
    whole life, so each round has new servers."""
    for engine in ollama.ENGINES:
        rates: dict[str, dict[str, list[float]]] = {test: defaultdict(list) for test in tests}
        for _ in range(rounds):
            with ExitStack() as stack:
                servers = {
                    name: stack.enter_context(ollama.server(way, engine, flash_attention))
                    for name, (way, flash_attention) in _SIDES.items()
                }
                for generate in servers.values():
                    generate("Hello", 1)
                for test, (turns, _) in tests.items():
                    for side, found in _ollama_rates(servers, sentences, test, turns).items():
                        rates[test][side] += found
        for test, (_, floor) in tests.items():
            name, of = f"Ollama, {engine}, {test} at {11 * sentences + 3:,} tokens", rates[test]
            yield _row(f"{name}: preload", of["stock"], of["preload"], floor)
            yield _row(f"{name}: copy", of["stock"], of["copy"], floor)
            without = of["without flash attention"]
            yield _row(f"{name}: copy, against no flash attention", without, of["copy"], LEVEL)


def _whisper(rounds: int) -> Iterator[Row]:
    def rate(way: Way) -> float:
        return 30_000 / whisper.transcribe(way)[1]

    whisper.write_files()
    rates = alternate({"stock": partial(rate, "stock"), "ours": partial(rate, "preload")}, rounds)
    yield _row(
        "whisper-tiny's encoder, seconds of audio a second", rates["stock"], rates["ours"], 1.5
    )


def _copied_file(rounds: int) -> Iterator[Row]:
    """The two are level, so it takes many short rounds to see 3%."""
    turns = 30 * rounds
    options = ["-m", MODEL, "-t", THREADS, "-fa", "on", "-r", 1, "-o", "jsonl"]
    options += ["-p", ",".join(["64"] * turns), "-n", ",".join(["16"] * turns)]
    ways: tuple[Way, ...] = "preload", "copy"
    with ExitStack() as stack:
        measures: dict[str, Measure] = {}
        for way in ways:
            command = stack.enter_context(installed(HOSTS / "llama-linux/bin/llama-bench", way))
            measures[way] = stack.enter_context(stepped([*command, *map(str, options)], True))
        for test in ("prompt", "generation"):
            rates = alternate(measures, turns)
            name = f"llama.cpp, the copy against the preload: {test}"
            yield _row(name, rates["preload"], rates["copy"], LEVEL)


PARTS: dict[str, Callable[[int], Iterator[Row]]] = {
    "ollama": partial(_ollama, 318, {"prompt": (1, 2.2), "generation": (10, 1.4)}),
    "ollama-empty": partial(_ollama, 3, {"prompt": (4, LEVEL), "generation": (10, LEVEL)}),
    "whisper": _whisper,
    "copy": _copied_file,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.hosts", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="and more for short tests")
    args = parser.parse_args()
    convert_model()
    print("| Tokens a second | Without | With | Speedup | Floor |\n|---|--:|--:|--:|--:|")
    misses = 0
    for part in args.parts:
        for name, theirs, ours, speedup, floor in PARTS[part](args.rounds):
            verdict = "" if speedup >= floor else ", missed"
            print(
                f"| {name} | {theirs:.1f} | {ours:.1f} | {speedup:.2f}x | {floor}x{verdict} |",
                flush=True,
            )
            misses += bool(verdict)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
