"""The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder`, which calls no SDPA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ... import attention
from ._counts import count

_KEY_PADDING, _PER_SCORE = 1, 2  # PyTorch's types of mask
_MIN_SCORES = 1 << 17  # with fewer, Python costs more than our kernel saves


def dense(
    host: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    known_mask = mask is None or (mask_type, mask.ndim) in ((_KEY_PADDING, 2), (_PER_SCORE, 4))
    is_large = query.ndim == 3 and query.shape[0] * heads * query.shape[1] ** 2 >= _MIN_SCORES
    if is_large and query is key is value and known_mask and not need_weights:
        # PyTorch hides a key wherever the mask is not 0, also if that is a mask of floats.
        keeps = None if mask is None else (mask[:, None, None] if mask.ndim == 2 else mask) == 0
        try:
            q, k, v = linear(query, qkv_weight, qkv_bias).unflatten(2, (3, heads, -1)).unbind(2)
            out, lse = attention(q, k, v, mask=keeps, return_lse=True)
        except (RuntimeError, ValueError, TypeError):
            pass  # PyTorch takes the call, or says what is wrong with it
        else:
            count(routed=True)
            if mask is not None:  # a row that sees no key is NaN there
                out.masked_fill_(lse.mT[..., None] == -torch.inf, torch.nan)
            return linear(out.flatten(2), out_weight, out_bias), None
    count(routed=False)
    weights = qkv_weight, qkv_bias, out_weight, out_bias
    return host(
        query, key, value, width, heads, *weights, mask, need_weights, average_weights, mask_type
    )


def nested(host: Callable[..., Any], *arguments: Any) -> Any:
    count(routed=False)
    return host(*arguments)
