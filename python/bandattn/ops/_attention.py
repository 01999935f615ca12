"""`attention` and `reference` as operators, with their fake, autograd, vmap and autocast rules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _calls
from .._arrays import advise_huge_pages, lse_shape, refuse_gradient
from .._calls import DIFFERENTIABLE
from .._torch_private import in_forward_mode, in_transform
from . import _autograd
from ._refusals import guard_against_tangents, refuse_second_derivative
from ._schema import NAMES, SCHEMA, by_name, operands
from ._vmap import vmap_by_loop

_RESULTS = ("out", "lse", "d_out", "d_lse")
_library = torch.library.Library("bandattn", "FRAGMENT")


def _inference_cache(arguments: dict[str, Any]) -> str | None:
    """The kind of cache, if it is one that is read in place and has no gradient."""
    if arguments["k"].itemsize == 1 or arguments["v"].itemsize == 1:
        return "quantised"
    if arguments.get("block_table") is not None or arguments.get("ring"):
        return "paged or ring"
    return None


def _define_backward(name: str) -> Any:
    def run(wanted: list[bool], *values: Any) -> tuple[Tensor, ...]:
        arguments = by_name(values[4:]) | dict(zip(_RESULTS, values, strict=False))
        del arguments["out_dtype"]
        names = [of for of, wants in zip(DIFFERENTIABLE, wanted, strict=True) if wants]
        gradients = _calls.backward(name, arguments, names)
        return tuple(gradients.get(of, values[0].new_empty(0)) for of in DIFFERENTIABLE)

    def fake(wanted: list[bool], *values: Any) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty_like(by_name(values[4:])[of]) if wants else values[0].new_empty(0)
            for of, wants in zip(DIFFERENTIABLE, wanted, strict=True)
        )

    schema = (
        f"(bool[] wanted, Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, {SCHEMA}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    op = torch.library.custom_op(f"bandattn::{name}_backward", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(refuse_second_derivative)
    op.register_vmap(partial(vmap_by_loop, op))
    guard_against_tangents(_library, f"{name}_backward")
    return op


def _define(name: str) -> None:
    exact = torch.float64 if name == "reference" else None
    backward_op = _define_backward(name)

    def new_out(arguments: dict[str, Any]) -> Tensor:
        q: Tensor = arguments["q"]
        shape = _calls.output_shape(q, arguments["v"], arguments["v_format"])
        return q.new_empty(shape, dtype=arguments.pop("out_dtype") or exact)

    def run(*values: Any) -> Any:
        arguments = by_name(values)
        out = advise_huge_pages(new_out(arguments))
        return _calls.forward(name, {**arguments, "out": out, "return_lse": True})

    def fake(*values: Any) -> tuple[Tensor, Tensor]:
        out = new_out(by_name(values))
        return out, out.new_empty(lse_shape(out), dtype=exact or torch.float32)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _autograd.save(ctx, (*output, *inputs))

    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        return _autograd.backward(backward_op, ctx, ctx.needs_input_grad, d_out, d_lse)

    schema = f"({SCHEMA}) -> (Tensor, Tensor)"
    op = torch.library.custom_op(f"bandattn::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    op.register_vmap(partial(vmap_by_loop, op))
    guard_against_tangents(_library, name)


def _cast(device: str, values: Sequence[Any]) -> list[Any]:
    """Only q, k and v are cast, and a paged, ring or quantised cache is still read in place."""
    dtype, count = torch.get_autocast_dtype(device), 1 if _inference_cache(by_name(values)) else 3
    cast = [x if x.dtype == torch.float64 else x.to(dtype) for x in values[:count]]
    return [*cast, *values[count:]]


def _autocast(device: str, *values: Any) -> Any:
    values_cast = _cast(device, values)
    with torch.autocast(device, enabled=False):
        return torch.ops.bandattn.attention(*values_cast)


_define("attention")
_define("reference")
_library.impl("attention", partial(_autocast, "cpu"), "AutocastCPU")
_library.impl("attention", partial(_autocast, "cuda"), "AutocastCUDA")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _via_autograd_function(name: str, *values: Any) -> Any:
    device = values[0].device.type
    if name == "attention" and not values[0].is_meta and torch.is_autocast_enabled(device):
        values = tuple(_cast(device, values))  # so that the backward pass gets the same operands
    return _autograd.Attention.apply(name, *values)


def call(
    name: str,
    arguments: dict[str, Any],
    raise_in_backward: bool = False,
) -> Any:
    """Takes the arguments of `attention`. With `raise_in_backward`, a call on a paged cache runs
    even if it requires a gradient, and only its backward pass is refused."""
    return_lse, given = arguments.pop("return_lse", False), arguments.pop("out", None)
    options = operands(arguments)
    for of in ("alibi_slopes", "k_scale", "v_scale"):
        if of in options:
            refuse_gradient(of, options[of])
    if (kind := _inference_cache(options)) and torch.is_grad_enabled() and not raise_in_backward:
        for of in DIFFERENTIABLE:
            if of in options and options[of].requires_grad:
                raise ValueError(
                    f"{of} requires a gradient, and there is none through a {kind} cache: "
                    "call it under torch.no_grad(), or train on dense or packed k and v of floats"
                )
    if given is not None:
        shape = _calls.output_shape(options["q"], options["v"], options.get("v_format"))
        if not isinstance(given, Tensor):
            raise TypeError(f"out is a {type(given).__name__}: here it must be a torch tensor")
        if given.shape != shape:
            raise ValueError(f"out has shape {tuple(given.shape)}: it must be {shape}")
        options["out_dtype"] = given.dtype
    if in_transform() or in_forward_mode():
        out, lse = _via_autograd_function(name, *(options.get(of) for of in NAMES))
    else:
        out, lse = getattr(torch.ops.bandattn, name)(**options)
    if given is not None:
        out = given.copy_(out)
    return (out, lse) if return_lse else out
