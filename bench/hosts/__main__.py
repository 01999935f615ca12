"""The speed of Ollama and whisper.cpp with bandattn, and of the copied file against the preload."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from ..llama.programs import MODEL, convert_model
from ..timing import alternate, median_ratio
from . import ollama, whisper
from .ways import HOSTS, THREADS, Way, installed, output_of

LEVEL = 0.97
# What is measured, the other side's figure, ours, the speedup and its floor.
Row = tuple[str, float, float, float, float]


def _row(name: str, theirs: list[float], ours: list[float], floor: float) -> Row:
    """From rates, which are higher when faster."""
    return name, median(theirs), median(ours), median_ratio(ours, theirs), floor


def _ollama_rates(
    servers: dict[str, ollama.Generate], sentences: int, rounds: int
) -> dict[str, dict[str, list[float]]]:
    """For the prompt and for generation, each server's rate in each round."""
    answers: dict[str, list[dict[str, int]]] = {name: [] for name in servers}

    def ask(name: str) -> float:
        """A new first word keeps Ollama from reusing its cache."""
        filler = "The grass is green, and the sky is blue. " * sentences
        answers[name].append(servers[name](f"{len(answers[name])}. {filler}", 48))
        return 0

    alternate({name: partial(ask, name) for name in servers}, rounds)
    tokens = answers["stock"][0]["prompt_eval_count"]
    return {
        f"{test} at {tokens:,} tokens": {
            name: [1e9 * a[f"{key}_count"] / a[f"{key}_duration"] for a in answers[name]]
            for name in servers
        }
        for test, key in (("prompt", "prompt_eval"), ("generation", "eval"))
    }


def _ollama(rounds: int) -> Iterator[Row]:
    sides: dict[str, tuple[Way, bool]] = {
        "stock": ("stock", True),
        "stock without flash attention": ("stock", False),
        "preload": ("preload", True),
        "copy": ("copy", True),
    }
    for engine in ollama.ENGINES:
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(ollama.server(way, engine, flash_attention))
                for name, (way, flash_attention) in sides.items()
            }
            for generate in servers.values():
                generate("Hello", 1)
            for sentences, turns, floors in (
                (318, rounds, (2.2, 1.4)),
                (3, 5 * rounds, (LEVEL,) * 2),
            ):
                tests = _ollama_rates(servers, sentences, turns)
                for (test, rates), floor in zip(tests.items(), floors, strict=True):
                    name = f"Ollama, {engine}, {test}"
                    yield _row(f"{name}: preload", rates["stock"], rates["preload"], floor)
                    yield _row(f"{name}: copy", rates["stock"], rates["copy"], floor)
                    without = rates["stock without flash attention"]
                    yield _row(
                        f"{name}: copy, against no flash attention", without, rates["copy"], LEVEL
                    )


def _whisper(rounds: int) -> Iterator[Row]:
    def rate(way: Way) -> float:
        return 30_000 / whisper.transcribe(way)[1]

    whisper.write_files()
    rates = alternate({"stock": partial(rate, "stock"), "ours": partial(rate, "preload")}, rounds)
    yield _row(
        "whisper-tiny's encoder, seconds of audio a second", rates["stock"], rates["ours"], 1.5
    )


def _copied_file(rounds: int) -> Iterator[Row]:
    def rate(way: Way, test: list[object]) -> float:
        with installed(HOSTS / "llama-linux/bin/llama-bench", way) as command:
            options = ["-m", MODEL, "-t", THREADS, "-fa", "on", "-r", 2, "-o", "json", *test]
            return float(json.loads(output_of([*command, *options], way).stdout)[0]["avg_ts"])

    tests: dict[str, list[object]] = {
        "prompt": ["-p", 512, "-n", 0],
        "generation": ["-p", 0, "-n", 64],
    }
    for name, test in tests.items():
        sides = {"preload": partial(rate, "preload", test), "copy": partial(rate, "copy", test)}
        rates = alternate(sides, 3 * rounds)
        yield _row(
            f"llama.cpp, the copy against the preload: {name}",
            rates["preload"],
            rates["copy"],
            LEVEL,
        )


PARTS = {"ollama": _ollama, "whisper": _whisper, "copy": _copied_file}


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
