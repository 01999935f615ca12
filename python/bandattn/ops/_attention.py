"""`attention` and `reference` as operators, with their fake, autograd and autocast rules."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _calls
from .._arrays import lend, lse_shape, on_huge_pages, require_arrays
from .._calls import DIFFERENTIABLE
from ._schema import NAMES, SCHEMA, operands

_RESULTS = ("out", "lse", "d_out", "d_lse")
_library = torch.library.Library("bandattn", "FRAGMENT")


def _named(values: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return dict.fromkeys(NAMES) | dict(zip(NAMES, values, strict=False))


def _is_cache(arguments: dict[str, Any]) -> bool:
    return arguments.get("block_table") is not None or bool(arguments.get("ring"))


def _define_backward(name: str) -> Any:
    def run(wanted: list[bool], *values: Any) -> tuple[Tensor, ...]:
        arguments = _named(values[4:]) | dict(zip(_RESULTS, values, strict=False))
        del arguments["out_dtype"]
        names = [of for of, wants in zip(DIFFERENTIABLE, wanted, strict=True) if wants]
        gradients = _calls.backward(name, arguments, names)
        return tuple(gradients.get(of, values[0].new_empty(0)) for of in DIFFERENTIABLE)

    def fake(wanted: list[bool], *values: Any) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty_like(_named(values[4:])[of]) if wants else values[0].new_empty(0)
            for of, wants in zip(DIFFERENTIABLE, wanted, strict=True)
        )

    schema = (
        f"(bool[] wanted, Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, {SCHEMA}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    op = torch.library.custom_op(f"bandattn::{name}_backward", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))


def _define(name: str) -> None:
    exact = torch.float64 if name == "reference" else None
    backward_op = _define_backward(name)

    def new_out(arguments: dict[str, Any]) -> Tensor:
        q: Tensor = arguments["q"]
        shape = *q.shape[:-1], *arguments["v"].shape[-1:]
        return q.new_empty(shape, dtype=arguments.pop("out_dtype") or exact)

    def run(*values: Any) -> Any:
        arguments = _named(values)
        out = on_huge_pages(new_out(arguments))
        return _calls.forward(name, {**arguments, "out": out, "return_lse": True})

    def fake(*values: Any) -> tuple[Tensor, Tensor]:
        out = new_out(_named(values))
        return out, out.new_empty(lse_shape(out), dtype=exact or torch.float32)

    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *tensors = ctx.saved_tensors
        inputs = [s if t is None else t for s, t in zip(ctx.scalars, tensors, strict=True)]
        needs = _named(ctx.needs_input_grad)
        wanted = [bool(needs[of]) for of in DIFFERENTIABLE]
        results = backward_op(wanted, out, lse, d_out, d_lse, *inputs)
        gradients = dict(zip(DIFFERENTIABLE, results, strict=True))
        return tuple(gradients[of] if needs[of] else None for of in NAMES)[
            : len(ctx.needs_input_grad)
        ]

    schema = f"({SCHEMA}) -> (Tensor, Tensor)"
    op = torch.library.custom_op(f"bandattn::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=_save)


def _autocast(device: str, *values: Any) -> Any:
    """Only q, k and v are cast, and a paged or ring cache is still read in place."""
    dtype, count = torch.get_autocast_dtype(device), 1 if _is_cache(_named(values)) else 3
    cast = [x if x.dtype == torch.float64 else x.to(dtype) for x in values[:count]]
    with torch.autocast(device, enabled=False):
        return torch.ops.bandattn.attention(*cast, *values[count:])


_define("attention")
_define("reference")
_library.impl("attention", partial(_autocast, "cpu"), "AutocastCPU")
_library.impl("attention", partial(_autocast, "cuda"), "AutocastCUDA")


def call(name: str, arguments: dict[str, Any]) -> Any:
    """Takes the arguments of `attention`."""
    require_arrays(arguments, "q", "k", "v")
    return_lse, given = arguments.pop("return_lse"), arguments.pop("out")
    options = operands(arguments)
    if "alibi_slopes" in options:
        lend("alibi_slopes", options["alibi_slopes"])  # refuses a gradient
    if _is_cache(options) and torch.is_grad_enabled():
        for of in DIFFERENTIABLE:
            if of in options and options[of].requires_grad:
                raise ValueError(
                    f"{of} requires a gradient, and there is none through a paged or ring cache: "
                    "call it under torch.no_grad(), or train on dense or packed k and v"
                )
    if given is not None:
        shape = *options["q"].shape[:-1], *options["v"].shape[-1:]
        if not isinstance(given, Tensor):
            raise TypeError(f"out is a {type(given).__name__}: here it must be a torch tensor")
        if given.shape != shape:
            raise ValueError(f"out has shape {tuple(given.shape)}: it must be {shape}")
        options["out_dtype"] = given.dtype
    out, lse = getattr(torch.ops.bandattn, name)(**options)
    if given is not None:
        out = given.copy_(out)
    return (out, lse) if return_lse else out
