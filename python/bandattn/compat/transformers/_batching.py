"""Continuous batching: packed queries over packed keys, or in decode over the paged cache.

A model that may depend on its masks gets them from transformers instead, as under SDPA.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._pages import PagedStates
from ._private import has_block_tables, is_ours, layers_by_type
from ._traits import traits_of


def allow_bandattn(
    switch: Callable[..., None], manager: Any, model: Any, *rest: Any, **keywords: Any
) -> None:
    """Wraps the check that refuses every attention implementation but transformers' own."""
    if not is_ours(model.config):
        switch(manager, model, *rest, **keywords)


def ask_for_masks(check: Callable[..., bool], config: Any, *rest: Any, **keywords: Any) -> bool:
    """Wraps the check that gives masks only to eager attention and SDPA."""
    if is_ours(config):
        return not traits_of(config).batches_without_masks
    return check(config, *rest, **keywords)


def allow_block_table(check: Callable[..., None], config: Any, *rest: Any, **keywords: Any) -> None:
    """Wraps the check that gives a block table only to flash-attn on a GPU."""
    paged = (
        is_ours(config)
        and traits_of(config).batches_without_masks
        and getattr(config, "kv_lora_rank", None) is None  # such layers cache latents, not keys
        and has_block_tables(config)
    )
    if not paged:
        check(config, *rest, **keywords)


def is_continuous_batching(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def packed_operands(
    layer: Any, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Takes (1, Hk, T, D) states, and gives the keys, values and options for `attention`."""
    # The cache and eager attention's mask take the kind of layer from the config too.
    kinds = layers_by_type(layer.config)
    kind = next(kind for kind, layers in kinds.items() if layer.layer_idx in layers)
    key_starts = keywords["cu_seq_lens_k"]
    if isinstance(key_starts, dict):  # the cache has not seen this layer's keywords
        key_starts = key_starts[kind]
    options = {
        "causal": True,
        "window": layer.config.sliding_window if kind == "sliding_attention" else None,
        "align": "bottom_right",
        "cu_seqlens_q": keywords["cu_seq_lens_q"],
    }
    if (
        isinstance(key, PagedStates)
        and isinstance(value, PagedStates)
        and key.materialized is None
        and value.materialized is None
    ):
        paging = {"block_table": key.table, "kv_len": key_starts.diff()}
        return key.pool, value.pool, options | paging
    k, v = (x[0].transpose(0, 1) for x in (key, value))
    return k, v, options | {"cu_seqlens_k": key_starts}
