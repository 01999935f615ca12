"""Times bandattn against other CPU attention kernels, the hardware's ceilings and itself."""

import argparse
import json
import sys
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import bandattn

from . import (
    costs,
    masks,
    onnx_models,
    peers,
    plug_in,
    quantized,
    report,
    roofline,
    route,
    sparse,
    training,
)
from .compare import compare
from .machine import cpu_name
from .model import model
from .workloads import DTYPES, MAIN, OTHER_SHAPES, Problem

COMPARISONS = {"main": MAIN, "shapes": OTHER_SHAPES}
COSTS = {
    "options": costs.options,
    "masks": masks.costs,
    "sparse": sparse.costs,
    "roofline": roofline.shares,
    "quantized": quantized.times,
    "perplexity": quantized.perplexities,
    "scaling": costs.scaling,
    "serving": costs.serving,
    "model": model,
    "route": route.speedups,
    "training": training.costs,
    "onnx": plug_in.costs,
    "onnx-models": onnx_models.speedups,
}
TITLES = {
    "onnx": "With the plug-in",
    "onnx-models": "Speedup with the plug-in",
    "route": "Speedup in a route",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--suites", nargs="+", choices=[*COMPARISONS, *COSTS], default=[*COMPARISONS, *COSTS]
    )
    names = [w.name for workloads in COMPARISONS.values() for w in workloads]
    parser.add_argument(
        "--only", nargs="+", choices=names, metavar="WORKLOAD", help="run just these"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--peers", nargs="*", choices=peers.NAMES, default=list(peers.NAMES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="folder for the JSON and the chart"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> None:
    options, info = parse(), bandattn.info()
    loaded = peers.load(options.peers)
    versions = {name: peer.VERSION for name, peer in loaded.items()}
    results: dict[str, Any] = {
        "version": 1,
        "cpu": cpu_name(),
        "bandattn": asdict(info),
        "peers": versions,
    }
    title = f"{results['cpu']}, {info.isa}, {info.num_threads} threads"
    print(title, versions)
    options.out.mkdir(parents=True, exist_ok=True)

    def record(suite: str, row: dict[str, Any], line: str) -> None:
        print(line, flush=True)
        results.setdefault(suite, []).append(row)
        draft = options.out / "results.tmp"
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(options.out / "results.json")

    for suite in options.suites:
        if suite == "training":
            chosen = [w for w in training.WORKLOADS if not options.only or w.name in options.only]
            if chosen:
                print(f"\n{training.HEADER}")
            for w, dtype in product(chosen, options.dtypes):
                row = training.compare(Problem(w, dtype), options.rounds)
                record("backward", row, training.markdown(row))
        if suite in COSTS and not options.only:
            print(f"\n| {TITLES.get(suite, suite.capitalize())} | Figure |\n|---|--:|")
            for name, value in COSTS[suite](2 * options.rounds + 1):
                record(suite, {"name": name, "value": value}, f"| {name} | {value:.2f} |")
        workloads = [
            w for w in COMPARISONS.get(suite, []) if not options.only or w.name in options.only
        ]
        problems = list(product(workloads, options.dtypes))
        if problems:
            print(f"\n{report.HEADER}")
        for n, (w, dtype) in enumerate(problems):
            if sys.stderr.isatty():
                print(f"[{n + 1}/{len(problems)}] {w.name} {dtype}", end="\r", file=sys.stderr)
            row = compare(Problem(w, dtype), loaded, options.rounds)
            record(suite, row, report.markdown(row))

    if "main" in results and loaded:
        report.draw(results["main"], title, options.out / "speed.png")
    print(f"\nresults are in {options.out}")


if __name__ == "__main__":
    main()
