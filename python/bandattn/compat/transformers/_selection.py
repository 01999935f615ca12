"""The keys that a sparse-attention model has selected, as `key_blocks`."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ._lazy import LazyTensor
from ._packing import Options
from ._private import SELECTION, SELECTION_MASK, is_ours

TOKEN_COUNTS = "bandattn_token_counts"


class SelectionMask(LazyTensor):
    """Lists of tokens that look like the additive mask which a layer makes of them."""

    lists: Tensor
    request: tuple[Callable[..., Tensor], Any, Tensor, Tensor, int]  # the layer's call

    def build(self) -> Tensor:
        build, *arguments = self.request
        return build(*arguments)


def _defer_mask(
    build: Callable[..., Any],
    config: Any,
    topk_indices: Tensor,
    query_states: Tensor,
    kv_length: int,
) -> Any:
    """Wraps transformers' `build_attention_mask_from_topk`."""
    if not is_ours(config) or not query_states.is_cpu:
        return build(config, topk_indices, query_states, kv_length)
    shape = *_with_heads(topk_indices).shape[:-1], kv_length
    mask = SelectionMask.placeholder(shape, query_states.dtype, query_states.device)
    mask.lists, mask.request = (
        topk_indices,
        (build, config, topk_indices, query_states, kv_length),
    )
    return mask


@cache
def defer_selection_masks(module_name: str) -> None:
    """A model's module imports the function by name, so it is wrapped there."""
    if hasattr(sys.modules.get(module_name), SELECTION_MASK):
        SELECTION.wrap(f"{module_name}:{SELECTION_MASK}", _defer_mask)


def _with_heads(blocks: Tensor) -> Tensor:
    return blocks[:, None] if blocks.ndim == 3 else blocks


def selection_as_mask(blocks: Tensor, block_size: int, query: Tensor, key: Tensor) -> Tensor:
    """The bool mask for the arguments of `selected_keys`."""
    blocks, heads, kv_size = _with_heads(blocks), query.shape[1], key.shape[2]
    count = -(-kv_size // block_size)
    columns = torch.where((blocks >= 0) & (blocks < count), blocks, count).long()
    chosen = blocks.new_zeros(*blocks.shape[:-1], count + 1, dtype=torch.bool)
    keys = chosen.scatter(-1, columns, True).repeat_interleave(block_size, -1)[..., :kv_size]
    groups = keys.shape[1]
    return keys if groups in (1, heads) else keys.repeat_interleave(heads // groups, 1)


def mask_is_faster(tokens: Tensor, query: Tensor, key: Tensor) -> bool:
    """With a list for each query, only a GQA group shares the load of a key, and a load costs about
    as much as ten rows of a prefill. So where the group is small and the lists hold a good part of
    the keys, a prefill under a mask is faster. That mask has at most ten bools for each entry."""
    group = query.shape[1] // key.shape[1]
    return query.shape[2] >= 64 and key.shape[2] * group < 10 * tokens.shape[-1]


def selected_keys(blocks: Tensor, block_size: int, query: Tensor, key: Tensor) -> Options:
    """Lists, or a mask on a GPU, which has none. `blocks` is (B, Sq, n) or (B, groups of heads, Sq,
    n), and negative numbers pad it."""
    if not query.is_cpu:
        return {"mask": selection_as_mask(blocks, block_size, query, key)}
    blocks, heads = _with_heads(blocks).clamp(min=-1), query.shape[1]
    if blocks.shape[1] not in (1, key.shape[1], heads):
        blocks = blocks.repeat_interleave(heads // blocks.shape[1], 1)
    return {"key_blocks": blocks, "block_size": (1, block_size)}


def block_size_of(layer: Any) -> int:
    size = getattr(getattr(layer, "config", None), "index_block_size", None)
    if size is None:
        raise ValueError(
            f"{type(layer).__name__} passes `block_indices`, and its config has no "
            "index_block_size that would say which keys a block holds"
        )
    return int(size)


def selects_blocks(layer: Any) -> bool:
    return hasattr(getattr(layer, "indexer", None), "block_size")


def pass_token_counts(layer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A forward pre-hook for block-sparse layers. They pass no padding mask to the attention
    function, although a selected block may hold padding. Their own `attention_mask` is the running
    count of real tokens, so we pass that on as an extra keyword."""
    if is_ours(layer.config):
        keywords = {**keywords, TOKEN_COUNTS: keywords.get("attention_mask")}
    return arguments, keywords


def unpadded_keys(counts: Tensor, kv_size: int) -> Tensor:
    """(B, Sk). Under a static cache, the counts start with a negative entry for each empty slot."""
    columns = torch.arange(kv_size, device=counts.device) - counts[:, :1]
    return counts.diff().gather(1, columns.clamp(max=counts.shape[1] - 2)) > 0
