"""Reads a band out of what transformers gives a mask function."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import masking_utils as stock

from ._packing import within_documents

Rule = Callable[..., Any]

# transformers builds its rule from closures. Each is known by its code, so a rule that a model or
# a later release adds is never mistaken for one of these.
_AND = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(1).__code__
_BOTH_WAYS = stock.sliding_window_bidirectional_overlay(1).__code__
_CHUNK = stock.chunked_overlay(1, torch.zeros(0)).__code__
_PACKED = stock.packed_sequence_mask_function(torch.zeros(0)).__code__
_BY_POSITION = stock.remap_positions_for_packed_sequence(abs, torch.zeros(0)).__code__


def _terms(rule: Rule) -> Iterator[tuple[object, dict[str, Any]]]:
    """The code and the captured values of each rule that `rule` is the conjunction of."""
    if not inspect.isfunction(rule):
        yield None, {}
        return
    cells = (cell.cell_contents for cell in rule.__closure__ or ())
    captured = dict(zip(rule.__code__.co_freevars, cells, strict=True))
    if rule.__code__ is _AND:
        for term in captured["mask_functions"]:
            yield from _terms(term)
    else:
        yield rule.__code__, captured
    if rule.__code__ is _BY_POSITION:
        yield from _terms(captured["mask_function"])


def _padding(real: torch.Tensor, origin: int, size: int) -> dict[str, Any]:
    """Options for a (B, positions) mask of real tokens. Positions past its end are unused."""
    real = real[:, : origin + size].bool()
    start = (real.cumsum(-1) == 0).sum(-1)
    end = real.shape[-1] - (real.flip(-1).cumsum(-1) == 0).sum(-1)
    options = {"kv_start": start, "kv_len": end}
    stored = real[:, origin:]
    if (stored.sum(-1) < end - start.clamp(min=origin)).any():
        holes = torch.nn.functional.pad(stored, (0, size - stored.shape[-1]))
        options["mask"] = holes[:, None, None, :]
    return options


def band_of(
    rule: Rule, real: torch.Tensor | None, q_offset: int, origin: int, size: int
) -> dict[str, Any] | None:
    """Options for `attention` that hide the same keys, or None if the rule is no known band."""
    band = {} if real is None else _padding(real, origin, size)
    lefts, rights, documents, positions = [], [], None, None
    for code, captured in _terms(rule):
        if code is stock.causal_mask_function.__code__:
            rights.append(0)
        elif code is _WINDOW and captured["sliding_window"] > 0:
            lefts.append(captured["sliding_window"] - 1)
        elif code is _BOTH_WAYS and captured["sliding_window"] >= 0:
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif code is _CHUNK and "chunk" not in band:
            if (captured["left_padding"] != band.get("kv_start", 0)).any():
                return None
            band["chunk"] = captured["chunk_size"]
        elif code is _PACKED and documents is None:
            documents = captured["packed_sequence_mask"]
        elif code is _BY_POSITION and positions is None:
            positions = captured["position_ids"]
        elif code is not stock.bidirectional_mask_function.__code__:
            return None
    if (documents is None) != (positions is None):
        return None
    if documents is not None:  # within one, positions rise by 1, so the bounds hold as they are
        band = within_documents(band, documents, positions)
    if not (band or lefts or rights):
        return {}
    bounds = {"left": min(lefts, default=None), "right": min(rights, default=None)}
    return {**band, **bounds, "q_offset": q_offset, "kv_origin": origin}
