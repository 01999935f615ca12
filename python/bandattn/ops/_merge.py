"""`merge` as an operator."""

from typing import Any

import torch
from torch import Tensor

from .. import _calls
from .._arrays import lse_shape
from ._schema import as_tensor


@torch.library.custom_op("bandattn::merge", mutates_args=())
def _merge(outs: list[Tensor], lses: list[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return _calls.merge(outs, lses, sinks)


@_merge.register_fake
def _(outs: list[Tensor], lses: list[Tensor], sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    first = outs[0]
    return first.new_empty(first.shape), first.new_empty(lse_shape(first), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, sinks = inputs
    ctx.save_for_backward(sinks, *outs, *lses)


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    """The result is a softmax over the parts' LSEs and the sink, applied to their outputs."""
    sinks, *parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    d_out = d_out.float()
    dots = [(d_out * out).sum(-1).mT for out in outs]
    if sinks is not None:
        lses, dots = (
            [*lses, sinks.float()[:, None].expand_as(d_lse)],
            [*dots, torch.zeros_like(d_lse)],
        )
    logits = torch.stack(lses)
    absent = logits == -torch.inf  # such a part may hold NaN
    shares = logits.softmax(0).masked_fill(absent, 0)
    d_shares = torch.stack(dots).masked_fill(absent, 0)
    d_logits = (shares * (d_shares - (shares * d_shares).sum(0) + d_lse)).masked_fill(absent, 0)
    d_outs = [(shares[n].mT[..., None] * d_out).to(out.dtype) for n, out in enumerate(outs)]
    d_sinks = None
    if sinks is not None:
        d_sinks = d_logits[-1].movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)
    return d_outs, list(d_logits[: len(outs)]), d_sinks


_merge.register_autograd(_backward, setup_context=_save)


def call(outs: list[Tensor], lses: list[Tensor], sinks: object) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _merge(
        outs, lses, None if sinks is None else as_tensor("sinks", sinks)
    )
    return result
