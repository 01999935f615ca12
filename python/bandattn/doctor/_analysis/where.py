"""Says which sequences, heads and rows are wrong, and whether they follow a tile size."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._cases.case import Visible
from .drawing import runs_in_words

_TILES = [2**n for n in range(4, 13)]
# The more telling patterns come first.
_PATTERNS = (
    "each wrong {one} is the last of a tile of {tile}",
    "each wrong {one} is the first of a tile of {tile}",
    "the wrong {one}s are in the last, partial tile of {tile}",
    "the wrong {one}s begin at a multiple of {tile}",
    "the wrong {one}s end at a multiple of {tile}",
)


class Pattern(NamedTuple):
    rank: int
    """Its index in `_PATTERNS`."""
    tile: int


Patterns = dict[str, set[Pattern]]  # for "row" and "key", unless all or none of them are wrong


def _along(wrong: Visible, axis: int) -> Visible:
    return np.asarray(wrong.any(tuple({*range(wrong.ndim)} - {axis})))


def where_in_words(wrong: Visible, row: str = "row", head: str = "head") -> str:
    """`wrong` is (B, S, H)."""
    parts = []
    for axis, one in ((0, "sequence"), (2, head), (1, row)):
        own = _along(wrong, axis)
        if len(own) > 1:
            some = f"{one}{'s' * int(own.sum() > 1)} {runs_in_words(own)} of {len(own)}"
            parts.append(f"every {one}" if own.all() else some)
    return "; ".join(parts)


def _fitting(wrong: Visible) -> Iterator[Pattern]:
    at, length = np.flatnonzero(wrong), len(wrong)
    begin, end = at[0], at[-1] + 1
    for tile in _TILES:
        fits = (
            (at % tile == tile - 1).all(),
            (at % tile == 0).all() and end > 1,
            begin == length // tile * tile > 0,
            begin % tile == 0 and begin > 0,
            end % tile == 0 and end < length,
        )
        yield from (Pattern(rank, tile) for rank, holds in enumerate(fits) if holds)


def patterns_of(one: str, wrong: Visible, axis: int) -> Patterns:
    """The tile patterns that fit the wrong rows or keys of one sequence, which lie along `axis`."""
    own = _along(wrong, axis)
    return {one: set(_fitting(own))} if own.any() and not own.all() else {}


def shared_pattern(calls: Sequence[Patterns]) -> str:
    """The pattern that fits most calls, or nothing. Since one call may fit by chance, it must
    fit two thirds of those that could show it, and two if there are two."""
    for one in ("key", "row"):
        showing = [patterns[one] for patterns in calls if one in patterns]
        votes = Counter(pattern for fitting in showing for pattern in fitting)
        needed = max(2 * len(showing) / 3, min(len(calls), 2))
        if shared := [pattern for pattern, n in votes.items() if n >= needed]:
            best = max(shared, key=lambda x: (votes[x], -x.rank, x.tile))
            return _PATTERNS[best.rank].format(one=one, tile=best.tile)
    return ""
