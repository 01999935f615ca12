"""The arguments of `attention` as an operator takes them: tensors and plain scalars."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._arguments import convert

_PER_SEQUENCE = ("q_offset", "q_len", "kv_start", "kv_len", "kv_origin")
_INDICES = ("key_range", "cu_seqlens_q", "cu_seqlens_k", "block_table")

# Exported programs depend on this order, so it grows only at its end.
OPTIONS = {
    **dict.fromkeys(("sinks", "mask", "alibi_slopes", *_PER_SEQUENCE, *_INDICES, "seed"), "Tensor"),
    **dict.fromkeys(("scale", "softcap", "dropout"), "float"),
    **dict.fromkeys(("window", "left", "right", "sink_tokens", "chunk"), "SymInt"),
    **dict.fromkeys(("causal", "ring", "invariant"), "bool"),
    "align": "str",
    "compute": "ScalarType",
    "out_dtype": "ScalarType",
    **dict.fromkeys(("k_format", "v_format"), "str"),
    **dict.fromkeys(("k_scale", "v_scale", "key_blocks", "block_size"), "Tensor"),
}
NAMES = ("q", "k", "v", *OPTIONS)
SCHEMA = "Tensor q, Tensor k, Tensor v, " + ", ".join(
    f"{kind}? {name}=None" for name, kind in OPTIONS.items()
)

_COMPUTE_TYPES = {1: torch.float32, 2: torch.float16, 3: torch.bfloat16}


def by_name(values: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return dict.fromkeys(NAMES) | dict(zip(NAMES, values, strict=False))


def as_tensor(name: str, value: Any) -> torch.Tensor:
    """An int for all sequences becomes a tensor of rank 0."""
    if isinstance(value, torch.Tensor):
        return value
    if name == "seed":  # its 64 bits, as torch's signed type holds them
        value = (_integer(name, value) + 2**63) % 2**64 - 2**63
    elif not torch.compiler.is_compiling():
        convert({name: value})  # for its errors, which name the argument
    if name in ("sinks", "alibi_slopes"):
        return torch.tensor(value, dtype=torch.float64)
    return torch.tensor(value, dtype=torch.float32 if name in ("k_scale", "v_scale") else None)


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}: it must be an integer")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)


def _operand(name: str, value: Any) -> object:
    kind = OPTIONS.get(name, "Tensor")
    if kind == "Tensor":
        return as_tensor(name, value)
    checked: Any = convert({name: value})[name]
    if kind == "SymInt":
        return _integer(name, value)
    if kind == "float":
        if not (isinstance(value, float) or hasattr(value, "__float__")):  # 2.11 traces the first
            raise TypeError(f"{name} is {value!r}: it must be a number")
        return float(value)
    return _COMPUTE_TYPES[checked] if name == "compute" else checked if kind == "bool" else value


def operands(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name in arguments:
        if name not in NAMES or name == "out_dtype":
            raise TypeError(f"got an unexpected keyword argument '{name}'")
    return {name: _operand(name, value) for name, value in arguments.items() if value is not None}
