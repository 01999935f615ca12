"""Times each program in two processes that take turns, one of them under `bandattn run`. It fails
if the results differ, if no call came to bandattn, or if a speedup is under its floor."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from . import programs

FLOOR, UNET_FLOOR = 0.98, 1.3


class Side(ExitStack):
    def __init__(self, name: str, ours: bool) -> None:
        super().__init__()
        launcher = [sys.executable, "-m", "bandattn", "run", "--"] if ours else []
        self._log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", programs.__name__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.callback(self._process.kill)

    def run(self) -> tuple[float, list[float]]:
        time.sleep(0.03)  # until the other side's threads stop spinning
        assert self._process.stdout
        print(file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(self.finish())
        seconds, numbers = json.loads(answer)
        return seconds, numbers

    def finish(self) -> str:
        self._process.communicate()
        self._log.seek(0)
        return self._log.read()


def ratios_of_a_pair(name: str, seconds: float) -> tuple[list[float], str]:
    with Side(name, False) as stock, Side(name, True) as ours:
        expected, found = stock.run()[1], ours.run()[1]
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max(), rtol=0)
        ratios: list[float] = []
        end = time.monotonic() + seconds
        while not ratios or time.monotonic() < end:
            times = [side.run()[0] for side in (stock, ours, ours, stock)]
            ratios += [times[0] / times[1], times[3] / times[2]]
        log = ours.finish()
    if not (counts := re.search(r"bandattn: (?:warning: )?took (\d+) .*?left (\d+)", log)):
        raise SystemExit(log)
    taken, left = map(int, counts.groups())
    if not taken and "padding" not in name:  # nested tensors are left to PyTorch on purpose
        raise SystemExit(log)
    return ratios, f"{taken / (taken + left):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.run", description=__doc__)
    parser.add_argument("--only", default="", help="the programs that match this expression")
    parser.add_argument("--pairs", type=int, default=3, help="of processes, whose memory differs")
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each pair")
    options, missed = parser.parse_args(), []
    print("| Program | Speedup | Calls taken |\n|---|--:|--:|")
    for name in filter(re.compile(options.only).search, programs.PROGRAMS):
        pairs = [ratios_of_a_pair(name, options.seconds) for _ in range(options.pairs)]
        speedup = round(median(ratio for ratios, _ in pairs for ratio in ratios), 2)
        print(f"| {name} | {speedup:.2f}x | {pairs[0][1]} |", flush=True)
        if speedup < (UNET_FLOOR if "UNet" in name else FLOOR):
            missed.append(name)
    if missed:
        raise SystemExit(f"under the floor: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
