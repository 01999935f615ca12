"""The extension's functions, with their outputs allocated. Nothing here knows of autograd."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, get_args

import numpy as np

from . import _core
from ._arguments import convert
from ._arrays import (
    advise_huge_pages,
    empty,
    lse_shape,
    mark_written,
    prepare_array,
    require_arrays,
)
from ._formats import channels

DIFFERENTIABLE = ("q", "k", "v", "sinks", "mask")
Operator = Literal["attention", "indexer", "delta_rule"]
_call_counts: dict[Operator, int] = dict.fromkeys(get_args(Operator), 0)


def call_count(operator: Operator = "attention") -> int:
    """How many forward calls of an operator have run on the kernels in this process, from any front
    end, thread or compiled graph. Compare it before and after to see that a model reaches them."""
    if operator not in _call_counts:
        raise ValueError(f"operator is {operator!r}: it must be one of {list(_call_counts)}")
    routed = _core.route_counts()["native"] if operator == "attention" else 0
    return _call_counts[operator] + routed


def count_call(operator: Operator) -> None:
    _call_counts[operator] += 1


def with_device(name: str, arguments: dict[str, Any], first: Any) -> dict[str, Any]:
    """Adds the device, stream and workspace if the first tensor is on a GPU. The reference runs
    only on the CPU."""
    if not getattr(first, "is_cuda", False) or name.startswith("reference"):
        return arguments
    from ._gpu import on_device

    return on_device(name, arguments, first)


def output_shape(q: Any, v: Any, v_format: object) -> tuple[int, ...]:
    return tuple(q.shape)[:-1] + channels("v_format", v, v_format)


def attend(
    converted: dict[str, Any], function: Callable[[dict[str, Any]], None] = _core.attention
) -> None:
    """A forward call of the extension, counted."""
    function(converted)
    count_call("attention")


def with_precise_lse(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Attention's output and a float64 LSE, for a caller that subtracts LSEs from each other."""
    q = arguments["q"]
    lse = empty(q, lse_shape(q), "float64")
    return forward("attention", arguments | {"lse": lse}), lse


def forward(name: str, arguments: dict[str, Any]) -> Any:
    """Runs "attention", "reference" or "check". It modifies `arguments`, those of `attention`, of
    which q, k and v must be arrays."""
    q, given = arguments["q"], arguments.get("out")
    if given is not None:
        require_arrays(arguments, "out")
    return_lse, dtype = (
        arguments.pop("return_lse", False),
        "float64" if name == "reference" else None,
    )
    converted, out = convert(arguments), given
    if given is None:
        out = empty(q, output_shape(q, arguments["v"], arguments.get("v_format")), dtype)
        converted["out"] = prepare_array("out", out) if type(out) is np.ndarray else out
    if return_lse:
        converted["lse"] = empty(q, lse_shape(q), dtype or "float32")
    function = attend if name == "attention" else getattr(_core, name)
    function(with_device(name, converted, q))
    if given is not None:
        mark_written(given)
    return (out, converted["lse"]) if return_lse else out


def backward(
    name: str, arguments: dict[str, Any], wanted: Collection[str], dtype: Any = None
) -> dict[str, Any]:
    """The gradients of the wanted tensors, laid out as those are, and in `dtype` or their own.

    `arguments` are the forward call's, in torch, with `out`, `lse`, `d_out` and `d_lse`.
    """
    import torch

    exact = name == "reference"
    gradients = {}
    for of in wanted:
        own_dtype = torch.float32 if of in ("sinks", "mask") else dtype
        gradients[of] = advise_huge_pages(
            torch.empty_like(arguments[of], dtype=torch.float64 if exact else own_dtype)
        )
    d_out = arguments["d_out"]
    if d_out is not None and d_out.stride(-1) != 1:  # as after out.sum(); kernels gather it slowly
        arguments = {**arguments, "d_out": d_out.contiguous()}
    function = "reference_backward" if exact else "backward"
    given = {**convert(arguments), **{f"d_{of}": x for of, x in gradients.items()}}
    getattr(_core, function)(with_device(function, given, arguments["q"]))
    return {of: x.to(dtype or arguments[of].dtype) for of, x in gradients.items()}


def merge(
    outs: Sequence[Any], lses: Sequence[Any], sinks: object, lse_type: str = "float32"
) -> tuple[Any, Any]:
    first = outs[0]
    out, lse = empty(first, first.shape), empty(first, lse_shape(first), lse_type)
    parts = tuple(
        prepare_array(f"{name}[{n}]", array)
        for name, arrays in (("outs", outs), ("lses", lses))
        for n, array in enumerate(arrays)
    )
    _core.merge(
        parts, with_device("merge", convert({"out": out, "lse": lse, "sinks": sinks}), first)
    )
    return out, lse
