"""Runs the whole sweep on each kernel, or on those named, and fails on a wrong verdict."""

import sys
import time

from bandattn.doctor import check

from . import blind
from .broken import BROKEN
from .right import RIGHT


def score(specimens, should_be_clean):
    verdicts = []
    for name, specimen in specimens.items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        start = time.perf_counter()
        report = check(specimen.function, specimen.convention, dtype=specimen.dtype)
        kinds = [finding.kind for finding in report.findings]
        is_named = specimen.finding is None or specimen.finding in kinds
        verdicts.append(report.clean == should_be_clean and is_named)
        mark, seconds = "ok" if verdicts[-1] else "WRONG", time.perf_counter() - start
        print(f"{mark:5} {seconds:4.1f} s  {name}: {'; '.join(kinds) or 'no fault'}", flush=True)
        if sys.argv[1:]:
            print(report, end="\n\n")
    return verdicts


scores = {
    "right kernels passed": score(RIGHT, should_be_clean=True),
    "broken kernels found": score(BROKEN, should_be_clean=False),
    "right kernels written blind passed": score(blind.RIGHT, should_be_clean=True),
    "broken kernels written blind found": score(blind.BROKEN, should_be_clean=False),
}
for what, verdicts in scores.items():
    print(f"{sum(verdicts)} of {len(verdicts)} {what}")
sys.exit(not all(map(all, scores.values())))
