"""Masks as ASCII art, as pictures and in words."""

from pathlib import Path

import numpy as np

from .._cases.case import Visible

_ROWS, _COLUMNS = 16, 40


def runs_in_words(chosen: Visible) -> str:
    """The indices of the first few runs of True."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{lo}" if hi == lo + 1 else f"{lo}..{hi - 1}" for lo, hi in edges]
    return ", ".join(runs[:4] + ["..."] * (len(runs) > 4))


def keys_in_words(row: Visible) -> str:
    count, listed = int(row.sum()), runs_in_words(row)
    return {0: "no key", 1: f"key {listed}"}.get(count, f"keys {listed} ({count} keys)")


def lines_of(visible: Visible) -> list[str]:
    return ["".join(".#"[int(seen)] for seen in row) for row in visible]


def side_by_side(expected: Visible, actual: Visible) -> str:
    """A large mask is cut to the part around the first difference."""
    i, j = next(iter(np.argwhere(expected != actual)), (0, 0))
    top = max(min(i - _ROWS // 2, len(actual) - _ROWS), 0)
    left = max(min(j - _COLUMNS // 2, actual.shape[1] - _COLUMNS), 0)
    parts = [lines_of(x[top : top + _ROWS, left : left + _COLUMNS]) for x in (expected, actual)]
    width = max(len(parts[0][0]), len("expected"))
    corner = f"  (from query {top}, key {left})" if top or left else ""
    rows = [("expected", "actual" + corner), *zip(*parts, strict=True)]
    return "\n".join(f"{a:{width}}   {b}" for a, b in rows)


def save_picture(visible: Visible, path: Path) -> None:
    from PIL import Image

    cell = max(min(16, 1024 // max(visible.shape)), 1)
    pixels = np.where(visible, 40, 235).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)
    if cell >= 4:
        pixels[::cell] = pixels[:, ::cell] = 255
    Image.fromarray(pixels).save(path)
