"""Attention on the tuned kernels, and by the definition."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from . import _core
from ._arguments import convert
from ._arrays import empty, mark_written, require_array
from ._types import Alignment, AnyArray, Array, DType, Options, PerSequence, Values


def _rows_shape(q: Any) -> tuple[int, ...]:
    """(B, H, Sq), and something harmless for a rank that the library will refuse."""
    return (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def _run(
    function: Callable[[dict[str, object]], None], arguments: dict[str, Any], dtype: str | None
) -> Any:
    q, v, given = arguments["q"], arguments["v"], arguments["out"]
    for name in ("q", "k", "v") if given is None else ("q", "k", "v", "out"):
        require_array(name, arguments[name])
    out = empty(q, (*q.shape[:-1], *v.shape[-1:]), dtype) if given is None else given
    lse = empty(q, _rows_shape(q), dtype or "float32") if arguments.pop("return_lse") else None
    arguments["out"], arguments["lse"] = out, lse
    function(convert(arguments))
    if given is not None:
        mark_written(given)
    return out if lse is None else (out, lse)


@overload
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: Literal[False] = False,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array: ...
@overload
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: Literal[True],
    out: Array | None = None,
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: bool,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    left: int | None = None,
    right: int | None = None,
    align: Alignment | None = None,
    q_offset: PerSequence | None = None,
    q_len: PerSequence | None = None,
    kv_start: PerSequence | None = None,
    kv_len: PerSequence | None = None,
    kv_origin: PerSequence | None = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    key_range: Values | None = None,
    sinks: Values | None = None,
    softcap: float | None = None,
    alibi_slopes: Values | None = None,
    mask: Values | None = None,
    compute: DType | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Exact attention in linear memory.

    Query i has position `p = q_offset + i`. When a bound, a chunk or ALiBi makes that matter, give
    `align` or `q_offset`; only plain self-attention needs neither. The five lengths and offsets
    each take an int, or one per sequence.

    Args:
        q: (B, Sq, H, D) in float32, float16 or bfloat16, with any strides.
        k: (B, Sk, Hk, D), in any of those types. Query head h reads KV head `h // (H // Hk)`.
        v: (B, Sk, Hk, Dv).
        scale: Multiplies each dot product. The default is `1 / sqrt(D)`.
        causal: See no key after p.
        window: Causal over this many keys, the query's own included.
        left: See at most this many keys before p.
        right: See at most this many keys after p.
        align: "bottom_right" if the queries are the newest tokens; "top_left" to start at 0.
        q_offset: The first query's position, in place of `align`.
        q_len: Rows from here on are padding, and give 0.
        kv_start: Keys before this position are padding.
        kv_len: Keys from this position on are unused.
        kv_origin: The position of the key in slot 0, for a trimmed cache or a shard.
        sink_tokens: This many first keys stay visible outside the window.
        chunk: See only keys in the same chunk of this many positions, counted from `kv_start`.
        key_range: (B, Sq, 2): each query sees only the positions `lo <= j < hi`.
        sinks: (H) logits that join the softmax's denominator, neither scaled nor capped.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask and ALiBi.
        alibi_slopes: (H) or (B, H): subtracts `slope * abs(p - j)`.
        mask: Bool (True keeps) or additive. It broadcasts to (B, H, Sq, Sk).
        compute: A 16-bit type to which the operands of the two products may be rounded.
        return_lse: Also return each row's log-sum-exp, (B, H, Sq) in float32.
        out: Where to write the result, in any float type.

    Returns:
        (B, Sq, H, Dv) in q's type and library. A row that sees no key is 0.

    Raises:
        ValueError: A shape, length or option breaks a rule. Nothing has been written.
        TypeError: An argument has the wrong type. Nothing has been written.
    """
    return _run(_core.attention, dict(locals()), None)  # type: ignore[no-any-return]


@overload
def reference(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: Literal[False] = False,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array: ...
@overload
def reference(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: Literal[True],
    out: Array | None = None,
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
def reference(
    q: Array,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]:
    """`attention` by the definition: slow, and in float64, which it also takes and returns."""
    arguments = {"q": q, "k": k, "v": v, "return_lse": return_lse, "out": out, **options}
    return _run(_core.reference, arguments, "float64")  # type: ignore[no-any-return]


def weights(q: Array, k: AnyArray, *, scores: bool = False, **options: Unpack[Options]) -> Array:
    """The whole (B, H, Sq, Sk) matrix of probabilities, by the definition.

    It takes the options of `attention`. With `scores`, it gives the scores instead, and -inf for a
    hidden key. The result is float32, or float64 if q is.
    """
    require_array("q", q)
    require_array("k", k)
    dtype = "float64" if q.itemsize == 8 else "float32"
    out: Array = empty(q, (*_rows_shape(q), *k.shape[-3:-2]), dtype)
    _core.weights(convert({"q": q, "k": k, **options, "out": out, "kind": int(scores)}))
    return out
