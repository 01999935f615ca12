"""Turns keyword arguments into the dict that the extension takes. The C library checks the rest."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._arrays import prepare_array, refuse_tangents
from ._formats import format_named, prepare_scale

MAX_HEAD_SIZE = 1024

_ALIGNMENTS = {"top_left": 1, "bottom_right": 2}
_COMPUTE_TYPES = {"float32": 1, "f32": 1, "float16": 2, "f16": 2, "bfloat16": 3, "bf16": 3}


def _flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}: it must be True or False")
    return bool(value)


def _number(name: str, value: Any) -> object:
    if isinstance(value, bool):
        raise TypeError(f"{name} is {value}: it must be a number")
    if hasattr(value, "requires_grad"):  # a scalar option gets no gradient and no tangent
        refuse_tangents([value])
        prepare_array(name, value)
    return value


def _count(name: str, value: Any) -> object:
    """C takes 0 to mean off. Python takes None for that, and a size of 0 would hide every key."""
    if _number(name, value) == 0:
        raise ValueError(f"{name} is 0: it must be at least 1, or None for no {name}")
    return value


def _per_sequence(name: str, value: Any) -> object:
    if getattr(value, "ndim", None) == 0 and not getattr(value, "is_cuda", False):
        value = value.item()  # not on a GPU, where it would synchronise
    return _number(name, value) if isinstance(value, (int, float)) else prepare_array(name, value)


def _seed(name: str, value: Any) -> object:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}: it must be an integer")
    return value


def _block_size(name: str, value: Any) -> tuple[Any, ...]:
    sizes = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(sizes, (tuple, list)) or len(sizes) != 2:
        raise TypeError(
            f"{name} is {value!r}: it must be a pair (qb, kb), the queries that share a list and "
            "the keys in a block"
        )
    return tuple(_number(name, size) for size in sizes)


def _alignment(name: str, value: object) -> int:
    if not isinstance(value, str) or value not in _ALIGNMENTS:
        raise ValueError(f'{name} is {value!r}: it must be "top_left" or "bottom_right"')
    return _ALIGNMENTS[value]


def _format(name: str, value: object) -> int:
    return format_named(name, value).id


def _compute_type(name: str, value: object) -> int:
    type_name = (
        np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    )
    if type_name not in _COMPUTE_TYPES:
        raise TypeError(f"{name} is {value!r}: it must be float32, float16 or bfloat16")
    return _COMPUTE_TYPES[type_name]


_CONVERSIONS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("causal", "ring", "invariant", "interleaved", "normalize"), _flag),
    **dict.fromkeys(("compute_k_scale", "compute_v_scale"), _flag),
    **dict.fromkeys(("k_format", "v_format", "format"), _format),
    **dict.fromkeys(("k_scale", "v_scale"), prepare_scale),
    "align": _alignment,
    "compute": _compute_type,
    **dict.fromkeys(("left", "right", "sink_tokens", "scale", "softcap", "dropout"), _number),
    "seed": _seed,
    "block_size": _block_size,
    **dict.fromkeys(("window", "chunk"), _count),
    **dict.fromkeys(("q_offset", "q_len", "kv_start", "kv_len", "kv_origin", "at"), _per_sequence),
    **dict.fromkeys(
        ("q", "k", "v", "out", "lse", "k_cache", "v_cache", "x", "cos", "sin"), prepare_array
    ),
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "block_table"), prepare_array),
    **dict.fromkeys(("key_range", "key_blocks", "sinks", "alibi_slopes", "mask"), prepare_array),
    **dict.fromkeys(("d_out", "d_lse", "cache"), prepare_array),
    **dict.fromkeys(("weights", "gate", "beta", "state", "state_out"), prepare_array),
}


# Most values have these types, and skip the conversion: it would show in a short decode step.
_UNCONVERTED_TYPES = {
    **dict.fromkeys(("causal", "ring", "invariant"), bool),
    **dict.fromkeys(("left", "right", "sink_tokens", "q_offset", "kv_len", "kv_origin"), int),
    **dict.fromkeys(("scale", "softcap", "dropout"), float),
}


def convert(arguments: Mapping[str, object]) -> dict[str, object]:
    """Leaves out what is None. An unknown name passes as it is, for the extension to refuse."""
    return {
        name: value
        if _UNCONVERTED_TYPES.get(name) is type(value) or name not in _CONVERSIONS
        else _CONVERSIONS[name](name, value)
        for name, value in arguments.items()
        if value is not None
    }
