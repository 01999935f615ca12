"""PyTorch's `scaled_dot_product_attention`."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from ..._arrays import advise_huge_pages, needs_operator
from ..._attention import run


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


def _flatten_batch(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4)


def _matched_heads(q: Tensor, k: Tensor, v: Tensor, gqa: bool) -> list[Tensor]:
    """One head broadcasts, as any other axis of size 1 does. k and v get the same number."""
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if gqa else max(counts)
    if any(n not in (1, heads) and (not gqa or not n or heads % n) for n in counts):
        rule = "query's must be a multiple of the others" if gqa else "set enable_gqa=True"
        raise ValueError(f"query, key and value have {counts} heads: {rule}")
    shared = math.lcm(*counts[1:])
    return [
        x if n == wanted else x.repeat_interleave(wanted // n, -3)
        for x, n, wanted in zip((q, k, v), counts, (heads, shared, shared), strict=True)
    ]


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Its module takes seconds to import, and whoever has such a bias has imported it."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _causal_options(bias: Any, sq: int, sk: int, is_causal: bool) -> dict[str, Any]:
    if is_causal:
        raise ValueError("attn_mask is a causal bias and is_causal is set: give only one")
    if (bias.seq_len_q, bias.seq_len_kv) != (sq, sk):
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {sq} and {sk}"
        )
    lower = bias.variant.name == "LOWER_RIGHT"
    return {"causal": True, "align": "bottom_right" if lower else "top_left"}


def _new_output(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, shape: Any) -> Tensor:
    """PyTorch's fused kernel lays its output out like the query, and its math path contiguously.
    Model code calls `view` on the result, so we follow the choice that it makes on the CPU."""
    fused = (
        all(x.ndim == 4 and x.stride(-1) == 1 for x in (q, k, v))
        and q.shape == shape
        and len(q) == len(k) == len(v)
        and not dropout
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
    )
    return torch.empty_like(q) if fused else q.new_empty(shape)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes (..., H, S, D) tensors. As in PyTorch, `is_causal` aligns top-left."""
    if query.is_nested or key.is_nested or value.is_nested:
        raise TypeError(
            "query, key or value is a nested tensor: use bandattn.attention's packed form"
        )
    ranks = [x.ndim for x in (query, key, value)]
    if min(ranks) < 2:
        raise ValueError(f"query, key and value have ranks {ranks}: each must be (..., S, D)")
    rank = max(*ranks, 4)
    q, k, v = (_with_rank(x, rank) for x in (query, key, value))
    q, k, v = _matched_heads(q, k, v, enable_gqa)
    leading = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    shape = (*leading, *q.shape[-3:-1], v.shape[-1])[rank - max(ranks) :]

    options: dict[str, Any] = {"causal": is_causal, "align": "top_left"}
    if _is_causal_bias(attn_mask):
        options, attn_mask = _causal_options(attn_mask, q.shape[-2], k.shape[-2], is_causal), None
    elif attn_mask is not None:
        mask = _with_rank(attn_mask, rank)
        shared = all(size == 1 for size in mask.shape[:-3])
        options["mask"] = mask.flatten(0, -4) if shared else _flatten_batch(mask, leading)
    q, k, v = (_flatten_batch(x, leading).transpose(1, 2) for x in (q, k, v))
    options.update(q=q, k=k, v=v, scale=scale, dropout=dropout_p, return_lse=False, out=None)
    name = "reference" if query.dtype == torch.float64 else "attention"

    result = _new_output(query, key, value, attn_mask, dropout_p, shape)
    if not needs_operator(q, options.values()):
        target = _with_rank(advise_huge_pages(result), rank).flatten(0, -4).transpose(1, 2)
        run(name, options | {"out": target})
        return result
    out: Tensor = run(name, options).transpose(1, 2).view(shape)
    if out.stride() == result.stride():
        return out
    return out.new_empty_strided(shape, result.stride()).copy_(out)
