"""Attention on the tuned kernels, and the float64 reference."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

import numpy as np

from . import _core
from ._arguments import convert
from ._arrays import empty, lse_shape, needs_operator, random_seed, refuse_unseen, require_arrays
from ._calls import forward
from ._types import (
    Alignment,
    AnyArray,
    Array,
    BlockFormat,
    DType,
    Options,
    PerSequence,
    Scale,
    Values,
)


def run(name: str, every_argument: Mapping[str, Any], raise_in_backward: bool = False) -> Any:
    """Runs "attention" or "reference". `ops._attention.call` explains the last argument."""
    arguments = {key: value for key, value in every_argument.items() if value is not None}
    require_arrays(every_argument, "q", "k", "v")
    if arguments.get("dropout") and "seed" not in arguments:
        arguments["seed"] = random_seed(arguments["q"])
    if needs_operator(arguments["q"], arguments.values()):
        from .ops._attention import call

        return call(name, arguments, raise_in_backward)
    return forward(name, arguments)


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
    key_blocks: Values | None = None,
    block_size: tuple[int, int] | None = None,
    k_format: BlockFormat | None = None,
    v_format: BlockFormat | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    cu_seqlens_q: Values | None = None,
    cu_seqlens_k: Values | None = None,
    block_table: Values | None = None,
    ring: bool = False,
    dropout: float = 0.0,
    seed: int | None = None,
    compute: DType | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Exact attention in linear memory.

    Query i has position `p = q_offset + i`. When a bound, a chunk or ALiBi makes that matter, give
    `align` or `q_offset`; only plain self-attention needs neither. The five lengths and offsets
    each take an int, or one per sequence.

    Args:
        q: (B, Sq, H, D) in float32, float16 or bfloat16, with any strides.
        k: (B, Sk, Hk, D), in any of those types or quantised. With Hk < H (GQA or MQA), query head
            h reads KV head `h // (H // Hk)`.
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
        sinks: (H) logits that enter the softmax's denominator, neither scaled nor capped.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask and ALiBi.
        alibi_slopes: (H) or (B, H): subtracts `slope * abs(p - j)`.
        mask: Bool (True keeps) or additive. It broadcasts to (B, H, Sq, Sk), or for packed
            queries to (H, T, the longest `kv_len`).
        key_blocks: (B or 1, heads, ceil(Sq / qb), n), where heads is 1, Hk or H, or for packed
            queries (heads, T, n). Query i sees the key at position j only if `j // kb` is in list
            `i // qb`. Order and repeats mean nothing, and -1 pads a list. Only on the CPU.
        block_size: (qb, kb), with `key_blocks`: the queries that share a list, and the keys in a
            block.
        k_format: "q8_0", "q5_1", "q5_0", "q4_1", "q4_0" or "iq4_nl". k is then uint8, with a block
            of bytes for each 32 channels.
        v_format: The same for v.
        k_scale: Multiplies the codes of an int8 or fp8 k. It broadcasts to k, so it is a number,
            (Hk, 1) for each head, (B, Sk, Hk, 1) for each token, or (Hk, D) for each channel.
        v_scale: The same for v.
        cu_seqlens_q: (B + 1) cumulative lengths. q is then packed, (T, H, D), and the LSE is
            (H, T). k and v are packed too, unless they have rank 4.
        cu_seqlens_k: The same for packed k and v. It defaults to q's.
        block_table: (B, pages of a sequence). k and v are then (pages, page size, Hk, D).
        ring: The key at position j lies in slot `j % Sk`. This and `block_table` need `kv_len`.
        dropout: The probability of dropping a weight. The rest are scaled by `1 / (1 - dropout)`.
        seed: Fixes the dropout mask. By default it comes from torch's or NumPy's global generator.
        compute: A 16-bit type to which the operands of Q K^T and P V may be rounded.
        invariant: Give a token the same bits in one prefill, in any chunking and in decode.
        return_lse: Also return each row's log-sum-exp (LSE), (B, H, Sq) in float32.
        out: Where to write the result, in any float type.

    Returns:
        (B, Sq, H, Dv) in q's type and library. A row that sees no key is 0. In torch, gradients
        flow from it and from the LSE to q, k, v, `sinks` and an additive `mask`.

    Raises:
        ValueError: A shape, length or option breaks a rule. Nothing has been written.
        TypeError: An argument has the wrong type. Nothing has been written.
    """
    # Not locals(), which the compilers of some versions of torch that we support cannot trace.
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "scale": scale,
        "causal": causal,
        "window": window,
        "left": left,
        "right": right,
        "align": align,
        "q_offset": q_offset,
        "q_len": q_len,
        "kv_start": kv_start,
        "kv_len": kv_len,
        "kv_origin": kv_origin,
        "sink_tokens": sink_tokens,
        "chunk": chunk,
        "key_range": key_range,
        "sinks": sinks,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "mask": mask,
        "key_blocks": key_blocks,
        "block_size": block_size,
        "k_format": k_format,
        "v_format": v_format,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "block_table": block_table,
        "ring": ring,
        "dropout": dropout,
        "seed": seed,
        "compute": compute,
        "invariant": invariant,
        "return_lse": return_lse,
        "out": out,
    }
    return run("attention", arguments)  # type: ignore[no-any-return]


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
    return run("reference", arguments)  # type: ignore[no-any-return]


def weights(q: Array, k: AnyArray, *, scores: bool = False, **options: Unpack[Options]) -> Array:
    """The whole (B, H, Sq, Sk) matrix of probabilities, by the definition.

    It takes the options of `attention`. With `scores`, it gives the scores instead, and -inf for a
    hidden key. The result is float32, or float64 if q is. Its last axis counts `j - kv_origin`,
    and for packed queries it is (H, T, Sk). It has no gradient.
    """
    require_arrays({"q": q, "k": k}, "q", "k")
    refuse_unseen("weights", [q, k, *options.values()])
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = random_seed(q)
    dtype = "float64" if q.itemsize == 8 else "float32"
    arguments = convert({"q": q, "k": k, **options, "kind": int(scores)})
    out: Array = empty(q, (*lse_shape(q), key_count(k, arguments)), dtype)
    _core.weights({**arguments, "out": out})
    return out


def key_count(k: Any, arguments: dict[str, Any]) -> int:
    """Sk, or where the keys are not dense, the most that a sequence has."""
    starts = arguments.get("cu_seqlens_k", arguments.get("cu_seqlens_q"))
    if "block_table" in arguments or arguments.get("ring"):
        counts = np.subtract(
            np.asarray(arguments.get("kv_len", 0)), np.asarray(arguments.get("kv_origin", 0))
        )
    elif k.ndim == 3 and starts is not None:
        counts = np.diff(np.ravel(np.asarray(starts)))
    else:
        counts = np.array(k.shape[1:2])
    most = int(np.max(counts, initial=0))
    is_possible = most <= (k.shape[0] if k.ndim == 3 else 2**31)
    return most if is_possible else 0  # the library then names the length that is wrong


def compat_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`attention`, except that a call on a paged cache runs even if an input requires a gradient,
    as it does in flash-attn and AITER. Only the backward pass of such a call raises."""
    return run("attention", {"q": q, "k": k, "v": v, **options}, raise_in_backward=True)


def check(q: Any, k: Any, v: Any, **options: Unpack[Options]) -> None:
    """Raise whatever `attention` would, for front ends that must know before they write a cache."""
    arguments = {"q": q, "k": k, "v": v, **options}
    require_arrays(arguments, "q", "k", "v")
    forward("check", arguments)
