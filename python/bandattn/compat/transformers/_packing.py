"""Documents that are packed into one row, as a key range for each query."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ._tracing import can_read_values, require

Options = dict[str, Any]
Sizes = tuple[int, int, int]  # B, Sq, Sk

_MAX_POSITION = 2**31 - 1
_CU_SEQLENS_RULE = (
    "cu_seq_lens_q and cu_seq_lens_k must cover the tokens. They must be those of the whole rows, "
    "or else in causal or windowed attention be equal, with nothing cached before them"
)
_has_warned = False


class PackingWarning(UserWarning):
    """Positions restart in a call that flash_attention_2 splits, and SDPA does not."""


def depends_on_position(options: Options) -> bool:
    """Whether a query's position decides which keys it sees."""
    return any(options.get(name) is not None for name in ("causal", "left", "right", "chunk"))


def _narrowed(options: Options, lo: Tensor, hi: Tensor) -> Options:
    if (old := options.get("key_range")) is not None:
        lo, hi = lo.maximum(old[..., 0]), hi.minimum(old[..., 1])
    return {**options, "key_range": torch.stack((lo, hi), -1)}


def within_documents(
    options: Options, documents: Tensor, positions: Tensor | None = None
) -> Options:
    """Keeps each query of self-attention within its document. `documents` is (B, S): each token's
    document number, which never decreases along a row."""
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
    # The last document has no end, so a row with only one is not narrowed at all.
    return _narrowed(options, lo, torch.where(hi == documents.shape[1], _MAX_POSITION, hi))


def _past_length(options: Options, sizes: Sizes) -> Any:
    """How many tokens come before the queries: an int, or under a static cache a tensor."""
    return options.get("q_offset", sizes[2] - sizes[1])


def is_known_to_be_zero(past: Any) -> bool:
    return (can_read_values() or not isinstance(past, Tensor)) and bool(past == 0)


def _warn_once() -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            "position_ids restart within a single unpadded row, so bandattn keeps the documents "
            "apart, as flash_attention_2 does. Eager attention and SDPA would take this row for "
            "one sequence. To choose, give cu_seq_lens_q and cu_seq_lens_k: the cumulative lengths "
            "of the documents, or those of the whole row",
            PackingWarning,
            stacklevel=1,
        )


def documents_from_positions(
    options: Options, sizes: Sizes, positions: Tensor, applies: Tensor | bool
) -> Options:
    """Finds packed documents in a single row, if `applies`. Where its positions decrease somewhere,
    a document starts at each token that has the lowest one. A row that follows cached tokens is one
    sequence, since flash_attention_2 has no result for it."""
    if positions.shape != (1, sizes[1]):
        return options
    decreases, mask = positions.diff() < 0, options.get("mask")
    if mask is not None and mask.dtype == torch.bool and mask.shape[2:] == (sizes[1], sizes[1]):
        decreases = decreases & mask[:, 0].diagonal(-1, 1, 2)  # or the mask has split it already
    is_packed = decreases.any() & applies & (_past_length(options, sizes) == 0)
    if can_read_values():
        if not is_packed:
            return options
        _warn_once()
    return within_documents(options, (is_packed & (positions == positions.min())).cumsum(-1))


def documents_from_cu_seqlens(
    options: Options, sizes: Sizes, starts: Tensor, key_starts: Tensor | None
) -> Options:
    """Finds packed documents from cumulative lengths, which count through the flattened batch.
    Tokens past the last length form one more document."""
    batch, sq, sk = sizes
    starts, key_starts = starts.flatten(), (starts if key_starts is None else key_starts).flatten()
    if len(starts) != len(key_starts):
        raise ValueError(_CU_SEQLENS_RULE)
    rows = torch.arange(batch, device=starts.device)[:, None]
    tokens = rows * sq + torch.arange(sq, device=starts.device)
    documents = torch.searchsorted(starts, tokens, right=True)
    ordered = depends_on_position(options)
    same = (starts == key_starts).all()
    # Under a static cache there are more keys than queries even in the first call.
    if is_known_to_be_zero(_past_length(options, sizes)) and (ordered or sq == sk):
        equal = same & (starts[-1] <= batch * sq)
        if equal if can_read_values() else ordered:
            require(equal, _CU_SEQLENS_RULE)
            return within_documents(options, documents)

    def bounds(starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's part of its row, and whether every part is the whole row."""
        ends = torch.cat([starts, starts.new_full((1,), batch * size)])
        lo, hi = ends[documents - 1] - rows * size, ends[documents] - rows * size
        return lo, hi, (lo == 0).all() & (hi == size).all()

    lo, hi, keys_are_whole = bounds(key_starts, sk)
    whole_rows = bounds(starts, sq)[2] & (same | keys_are_whole)
    if ordered:
        require(whole_rows, _CU_SEQLENS_RULE)
        return options
    covers = (starts[-1] == batch * sq) & (key_starts[-1] == batch * sk)
    require(whole_rows | covers, _CU_SEQLENS_RULE)
    return _narrowed(options, lo * ~whole_rows, hi.masked_fill(whole_rows, sk))
