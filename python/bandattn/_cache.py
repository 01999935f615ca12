"""Rotary embedding of new tokens, writing them to a KV cache, and reading a quantised one back."""

from collections.abc import Mapping

from . import _core
from ._arguments import convert
from ._arrays import empty, mark_written, refuse_unseen, require_arrays
from ._calls import with_device
from ._formats import channels, prepare_scale
from ._types import AnyArray, Array, BlockFormat, PerSequence, Scale, Values


def _computed_scales(arguments: Mapping[str, object]) -> list[str]:
    return [name for name in ("k_scale", "v_scale") if arguments.get(f"compute_{name}")]


def append(
    k_cache: AnyArray,
    v_cache: AnyArray | None,
    k: AnyArray,
    v: AnyArray | None,
    *,
    at: PerSequence,
    cu_seqlens: Values | None = None,
    block_table: Values | None = None,
    ring: bool = False,
    k_format: BlockFormat | None = None,
    v_format: BlockFormat | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    compute_k_scale: bool = False,
    compute_v_scale: bool = False,
) -> None:
    """Store new keys and values in place, in the cache's type or format.

    A write that does not fit raises `ValueError`, and the cache is untouched.

    Args:
        k_cache: (B, Sk, Hk, D), or with `block_table` (pages, page size, Hk, D).
        v_cache: As `k_cache`, with Dv. It and `v` are None if V is a view of K.
        k: (B, S, Hk, D), or with `cu_seqlens` (T, Hk, D).
        v: As `k`, with Dv.
        at: The position of each sequence's first new token.
        cu_seqlens: (B + 1) cumulative lengths of packed tokens.
        block_table: (B, pages of a sequence).
        ring: Position j goes to slot `j % Sk`.
        k_format: A block format such as "q8_0", for a uint8 cache. The bytes are ggml's.
        v_format: The same for `v_cache`.
        k_scale: For an int8 or fp8 cache, to which it broadcasts. The cache gets `k / k_scale`,
            rounded and saturated.
        v_scale: The same for `v_cache`.
        compute_k_scale: Write each new row's scale into `k_scale`, which has the cache's shape with
            a last axis of 1. It is the row's largest magnitude over the type's largest code.
        compute_v_scale: The same for `v_scale`.
    """
    arguments = dict(locals())
    refuse_unseen("append", arguments.values())
    require_arrays(arguments, "k_cache", "k")
    if v is not None or v_cache is not None:
        require_arrays(arguments, "v_cache", "v")
    converted = convert(arguments)
    computed = _computed_scales(converted)
    require_arrays(arguments, *computed)
    for name in computed:
        converted[f"{name} to compute"] = converted.pop(name)
    _core.append(with_device("append", converted, k))
    for name in ("k_cache", "v_cache", *computed):
        mark_written(arguments[name])


def dequantize(
    cache: Array,
    *,
    format: BlockFormat | None = None,
    scale: Scale | None = None,
    out: Array | None = None,
) -> Array:
    """The numbers that a cache stands for, in float32.

    Args:
        cache: Keys or values as `attention` takes them, or any slice of their leading axes.
        format: As `k_format`.
        scale: As `k_scale`.
        out: Where to write the result, in any float type.
    """
    arguments = dict(locals())
    refuse_unseen("dequantize", arguments.values())
    require_arrays(arguments, "cache")
    if out is not None:
        require_arrays(arguments, "out")
    shape = *cache.shape[:-1], *channels("format", cache, format)
    result: Array = empty(cache, shape, "float32") if out is None else out
    converted = convert({"cache": cache, "format": format, "out": result})
    if scale is not None:  # elsewhere this name is a plain number
        converted["scale"] = prepare_scale("scale", scale)
    _core.dequantize(with_device("dequantize", converted, cache))
    mark_written(out)
    return result


def rotary(
    x: Array,
    cos: AnyArray,
    sin: AnyArray,
    *,
    at: PerSequence,
    cu_seqlens: Values | None = None,
    interleaved: bool = False,
    out: Array | None = None,
) -> Array:
    """Rotary embedding: each pair (a, b) becomes (a cos - b sin, a sin + b cos).

    Args:
        x: (B, S, H, D), or with `cu_seqlens` (T, H, D).
        cos: (positions, R). Only the first 2R channels are rotated.
        sin: (positions, R).
        at: The position of each sequence's first token.
        cu_seqlens: (B + 1) cumulative lengths of packed tokens.
        interleaved: Pair m is channels 2m and 2m + 1, and not m and m + R.
        out: Where to write the result. It may be `x`.
    """
    arguments = dict(locals())
    refuse_unseen("rotary", arguments.values())
    require_arrays(arguments, "x", "cos", "sin")
    if out is not None:
        require_arrays(arguments, "out")
    result: Array = empty(x, x.shape) if out is None else out
    _core.rotary(with_device("rotary", convert({**arguments, "out": result}), x))
    mark_written(out)
    return result
