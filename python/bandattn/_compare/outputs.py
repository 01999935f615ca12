"""Whether the command printed the same with and without bandattn."""

import re
from typing import Literal, NamedTuple

_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_SHOWN_LINES, _SHOWN_COLUMNS = 16, 200


class Outputs(NamedTuple):
    verdict: Literal["none", "same", "numbers differ", "text differs"]
    stock_varies: bool
    """Whether stock runs differ from each other too."""
    stock: list[str]
    """What to show of each side, if they differ."""
    bandattn: list[str]


def _excerpts(
    stock: list[str], ours: list[str], stock_again: list[str]
) -> tuple[list[str], list[str]]:
    """A short output is shown whole, since a table needs its heading. Of a long one, some lines
    that differ, and above all those on which two stock runs agree."""
    rows, more = list(range(max(len(stock), len(ours)))), []
    if len(rows) > _SHOWN_LINES:
        rows = [n for n in rows if stock[n : n + 1] != ours[n : n + 1]]
        rows.sort(key=lambda n: stock[n : n + 1] != stock_again[n : n + 1])
        more = [f"... and {len(rows) - _SHOWN_LINES} more that differ"] * (len(rows) > _SHOWN_LINES)
        rows = sorted(rows[:_SHOWN_LINES])

    def excerpt(lines: list[str], others: list[str], n: int) -> str:
        pairs = zip(lines[n], others[n] if n < len(others) else "", strict=False)
        first = next((column for column, (a, b) in enumerate(pairs) if a != b), 0)
        start = 0 if first < _SHOWN_COLUMNS else first - _SHOWN_COLUMNS // 2
        cut = "..." * (len(lines[n]) > start + _SHOWN_COLUMNS)
        shown = _CONTROL.sub("\N{REPLACEMENT CHARACTER}", lines[n][start : start + _SHOWN_COLUMNS])
        return "..." * (start > 0) + shown + cut

    return (
        [excerpt(stock, ours, n) for n in rows if n < len(stock)] + more,
        [excerpt(ours, stock, n) for n in rows if n < len(ours)] + more,
    )


def compare_outputs(stock: list[bytes], ours: list[bytes]) -> Outputs:
    """Takes what each run printed. The first stock run may also tell of its downloads."""
    stock = stock[1:] or stock
    varies, differing = len(set(stock)) > 1, [x for x in ours if x != stock[-1]]
    if not differing:
        return Outputs("same" if stock[-1] else "none", varies, [], [])
    texts = [x.decode(errors="replace") for x in (stock[-1], differing[-1], stock[0])]
    in_numbers = _NUMBER.split(texts[0]) == _NUMBER.split(texts[1])
    shown = _excerpts(*(text.splitlines() for text in texts))
    return Outputs("numbers differ" if in_numbers else "text differs", varies, *shown)
