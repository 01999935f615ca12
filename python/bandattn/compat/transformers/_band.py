"""Reads a band out of what transformers gives a mask function."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _private as known
from ._tracing import can_read_values, require

Rule = Callable[..., Any]


def _terms(rule: Rule) -> Iterator[tuple[object, dict[str, Any]]]:
    """The code and the captured values of each rule that `rule` is the conjunction of."""
    if not inspect.isfunction(rule):
        yield None, {}
        return
    cells = (cell.cell_contents for cell in rule.__closure__ or ())
    captured = dict(zip(rule.__code__.co_freevars, cells, strict=True))
    if rule.__code__ is known.AND:
        for term in captured["mask_functions"]:
            yield from _terms(term)
    else:
        yield rule.__code__, captured
    if rule.__code__ is known.BY_POSITION:
        yield from _terms(captured["mask_function"])


def _padding(real: torch.Tensor, origin: int, size: int) -> dict[str, Any]:
    """Options for a (B, positions) mask of real tokens. Positions past its end are unused."""
    real = real[:, : origin + size].bool()
    start = (real.cumsum(-1) == 0).sum(-1)
    end = real.shape[-1] - (real.flip(-1).cumsum(-1) == 0).sum(-1)
    options = {"kv_start": start, "kv_len": end}
    stored = real[:, origin:]
    if not can_read_values() or (stored.sum(-1) < end - start.clamp(min=origin)).any():
        holes = torch.nn.functional.pad(stored, (0, size - stored.shape[-1]))
        options["mask"] = holes[:, None, None, :]
    return options


def band_of(
    rule: Rule, real: torch.Tensor | None, q_offset: Any, origin: int, size: int
) -> dict[str, Any] | None:
    """Options for `attention` that hide the same keys, or None if the rule is no known band. Packed
    documents that transformers has found are left under "documents", with their positions."""
    band = {} if real is None else _padding(real, origin, size)
    lefts, rights, documents, positions = [], [], None, None
    for code, captured in _terms(rule):
        if code is known.CAUSAL:
            rights.append(0)
        elif code is known.WINDOW and captured["sliding_window"] > 0:
            lefts.append(captured["sliding_window"] - 1)
        elif code is known.BOTH_WAYS and captured["sliding_window"] >= 0:
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif code is known.CHUNK and "chunk" not in band:
            starts_at_padding = (captured["left_padding"] == band.get("kv_start", 0)).all()
            if torch.compiler.is_compiling():
                require(starts_at_padding, "a mask's chunks must start where its left padding ends")
            elif not (can_read_values() and starts_at_padding):
                return None
            band["chunk"] = captured["chunk_size"]
        elif code is known.PACKED and documents is None:
            documents = captured["packed_sequence_mask"]
        elif code is known.BY_POSITION and positions is None:
            positions = captured["position_ids"]
        elif code is not known.BIDIRECTIONAL:
            return None
    if (documents is None) != (positions is None):
        return None
    if documents is not None:  # within one, positions rise by 1, so the bounds hold as they are
        band["documents"] = documents, positions
    if not (band or lefts or rights):
        return {}
    bounds = {"left": min(lefts, default=None), "right": min(rights, default=None)}
    return {**band, **bounds, "q_offset": q_offset, "kv_origin": origin}
