"""PyTorch's `scaled_dot_product_attention`, and a way to route a whole model's calls to it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .. import attention, info, reference

__all__ = ["Calls", "route", "scaled_dot_product_attention"]

_MAX_HEAD_SIZE = 1024


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


def _one_batch_axis(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4)


def _matched_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[Tensor]:
    """One head broadcasts, as any other axis of size 1 does. k and v get the same number."""
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if grouped else max(counts)
    if any(n not in (1, heads) and (not grouped or not n or heads % n) for n in counts):
        rule = "query's must be a multiple of the others" if grouped else "set enable_gqa=True"
        raise ValueError(f"query, key and value have {counts} heads: {rule}")
    shared = math.lcm(*counts[1:])
    return [
        x if n == wanted else x.repeat_interleave(wanted // n, -3)
        for x, n, wanted in zip((q, k, v), counts, (heads, shared, shared), strict=True)
    ]


def _causal_options(bias: CausalBias, sq: int, sk: int, is_causal: bool) -> dict[str, Any]:
    if is_causal:
        raise ValueError("attn_mask is a causal bias and is_causal is set: give only one")
    if (bias.seq_len_q, bias.seq_len_kv) != (sq, sk):
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {sq} and {sk}"
        )
    lower = bias.variant == CausalVariant.LOWER_RIGHT
    return {"causal": True, "align": "bottom_right" if lower else "top_left"}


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
    ranks = [x.ndim for x in (query, key, value)]
    if min(ranks) < 2:
        raise ValueError(f"query, key and value have ranks {ranks}: each must be (..., S, D)")
    rank = max(*ranks, 4)
    q, k, v = (_with_rank(x, rank) for x in (query, key, value))
    q, k, v = _matched_heads(q, k, v, enable_gqa)
    leading = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))

    options: dict[str, Any] = {"causal": is_causal, "align": "top_left"}
    if isinstance(attn_mask, CausalBias):
        options = _causal_options(attn_mask, q.shape[-2], k.shape[-2], is_causal)
    elif attn_mask is not None:
        mask = _with_rank(attn_mask, rank)
        shared = all(size == 1 for size in mask.shape[:-3])
        options["mask"] = mask.flatten(0, -4) if shared else _one_batch_axis(mask, leading)
    function: Any = reference if query.dtype == torch.float64 else attention
    q, k, v = (_one_batch_axis(x, leading).transpose(1, 2) for x in (q, k, v))
    out: Tensor = function(q, k, v, scale=scale, dropout=dropout_p, **options).transpose(1, 2)
    return out.view(*leading, *out.shape[1:])[(0,) * (rank - max(ranks))]


@dataclass
class Calls:
    routed: int = 0
    """Calls that ran on bandattn."""
    passed: int = 0
    """Calls that were left to PyTorch: float64, or a head size outside 1 to 1024."""


_open: list[Calls] = []


def _dispatch(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any) -> Any:
    sizes = query.shape[-1:] + value.shape[-1:]
    fits = query.dtype != torch.float64 and all(0 < size <= _MAX_HEAD_SIZE for size in sizes)
    for calls in _open:
        calls.routed += fits
        calls.passed += not fits
    stock = torch.ops.aten.scaled_dot_product_attention.default.decompose
    return (scaled_dot_product_attention if fits else stock)(query, key, value, *rest, **keywords)


@contextmanager
def route() -> Iterator[Calls]:
    """Run the process's calls of PyTorch's function on bandattn, and count them.

    It takes the function's place in the dispatcher, so it reaches calls however they were imported,
    and those that activation checkpointing repeats.
    """
    library = torch.library.Library("aten", "IMPL")
    keys = ["AutogradCPU", "CPU", *["AutogradCUDA", "CUDA"] * bool(info().gpu)]
    for key in [] if _open else keys:
        library.impl("scaled_dot_product_attention", _dispatch, key)
    # nn.MultiheadAttention's fast path attends by itself.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    _open.append(Calls())
    try:
        yield _open[-1]
    finally:
        _open.pop()
        torch.backends.mha.set_fastpath_enabled(fast_path)
        library._destroy()
