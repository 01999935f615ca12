"""The calls of SDPA that never reach its fused kernel.

For dropout, or for values of another size than the keys, PyTorch builds whole matrices of scores in
float32. We take such a call only where nothing can tell the difference: no compiler, transform or
checkpoint is recording it, and the dropout mask is the one that PyTorch would draw.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ... import _calls
from ..._arguments import MAX_HEAD_SIZE
from ..._torch_private import has_saved_tensor_hooks, in_forward_mode, is_fake, is_intercepted
from ._counts import count, this_thread
from ._derivatives import by_math, transformed_sdpa

# Our four passes have a fixed cost, which only many scores repay, or many keys for each channel. A
# call needs one of these pairs of counts. Otherwise PyTorch's matrices are the faster way.
_MIN_SCORES_AND_KEYS_PER_CHANNEL = (1 << 20, 2), (1 << 16, 4)

# Past this, as in a row that finfo.min masks whole, a float64 LSE is too coarse to subtract.
_MAX_LSE = 2.0**30


def _kept(mask: Tensor | None, keep: Tensor) -> Tensor:
    if mask is None:
        return keep
    return mask & keep if mask.dtype == torch.bool else mask.where(keep, -torch.inf)


def _operands(*qkv: Tensor) -> dict[str, Tensor]:
    return {name: x.transpose(1, 2) for name, x in zip("qkv", qkv, strict=True)}


class _Attention(torch.autograd.Function):
    """Dropout's result is attention over the kept keys alone, times their share of the softmax.
    That share comes from two LSEs, of which `whole` is the one over all keys."""

    @staticmethod
    def forward(
        ctx: Any, options: dict[str, Any], dropout: float, whole: Tensor | None, *qkv: Tensor
    ) -> Tensor:
        query, key, value = qkv
        out = query.new_empty((*query.shape[:3], value.shape[3]))
        arguments = options | _operands(*qkv) | {"out": out.transpose(1, 2)}
        keep = None
        if dropout:
            keep = query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.bool)
            arguments["mask"] = _kept(options["mask"], keep.bernoulli_(1 - dropout))
        lse = _calls.with_precise_lse(arguments)[1]
        if whole is not None:
            share = (lse - whole).exp().masked_fill_(lse == -torch.inf, 0)
            out *= (share / (1 - dropout)).float()[..., None]
        ctx.options, ctx.dropout = options | {"mask": None}, dropout
        # The caller may write to the result, as it may to PyTorch's.
        saved_out = out.clone() if any(ctx.needs_input_grad) else None
        ctx.save_for_backward(
            options["mask"], keep, saved_out, lse if whole is None else whole, *qkv
        )
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        mask, keep, out, lse, *qkv = ctx.saved_tensors
        options = ctx.options | {"mask": mask}
        with torch.autocast("cpu", enabled=False):
            if not (torch.is_grad_enabled() or is_intercepted() or torch.compiler.is_compiling()):
                with suppress(ValueError, TypeError):  # d_out is batched, say, and has no memory
                    arguments = options | _operands(*qkv)
                    found = _gradients(arguments, keep, ctx.dropout, out, lse, d_out)
                    return None, None, None, *(found[x].transpose(1, 2).contiguous() for x in "qkv")
            return None, None, None, *_gradients_by_math(qkv, options, keep, ctx.dropout, d_out)


def _gradients_by_math(
    qkv: list[Tensor], options: dict[str, Any], keep: Tensor | None, dropout: float, d_out: Tensor
) -> tuple[Tensor, ...]:
    """For a backward pass that is itself differentiated, transformed or traced."""
    query, key, value = qkv
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        own = {"is_causal": options["causal"], "scale": options["scale"], "enable_gqa": True}
        weights = by_math(query, key, value, options["mask"], **own)[1]
        if keep is not None:
            weights = weights * keep / (1 - dropout)
        out = weights @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return torch.autograd.grad(out, qkv, d_out, create_graph=differentiable)


def _gradients(
    arguments: dict[str, Any],
    keep: Tensor | None,
    dropout: float,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
) -> dict[str, Tensor]:
    rows = arguments | {"lse": lse, "out": out.transpose(1, 2), "d_out": d_out.transpose(1, 2)}
    if keep is None:
        return _calls.backward("attention", rows, "qkv")
    # dS = P (keep dP / (1 - p) - delta). Its first term is over the kept keys, and its second is
    # the gradient of the whole LSE.
    zeros = torch.zeros_like(rows["out"])
    kept = {"mask": _kept(rows["mask"], keep), "out": zeros, "d_out": rows["d_out"] / (1 - dropout)}
    found = _calls.backward("attention", rows | kept | {"merged": True}, "qkv")
    of_lse = {"v": rows["v"][..., :1], "out": zeros[..., :1], "d_out": None, "merged": True}
    d_lse = -torch.linalg.vecdot(d_out, out)
    for name, x in _calls.backward("attention", rows | of_lse | {"d_lse": d_lse}, "qk").items():
        found[name] += x
    return found


def _is_worth_taking(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if (
        query.is_nested
        or key.is_nested
        or value.is_nested
        or not query.ndim == key.ndim == value.ndim == 4
    ):
        return False
    batch, heads, tokens, channels = query.shape
    keys, channels = key.shape[2], max(channels, value.shape[3])
    return channels <= MAX_HEAD_SIZE and any(
        batch * heads * tokens * keys >= scores and keys >= per_channel * channels
        for scores, per_channel in _MIN_SCORES_AND_KEYS_PER_CHANNEL
    )


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    qkv = query, key, value
    if is_intercepted() or has_saved_tensor_hooks():
        return False
    if not (torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()):
        return False  # the program has chosen a back end
    if any(type(x) is not Tensor or not x.is_cpu for x in qkv):
        return False
    if mask is not None and (type(mask) is not Tensor or mask.requires_grad or mask.ndim < 2):
        return False
    return (
        query.dtype == key.dtype == value.dtype != torch.float64
        and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))
        and (gqa or query.shape[1] == key.shape[1])
    )


def _attend(qkv: tuple[Tensor, ...], options: dict[str, Any], dropout: float) -> Tensor | None:
    """Returns None, before it has drawn a random number, if the call is PyTorch's after all."""
    dtype = qkv[0].dtype
    if torch.is_grad_enabled() and any(x.requires_grad for x in qkv):
        # PyTorch saves copies, so the program is free to write to its own tensors.
        qkv = tuple(x.to(torch.float32, copy=True).requires_grad_() for x in qkv)
        if options["mask"] is not None:
            options = options | {"mask": options["mask"].clone()}
    qkv = tuple(x.float() for x in qkv)
    with torch.no_grad():
        arguments = options | _operands(*qkv)
        try:
            _calls.forward("check", arguments.copy())
        except (ValueError, TypeError):
            return None
        whole = None
        if dropout:
            one_channel = arguments | {"v": arguments["v"][..., :1]}
            whole = _calls.with_precise_lse(one_channel, counts=False)[1]
            if not ((whole.abs() < _MAX_LSE) | (whole == -torch.inf)).all():
                return None
    out: Tensor = _Attention.apply(options, dropout, whole, *qkv)
    return out.to(dtype)


def sdpa(
    host: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    call = query, key, value, attn_mask, dropout_p, is_causal
    if in_forward_mode() and not is_fake(query):
        return transformed_sdpa(host, *call, scale=scale, enable_gqa=enable_gqa)
    if (
        type(query) is Tensor
        and (0 < dropout_p < 1 or (dropout_p == 0 and query.size(-1) != value.size(-1)))
        and not (is_causal and attn_mask is not None)
        and _is_worth_taking(query, key, value)
        and _is_ours(query, key, value, attn_mask, enable_gqa)
    ):
        options = {"mask": attn_mask, "causal": is_causal, "align": "top_left", "scale": scale}
        if (out := _attend((query, key, value), options, dropout_p)) is not None:
            count(routed=True)
            return out
    counted = this_thread.counted
    result = host(*call, scale=scale, enable_gqa=enable_gqa)
    # If it came to the fused kernel, that has counted it. A compiler's tracing is not a call.
    if this_thread.counted == counted and (type(query) is Tensor or not is_fake(query)):
        count(routed=False)
    return result
