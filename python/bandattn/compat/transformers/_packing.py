"""Documents that are packed into one row, as a key range for each query."""

from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]
Sizes = tuple[int, int, int]  # B, Sq, Sk


def _narrowed(options: Options, lo: Tensor, hi: Tensor) -> Options:
    if (old := options.get("key_range")) is not None:
        lo, hi = lo.maximum(old[..., 0]), hi.minimum(old[..., 1])
    return {**options, "key_range": torch.stack((lo, hi), -1)}


def within_documents(
    options: Options, documents: Tensor, positions: Tensor | None = None
) -> Options:
    """For self-attention. `documents` is (B, S), and does not fall along a row."""
    documents = documents.contiguous()
    if chunk := options.get("chunk"):  # each document counts its chunks from its own start
        index = torch.arange(documents.shape[1], device=documents.device)
        first = torch.searchsorted(documents, documents)
        start = torch.as_tensor(options.get("kv_start", 0), device=documents.device)
        if positions is None:
            positions = index - first.maximum(start[..., None])
        documents = ((index == first) | (positions % chunk == 0)).cumsum(-1)
        options = {**options, "chunk": None}
    lo, hi = (torch.searchsorted(documents, documents, right=right) for right in (False, True))
    return _narrowed(options, lo, hi)


def _has_no_past(options: Options, sizes: Sizes) -> bool:
    return bool(options["q_offset"] == 0) if "q_offset" in options else sizes[1] == sizes[2]


def with_restarts(
    options: Options, sizes: Sizes, positions: Tensor, real: Tensor | None
) -> Options:
    """A document starts wherever a real token's position is back at the row's lowest.

    transformers itself looks for this only in a call with neither a cache nor a padding mask.
    """
    batch, sq, _ = sizes
    if sq < 2 or positions.shape not in ((1, sq), (batch, sq)) or not _has_no_past(options, sizes):
        return options
    positions = positions.expand(batch, sq)
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real[:, :sq].bool()
    lowest = positions.masked_fill(~real, torch.iinfo(positions.dtype).max).amin(-1, keepdim=True)
    restarts = real & (positions == lowest) & (real.cumsum(-1) > 1)
    return within_documents(options, restarts.cumsum(-1)) if restarts.any() else options


def with_lengths(
    options: Options, sizes: Sizes, starts: Tensor, key_starts: Tensor | None
) -> Options:
    """Cumulative lengths count through the rows of the batch. Tokens past the last are one more."""
    batch, sq, sk = sizes
    starts, key_starts = starts.flatten(), (starts if key_starts is None else key_starts).flatten()
    tokens = torch.arange(batch * sq, device=starts.device).view(batch, sq)
    documents = torch.searchsorted(starts, tokens, right=True)
    if (
        starts[-1] <= batch * sq
        and torch.equal(starts, key_starts)
        and _has_no_past(options, sizes)
    ):
        return within_documents(options, documents)
    ordered = any(options.get(name) is not None for name in ("causal", "left", "right", "chunk"))
    if (
        ordered
        or len(starts) != len(key_starts)
        or starts[-1] != batch * sq
        or key_starts[-1] != batch * sk
    ):
        raise ValueError(
            f"cu_seq_lens_q ends at {int(starts[-1])} and cu_seq_lens_k at {int(key_starts[-1])}, "
            f"for {batch} x {sq} queries and {sk} keys: they must cover the tokens, and in causal "
            "or windowed attention be equal, with nothing cached before them"
        )
    rows = torch.arange(batch, device=starts.device)[:, None] * sk
    return _narrowed(options, key_starts[documents - 1] - rows, key_starts[documents] - rows)
