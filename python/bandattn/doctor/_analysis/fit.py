"""Finds the options of `attention` that give an observed mask."""

import numpy as np

from .._cases.case import Options, Visible, visible_by_definition


def fit(visible: Visible) -> Options | None:
    """The fewest options that give this mask, or None if it is no band.

    A mask cannot tell the offset from the right bound, so that bound is taken as 0.
    """
    sq, sk = visible.shape
    i, j = np.nonzero(visible)
    if not len(i):
        return {"kv_len": 0}
    start = int(j.min())
    # Sink tokens are the run of keys before a gap, in the last row that has one.
    gaps = [row for row in visible if np.count_nonzero(np.diff(row, prepend=False) & row) > 1]
    kept = int(np.argmin(gaps[-1][start:])) if gaps else 0
    offset, rest = int((j - i).max()), j >= start + kept
    band = {
        "q_offset": offset,
        "right": 0,
        "left": offset - int((j - i)[rest].min()),
        "sink_tokens": kept,
        "kv_start": start,
        "kv_len": int(j.max()) + 1,
        "q_len": int(i.max()) + 1,
    }

    def fits(options: Options) -> bool:
        return bool((visible_by_definition(sq, sk, options) == visible).all())

    found = next(
        filter(fits, (band | chunk for chunk in [{}, *({"chunk": n} for n in range(1, sk))])), None
    )
    if found is None:
        return None
    for name in ("q_len", "kv_len", "kv_start", "sink_tokens", "left", "right"):
        if fits(fewer := {key: x for key, x in found.items() if key != name}):
            found = fewer
    if not found.keys() & {"left", "right", "chunk"}:
        del found["q_offset"]
    return found
