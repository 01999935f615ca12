"""The calls that SDPA sends to its math back end, and not to its fused kernel.

For dropout, or for values of another size than the keys, PyTorch builds whole matrices of scores in
float32. We take such a call only where nothing can tell the difference: no compiler, transform or
checkpoint is recording it, and the dropout mask is the one that PyTorch would draw.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from ... import _calls, _core
from ..._torch_private import (
    has_saved_tensor_hooks,
    is_fake,
    is_intercepted,
    make_subclass,
    tree_map,
)
from ._counts import count
from ._derivatives import by_math, this_thread

# With fewer queries, or fewer keys than channels, PyTorch's small matrices are the faster way.
_MIN_QUERIES = 16


class _Attention(torch.autograd.Function):
    """Ties the result of a finished forward call to its q, k and v."""

    @staticmethod
    def forward(ctx: Any, call: dict[str, Any], *qkv: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.options = {name: call[name] for name in ("causal", "scale", "dropout")}
        ctx.save_for_backward(call["mask"], call["dropout_mask"], call["out"], call["lse"], *qkv)
        out: Tensor = call["out"].clone()  # the program may write to it, as it may to PyTorch's
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> Any:
        if d_out is None:
            return None, None, None, None
        mask, keep, out, lse, *qkv = ctx.saved_tensors
        call = dict(ctx.options, mask=mask, dropout_mask=keep, out=out, lse=lse)
        if not (torch.is_grad_enabled() or is_intercepted() or torch.compiler.is_compiling()):
            q, k, v = qkv
            d_q, d_k, d_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            with suppress(ValueError, TypeError):  # d_out is batched, say, and has no memory
                d_rows = d_out.resolve_neg() if d_out.stride(-1) == 1 else d_out.contiguous()
                start = perf_counter_ns()
                _core.sdpa_backward(
                    dict(call, q=q, k=k, v=v, d_out=d_rows, d_q=d_q, d_k=d_k, d_v=d_v)
                )
                _core.add_route_time(perf_counter_ns() - start, 1)
                return None, d_q, d_k, d_v
        with torch.autocast("cpu", enabled=False):
            return None, *_gradients_by_math(qkv, call, d_out)


def _weights_by_math(qkv: Sequence[Tensor], call: dict[str, Any]) -> Tensor:
    query, key, value = qkv
    options = {"is_causal": call["causal"], "scale": call["scale"], "enable_gqa": True}
    weights = by_math(query, key, value, call["mask"], **options)[1]
    return weights * call["dropout_mask"] / (1 - call["dropout"]) if call["dropout"] else weights


def _gradients_by_math(
    qkv: Sequence[Tensor], call: dict[str, Any], d_out: Tensor
) -> tuple[Tensor, ...]:
    """For a backward pass that is itself differentiated, transformed or traced."""
    query, _, value = qkv
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        values = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = _weights_by_math(qkv, call) @ values
    return torch.autograd.grad(out, qkv, d_out, create_graph=differentiable)


class _Weights(Tensor):
    """The operator's second result. SDPA drops it, so it is computed only if a program that called
    the operator itself goes on to use it."""

    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = tree_map(lambda x: x.compute() if type(x) is cls else x, (args, kwargs or {}))
        return function(*call[0], **call[1])


def _is_worth_taking(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.is_nested or key.is_nested or not query.ndim == key.ndim == value.ndim == 4:
        return False
    return query.shape[2] >= _MIN_QUERIES and key.shape[2] >= query.shape[3]


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    qkv = query, key, value
    if is_intercepted() or has_saved_tensor_hooks():
        return False
    if not (torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()):
        return False  # the program has chosen a back end
    if any(type(x) is not Tensor or not x.is_cpu or x.is_nested for x in qkv):
        return False
    if mask is not None and (type(mask) is not Tensor or mask.requires_grad or mask.ndim < 2):
        return False
    return (
        query.dtype == key.dtype == value.dtype != torch.float64
        and (mask is None or mask.dtype in (torch.float32, query.dtype))
        and (gqa or query.shape[1] == key.shape[1])
    )


def _copy_of_mask(mask: Tensor | None) -> Tensor | None:
    """An axis that was expanded broadcasts as well with one element."""
    if mask is None:
        return None
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())].clone()


def _attend(given: Sequence[Tensor], call: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Returns None, before it has drawn a random number, if the call is PyTorch's after all."""
    query, key, value = given
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    rows = query.shape[:3]
    out = query.new_empty((*rows, value.shape[3]), dtype=torch.float32)
    call.update(q=query, k=key, v=value, out=out, lse=out.new_empty(rows), dropout_mask=None)
    try:
        _core.sdpa_check(call)
    except (ValueError, TypeError):
        return None

    # PyTorch works on copies in f32, so the program is free to write to its own tensors.
    q, k = query.to(torch.float32, copy=True), key.to(torch.float32, copy=True)
    qkv = q, k, v = q, k, value.to(torch.float32, copy=trains).resolve_neg()
    call.update(q=q, k=k, v=v, mask=_copy_of_mask(call["mask"]))
    if call["dropout"]:
        keep = out.new_empty((*rows, k.shape[2]), dtype=torch.bool)
        call["dropout_mask"] = keep.bernoulli_(1 - call["dropout"])
    start = perf_counter_ns()
    _calls.attend(call, _core.sdpa)
    _core.add_route_time(perf_counter_ns() - start)
    if trains:
        out = _Attention.apply(call, *(x.requires_grad_() for x in qkv))

    @cache
    def compute() -> Tensor:
        with torch.set_grad_enabled(trains), torch.autocast("cpu", enabled=False):
            return _weights_by_math(qkv, call).to(query.dtype)

    weights = make_subclass(_Weights, call["lse"])
    weights.compute = compute
    return out.to(query.dtype), weights


def _why_left(query: Tensor, key: Tensor, value: Tensor) -> str:
    if query.is_nested or query.ndim != 4 or _is_worth_taking(query, key, value):
        return "PyTorch chose its math back end, as for a mask with a gradient or tensors not in 4D"
    return "a call of PyTorch's math back end, so small that that is faster"


def math(
    host: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    # A compiler's tracing is not a call.
    if (
        not this_thread.in_own_math
        and (type(query) is Tensor or not is_fake(query))
        and query.is_cpu
    ):
        results = None
        if (
            _is_worth_taking(query, key, value)
            and _is_ours(query, key, value, attn_mask, enable_gqa)
            and (0 < dropout_p < 1 or (dropout_p == 0 and query.shape[3] != value.shape[3]))
            and not (is_causal and attn_mask is not None)
            and dropout_mask is None
        ):
            call = {"mask": attn_mask, "causal": is_causal, "scale": scale, "dropout": dropout_p}
            results = _attend((query, key, value), call)
        count(_why_left(query, key, value) if results is None else None)
        if results is not None:
            return results
    tensors = query, key, value, attn_mask
    return host(*tensors, dropout_p, is_causal, dropout_mask, scale=scale, enable_gqa=enable_gqa)
