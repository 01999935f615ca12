"""The attention function that transformers' layers call."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from ... import attention, merge, reference
from ..._arguments import MAX_HEAD_SIZE
from ..._arrays import random_seed
from ._batching import is_continuous_batching, packed_operands
from ._keywords import refuse_unknown_tensors
from ._loans import operands
from ._mask import BandMask
from ._notices import wants_weights
from ._packing import Options, is_known_to_be_zero
from ._selection import (
    SelectionMask,
    block_size_of,
    mask_is_faster,
    selected_keys,
    selection_as_mask,
)
from ._step import plain_step
from ._tracing import can_read_values
from ._traits import traits_of_layer
from ._visibility import apply_both, visible_keys

# Their eager attention applies the sink to the output, and returns the weights without it.
_WEIGHTS_WITHOUT_SINKS = ("granite_swa", "granitemoe_swa")


def _selection(
    module: Module, mask: Tensor | None, query: Tensor, key: Tensor, keywords: dict[str, Any]
) -> Options:
    blocks, tokens = keywords.get("block_indices"), keywords.get("indices")
    if isinstance(mask, SelectionMask) and mask.materialized is None:
        mask.check_unwritten()
        tokens = mask.lists
        if blocks is None and mask_is_faster(tokens, query, key):
            return {"mask": selection_as_mask(tokens, 1, query, key)}
    elif mask is not None and not isinstance(mask, BandMask):
        tokens = None  # the layer has built its dense mask from them
    if blocks is None:
        return {} if tokens is None else selected_keys(tokens, 1, query, key)
    options = selected_keys(blocks, block_size_of(module), query, key)
    if tokens is not None:  # a call takes one list for each query
        options["mask"] = apply_both(options.get("mask"), selection_as_mask(tokens, 1, query, key))
    return options


def _attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The kernels have no float64, which people use to check gradients."""
    function: Callable[..., Any] = reference if q.dtype == torch.float64 else attention
    return function(q, k, v, **options)


def _attend(
    q: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options
) -> Tensor:
    k, v, options = operands(key, value, options)
    if sinks is None or sinks.ndim < 4:
        return cast(Tensor, _attention(q, k, v, sinks=sinks, **options))
    # A sink logit for each token, (B, H, Sq, 1), is a partial result whose output is zero.
    out, lse = _attention(q, k, v, return_lse=True, **options)
    logits = sinks[..., 0].float().expand_as(lse)
    return merge([out, out.new_zeros(()).expand_as(out)], [lse, logits])[0]


def _attend_as_eager(q: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """An additive mask hides a key by the lowest finite number. So under it, a query that sees no
    key gives every key the same weight, where ours and SDPA's result is zero."""
    k, v, in_place = operands(key, value, options)
    out, lse = _attention(q, k, v, return_lse=True, **in_place)
    sees_none = lse.isneginf().transpose(1, 2)
    if can_read_values() and not sees_none.any():
        return cast(Tensor, out)
    if q.shape[1] > 1 and not out.requires_grad and "dropout" not in options:  # all rows are alike
        average = value.mean(2).repeat_interleave(q.shape[2] // value.shape[1], 1)[:, None]
    else:
        kept = ("scale", "softcap", "dropout", "seed", "kv_origin")
        hidden = {name: options[name] for name in kept if name in options}
        lowest = torch.finfo(torch.float32).min
        hidden["mask"] = q.new_full((1, 1, 1, 1), lowest, dtype=torch.float32)
        hidden["q_len"] = (sees_none.any(2).flip(1).cumsum(1) > 0).sum(1)
        average = _attend(q, key, value, None, hidden)
    return torch.where(sees_none[..., None], average.to(out.dtype), out)


def _may_see_no_key(options: Options) -> bool:
    mask = options.get("mask")
    is_bool = mask is not None and mask.dtype == torch.bool
    return is_bool or "kv_start" in options or "key_blocks" in options


def _weights(attend: Callable[..., Tensor], key: Tensor) -> Tensor:
    """(B, H, Sq, Sk), as attention over one-hot values, so that they have gradients."""
    one_hot = torch.eye(key.shape[2], dtype=key.dtype, device=key.device)
    parts = [attend(x.expand(*key.shape[:3], -1)) for x in one_hot.split(MAX_HEAD_SIZE, 1)]
    return torch.cat(parts, -1).transpose(1, 2).contiguous()


def attention_forward(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, S, D) tensors and gives (B, Sq, H, Dv), as transformers expects."""
    out = None if dropout else plain_step(query, key, value, attention_mask, scaling, keywords)
    if out is not None:
        return out, None
    refuse_unknown_tensors(module, keywords)
    if not query.shape[0] == key.shape[0] == value.shape[0]:  # eager attention broadcasts them
        (batch,) = torch.broadcast_shapes(query.shape[:1], key.shape[:1], value.shape[:1])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    batch, _, q_size, _ = query.shape
    sinks = keywords.get("s_aux", keywords.get("sinks"))
    options: Options = {"scale": scaling, "softcap": keywords.get("softcap")}
    if dropout:
        options.update(dropout=dropout, seed=random_seed(query))
    selection = _selection(module, attention_mask, query, key, keywords)
    selected, bias = selection.pop("mask", None), keywords.get("position_bias")
    q, traits = query.transpose(1, 2), traits_of_layer(module)

    if is_continuous_batching(keywords) and (
        traits.batches_without_masks or attention_mask is None
    ):
        if selection or any(x is not None for x in (selected, bias, attention_mask)):
            raise ValueError(
                f"{type(module).__name__} passes a mask, a bias or a selection of keys, which does "
                'not fit continuous batching: load with attn_implementation="sdpa"'
            )
        k, v, form = packed_operands(module, key, value, keywords)
        return _attention(q[0], k, v, sinks=sinks, **options, **form)[None], None

    options |= visible_keys(module, attention_mask, (batch, q_size, key.shape[2]), keywords)
    if selection and not is_known_to_be_zero(options.get("kv_origin", 0)):
        # Lists count positions, and the model counts from the first key that its cache has kept.
        lists = selection_as_mask(selection["key_blocks"], selection["block_size"][1], query, key)
        selected = apply_both(selected, lists)
    else:
        options |= selection
    if selected is not None:
        options["mask"] = apply_both(options.get("mask"), selected)
    # SDPA's mask is additive too, once transformers has added a bias to it.
    averages = (traits.default == "eager" or bias is not None) and _may_see_no_key(options)
    if bias is not None:
        options["mask"] = apply_both(options.get("mask"), bias)

    def attend(value: Tensor, sinks: Tensor | None) -> Tensor:
        if averages and sinks is None:  # a sink takes all the weight of such a query
            return _attend_as_eager(q, key, value, options)
        return _attend(q, key, value, sinks, options)

    weights = None
    if keywords.get("output_attentions") or wants_weights():
        family = getattr(getattr(module, "config", None), "model_type", None)
        shown = None if family in _WEIGHTS_WITHOUT_SINKS else sinks
        weights = _weights(partial(attend, sinks=shown), key)
    return attend(value, sinks), weights
