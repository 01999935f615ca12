"""The derivatives of `attention` and `reference`.

A custom operator's own autograd rule does not work under `torch.func`, and the compiler does not
trace a Function that has a rule for forward mode. So there is one of each, and they share the
backward operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._calls import DIFFERENTIABLE
from ._refusals import refuse_forward_mode, refuse_second_derivative
from ._schema import NAMES, by_name


def save(ctx: Any, values: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.scalars = [None if isinstance(x, Tensor) else x for x in values]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))


def _saved(ctx: Any) -> list[Any]:
    return [s if t is None else t for s, t in zip(ctx.scalars, ctx.saved_tensors, strict=True)]


def backward(
    op: Callable[..., Any], ctx: Any, needs: tuple[bool, ...], d_out: Any, d_lse: Any
) -> tuple[Any, ...]:
    """`ctx` has saved the two results and then the inputs. `op` is the backward operator."""
    out, lse, *inputs = _saved(ctx)
    wanted = [bool(by_name(needs)[of]) for of in DIFFERENTIABLE]
    gradients = dict(zip(DIFFERENTIABLE, op(wanted, out, lse, d_out, d_lse, *inputs), strict=True))
    return tuple(gradients[of] if need else None for of, need in zip(NAMES, needs, strict=False))


class _Backward(torch.autograd.Function):
    """The backward operator as a Function, which cannot be differentiated."""

    generate_vmap_rule = True
    jvp = staticmethod(refuse_forward_mode)
    backward = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(op: Callable[..., Any], *values: Any) -> Any:
        return op(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass


class Attention(torch.autograd.Function):
    """Takes the operator's name, and then its arguments."""

    generate_vmap_rule = True
    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def forward(name: str, *values: Any) -> Any:
        return getattr(torch.ops.bandattn, name)(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.name, *values = inputs
        save(ctx, (*output, *values))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        op = getattr(torch.ops.bandattn, f"{ctx.name}_backward")

        def apply(wanted: list[bool], *values: Any) -> Any:
            return _Backward.apply(partial(op, wanted), *values)

        return None, *backward(apply, ctx, ctx.needs_input_grad[1:], d_out, d_lse)
