"""Prints a line for each architecture, and fails if any differs, crashes or silently skips us."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch their backbone's
os.environ["OMP_NUM_THREADS"] = "1"

from .building import architectures
from .verdicts import FAULTS, examine_within_limits


def main():
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.names) - set(architectures()):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    names, counts = options.names or architectures(), Counter()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["zoo.verdicts", "bandattn.ops", "torch._dynamo"])
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        for name, (verdict, detail) in zip(
            names, pool.map(examine_within_limits, names), strict=True
        ):
            counts[verdict] += 1
            print(f"{name:36} {verdict:22} {detail}", flush=True)
    print(f"\n{len(names)} architectures:", ", ".join(f"{n} {v}" for v, n in counts.most_common()))
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
