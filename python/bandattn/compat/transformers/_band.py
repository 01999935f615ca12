"""Recognises causal, sliding-window, chunked and padding masks in transformers' mask functions."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _private as known
from ._tracing import can_read_values, require

MaskFunction = Callable[..., Any]


def _captured(function: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _terms(mask_function: Any) -> Iterator[tuple[object, MaskFunction]]:
    """Takes `and_masks` apart: yields each mask function, after its code."""
    code = mask_function.__code__ if inspect.isfunction(mask_function) else None
    if code is known.AND:
        for term in _captured(mask_function)["mask_functions"]:
            yield from _terms(term)
    else:
        yield code, mask_function
    if code is known.BY_POSITION:
        yield from _terms(_captured(mask_function)["mask_function"])


def _padding(padding_mask: torch.Tensor, origin: int, size: int) -> dict[str, Any]:
    """Options for a (B, positions) mask with 0 for padding. Positions past its end are unused."""
    padding_mask = padding_mask[:, : origin + size].bool()
    start = (padding_mask.cumsum(-1) == 0).sum(-1)
    end = padding_mask.shape[-1] - (padding_mask.flip(-1).cumsum(-1) == 0).sum(-1)
    options = {"kv_start": start, "kv_len": end}
    stored = padding_mask[:, origin:]
    if not can_read_values() or (stored.sum(-1) < end - start.clamp(min=origin)).any():
        holes = torch.nn.functional.pad(stored, (0, size - stored.shape[-1]))
        options["mask"] = holes[:, None, None, :]
    return options


def band_of(
    mask_function: MaskFunction | None,
    padding_mask: torch.Tensor | None,
    q_offset: Any,
    origin: int,
    size: int,
) -> dict[str, Any] | None:
    """Options for `attention` that hide the same keys, or None if the mask function is not a known
    band. Packed documents that transformers has found are returned under "documents", with their
    positions."""
    terms = list(_terms(mask_function))
    # Checked first, since the compiler cannot call a closure whose values we have read.
    if not all(any(code is x for x in known.TERMS) for code, _ in terms):
        return None
    band = {} if padding_mask is None else _padding(padding_mask, origin, size)
    lefts, rights, documents, positions = [], [], None, None
    for code, function in terms:
        captured = _captured(function)
        if code is known.CAUSAL:
            rights.append(0)
        elif code is known.WINDOW and captured["sliding_window"] > 0:
            lefts.append(captured["sliding_window"] - 1)
        elif code is known.BIDIRECTIONAL_WINDOW and captured["sliding_window"] >= 0:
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
    if documents is not None:  # in a document, positions rise by 1, so the bounds still hold
        band["documents"] = documents, positions
    if not (band or lefts or rights):
        return {}
    bounds = {"left": min(lefts, default=None), "right": min(rights, default=None)}
    return {**band, **bounds, "q_offset": q_offset, "kv_origin": origin}
