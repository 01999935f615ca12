"""Forward mode and second derivatives, which only PyTorch's math back end has.

Neither fused kernel has them, PyTorch's or ours. A route gives them wherever a program asks, so
that it need not choose the back end itself.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import (
    count_gradient_transforms,
    in_forward_mode,
    is_fake,
    is_intercepted,
    sdpa_math,
)
from ._counts import count, counted_by_thread


class _ThisThread(threading.local):
    in_own_math = False
    """Whether the math back end runs for us, and not for the program."""


this_thread = _ThisThread()


def by_math(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """SDPA on PyTorch's own math back end, with its weights."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    this_thread.in_own_math = True
    try:
        return sdpa_math(query, key, value, attn_mask, dropout_p, is_causal, **options)
    finally:
        this_thread.in_own_math = False


def transformed_sdpa(host: Callable[..., Any], query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """SDPA as `torch.func` meets it, before any of its transforms."""
    counted = counted_by_thread()
    if query.is_cpu and (in_forward_mode() or count_gradient_transforms() > 1):
        result = by_math(query, *args, **kwargs)[0]
    else:
        result = host(query, *args, **kwargs)
    # A transform may decompose the call before it reaches a kernel that counts.
    if counted_by_thread() == counted and query.is_cpu and not is_fake(query):
        count("a transform of torch.func, or a forward-mode derivative")
    return result


def dual_sdpa(host: Callable[..., Any], query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """SDPA in a program that has opened a dual level."""
    if in_forward_mode() and not is_fake(query):
        return transformed_sdpa(host, query, *args, **kwargs)
    return host(query, *args, **kwargs)


class _Gradients(torch.autograd.Function):
    """The gradients of q, k and v, which `first` computes. Only if they are differentiated does
    `composite` run, which is the forward pass in PyTorch's own operations."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Callable[[], Sequence[Tensor]],
        composite: Callable[..., Tensor],
        d_out: Tensor,
        *qkv: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.composite = composite
        ctx.save_for_backward(d_out, *qkv)
        return tuple(first())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        def gradients(d_out: Tensor, *qkv: Tensor) -> Any:
            return torch.func.vjp(ctx.composite, *qkv)[1](d_out)

        return None, None, *torch.func.vjp(gradients, *ctx.saved_tensors)[1](cotangents)


def fused_backward(host: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The fused backward pass as autograd meets it."""
    if not torch.is_grad_enabled() or is_intercepted():
        return host(*args, **kwargs)
    d_out, query, key, value, _out, _lse, dropout_p, is_causal = args

    def composite(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return by_math(
            q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=True, **kwargs
        )[0]

    return _Gradients.apply(partial(host, *args, **kwargs), composite, d_out, query, key, value)
