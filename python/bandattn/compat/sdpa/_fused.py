"""PyTorch's fused CPU attention and its backward pass, below autograd and the compiler.

Their results have PyTorch's strides, which compiled code asserts, and its LSE. So either library
can run the backward pass of the other's forward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _calls, _core
from ..._arguments import convert
from ..._arrays import advise_huge_pages
from ._counts import count

_TOP_LEFT = convert({"align": "top_left"})


def _ran(
    function: Callable[[dict[str, Any]], object],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    results: dict[str, Tensor],
) -> bool:
    """Returns False for a call that either library would refuse. PyTorch then says why."""
    if dropout_p or not query.dtype == key.dtype == value.dtype or key.shape != value.shape:
        return False
    arguments = {
        "q": query.transpose(1, 2),
        "k": key.transpose(1, 2),
        "v": value.transpose(1, 2),
        "causal": is_causal,
        **_TOP_LEFT,
        **results,
    }
    if attn_mask is not None:
        if attn_mask.ndim not in (2, 4) or attn_mask.dtype not in (query.dtype, torch.float32):
            return False
        arguments["mask"] = attn_mask
    if scale is not None:
        arguments["scale"] = scale
    try:
        function(arguments)
    except (ValueError, TypeError):
        return False
    return True


def forward(
    host: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    call = query, key, value, dropout_p, is_causal
    if query.ndim == key.ndim == 4:
        batch, heads, tokens, _ = query.shape
        out = advise_huge_pages(torch.empty_like(query))
        lse = query.new_empty((batch, tokens, heads), dtype=torch.float32).transpose(1, 2)
        if _ran(_calls.attend, *call, attn_mask, scale, {"out": out.transpose(1, 2), "lse": lse}):
            count(routed=True)
            if attn_mask is not None:  # a row that sees no key has an LSE of 0 there
                lse.nan_to_num_(torch.nan, torch.inf, 0.0)
            return out, lse
    count(routed=False)
    return host(*call, attn_mask=attn_mask, scale=scale)


def backward(
    host: Callable[..., Any],
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if d_out is not None and query.ndim == key.ndim == value.ndim == 4:
        gradients = {
            f"d_{name}": advise_huge_pages(x.new_empty(x.transpose(1, 2).shape))
            for name, x in zip("qkv", (query, key, value), strict=True)
        }
        d_rows = d_out if d_out.stride(-1) == 1 else d_out.contiguous()
        results = {"out": out.transpose(1, 2), "lse": lse, "d_out": d_rows.transpose(1, 2)}
        call = query, key, value, dropout_p, is_causal, attn_mask, scale
        if _ran(_core.backward, *call, results | gradients):
            return tuple(x.transpose(1, 2) for x in gradients.values())
    tensors = d_out, query, key, value, out, lse
    return host(*tensors, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
