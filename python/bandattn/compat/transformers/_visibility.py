"""Which keys a layer's queries see, from its mask and its keywords."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ._batching import is_continuous_batching
from ._mask import BandMask, has_no_padding
from ._models import is_in_a_tower
from ._packing import (
    Options,
    Sizes,
    documents_from_cu_seqlens,
    documents_from_positions,
    within_documents,
)
from ._private import sdpa_omits
from ._selection import TOKEN_COUNTS, SelectionMask, unpadded_keys
from ._traits import traits_of_layer


def _is_causal(module: Module, keywords: dict[str, Any]) -> bool:
    causal = keywords.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", traits_of_layer(module).default == "sdpa")
    return bool(causal)


def _default_ignores(module: Module, mask: Tensor | None, keywords: dict[str, Any]) -> bool:
    """Without padding SDPA gets no causal mask, so only a layer that `is_causal` is causal."""
    return (
        isinstance(mask, BandMask)
        and mask.is_optional
        and not _is_causal(module, keywords)
        and not _is_causal(module, {})  # a causal layer may pass False just because it has a mask
        and mask.materialized is None
        and traits_of_layer(module).default == "sdpa"
        and sdpa_omits(mask.request)
    )


def _without_a_mask(module: Module, sizes: Sizes, keywords: dict[str, Any]) -> Options:
    """As the model's default implementation. A block-sparse layer, and one outside any model, is
    called as for flash attention: it aligns bottom-right, unless it passes `cache_position`."""
    default, causal = traits_of_layer(module).default, _is_causal(module, keywords)
    selects_blocks = keywords.get("block_indices") is not None
    if default is not None and not selects_blocks:  # eager attention never reads `is_causal`
        causal = causal and default == "sdpa" and sizes[1] > 1
        return {"causal": True, "q_offset": 0} if causal else {}
    options: Options = {}
    if causal:
        slots = keywords.get("cache_position") if selects_blocks else None
        position = {"align": "bottom_right"} if slots is None else {"q_offset": slots[0]}
        options = {"causal": True, "window": keywords.get("sliding_window"), **position}
    if (counts := keywords.get(TOKEN_COUNTS)) is not None:
        options["mask"] = unpadded_keys(counts, sizes[2])[:, None, None]
    elif default is not None:
        raise ValueError(
            f"{type(module).__name__} passes `block_indices`, and bandattn has not seen which of "
            'its keys are padding: load the model with attn_implementation="sdpa"'
        )
    return options


def _flash_reads_positions(module: Module, mask: Tensor | None, sizes: Sizes) -> Tensor | bool:
    """flash_attention_2 looks for documents in `position_ids` only in a single unpadded row. It has
    no result where one set of positions reaches the layers of two sequences."""
    has_two_sequences = getattr(module, "is_cross_attention", False) or getattr(
        getattr(module, "config", None), "is_encoder_decoder", False
    )
    if sizes[0] != 1 or has_two_sequences or not traits_of_layer(module).supports_flash:
        return False
    if not isinstance(mask, BandMask):
        return mask is None
    return "documents" not in (mask.band or {}) and has_no_padding(mask.request)


def _expand_to_batch(name: str, value: Any, batch: int) -> Any:
    """A mask for one sequence broadcasts over the batch."""
    per_row = name in ("kv_start", "kv_len", "key_range") and value.shape[0] != batch
    return value.expand(batch, *value.shape[1:]) if per_row else value


def visible_keys(
    module: Module, mask: Tensor | None, sizes: Sizes, keywords: dict[str, Any]
) -> Options:
    if _default_ignores(module, mask, keywords):
        mask = None
    if isinstance(mask, BandMask):
        options = mask.options(sizes[1], sizes[2])
    elif mask is None:
        options = _without_a_mask(module, sizes, keywords)
    elif isinstance(mask, SelectionMask) and mask.materialized is None:
        options = {}  # the lists alone decide what is visible
    else:  # a user's own 4D mask alone decides what is visible, as in eager attention
        options = {"mask": mask[..., : sizes[2]]}
    documents = options.pop("documents", None)
    starts, positions = keywords.get("cu_seq_lens_q"), keywords.get("position_ids")
    if is_in_a_tower(module) or is_continuous_batching(keywords):
        starts = positions = None
    if starts is not None:
        options = documents_from_cu_seqlens(options, sizes, starts, keywords.get("cu_seq_lens_k"))
    elif positions is not None and sizes[1] > 1:
        applies = _flash_reads_positions(module, mask, sizes)
        if applies is not False:
            options = documents_from_positions(options, sizes, positions, applies)
    if documents is not None:
        options = within_documents(options, *documents)
    return {name: _expand_to_batch(name, x, sizes[0]) for name, x in options.items()}


def apply_both(mask: Tensor | None, other: Tensor) -> Tensor:
    """One mask with the effect of both. Each is bool or additive."""
    if mask is None:
        return other
    if mask.dtype == other.dtype == torch.bool:
        return mask & other
    if mask.dtype == torch.bool:
        mask, other = other, mask
    return torch.where(other, mask, -torch.inf) if other.dtype == torch.bool else mask + other
