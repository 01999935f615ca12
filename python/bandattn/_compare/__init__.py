"""`bandattn compare`: a command with and without bandattn, in turns."""

import json
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from .outputs import compare_outputs
from .report import as_json, as_text
from .runs import Failure, Run, Runner

# Without --rounds, it runs for about this long, within these bounds.
SECONDS, MIN_ROUNDS, MAX_ROUNDS = 60, 3, 15
_BAR = 20


def _show_progress(done: int, total: int, seconds_left: float | None, ours: bool) -> None:
    side = "with bandattn" if ours else "stock"
    left = "" if seconds_left is None else f", about {seconds_left:.0f} s left"
    text = f"run {done + 1} of {total}, {side}{left}"
    if sys.stderr.isatty():
        filled = _BAR * done // total
        print(f"\r\033[K[{'#' * filled:.<{_BAR}}] {text}", end="", file=sys.stderr, flush=True)
    else:
        print(f"bandattn: {text}", file=sys.stderr, flush=True)


def _alternate(runner: Runner, rounds: int | None, stock: list[Run], ours: list[Run]) -> None:
    """The first run fills the caches, and is not timed. Each round then has the other side first,
    so that a drift of the machine's speed favours neither."""
    start, total = time.monotonic(), 1 + 2 * (rounds or MIN_ROUNDS)
    while (done := len(stock) + len(ours)) < total:
        is_ours, each = done % 4 in (1, 0) and done > 0, (time.monotonic() - start) / max(done, 1)
        _show_progress(done, total, (total - done) * each if done else None, is_ours)
        (ours if is_ours else stock).append(runner.run(is_ours))
        if is_ours and not any(run.tally.taken for run in ours):
            return
        if done == 2 and rounds is None:
            fitting = int(SECONDS / (ours[0].seconds + stock[1].seconds))
            total = 1 + 2 * min(max(fitting, MIN_ROUNDS), MAX_ROUNDS)


def compare(library: Path, command: list[str], rounds: int | None, wants_json: bool) -> int:
    """After Ctrl-C it reports the rounds that it has."""
    stock: list[Run] = []
    ours: list[Run] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 128 + signal.SIGINT
    try:
        try:
            with Runner(library, command) as runner, suppress(KeyboardInterrupt):
                _alternate(runner, rounds, stock, ours)
                status = 0
        finally:
            if sys.stderr.isatty():
                print("\r\033[K", end="", file=sys.stderr, flush=True)
    except Failure as failure:
        sys.stderr.buffer.write(failure.output)
        print(f"bandattn: {failure}", file=sys.stderr)
        return failure.status
    if ours:
        outputs = compare_outputs([run.output for run in stock], [run.output for run in ours])
        facts = as_json(stock[1:], ours, outputs)
        print(json.dumps(facts, indent=2) if wants_json else as_text(facts))
    return status
