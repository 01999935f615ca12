"""AITER's attention functions on bandattn.

Arguments that only steer its GPU kernels change nothing here: `deterministic`, `how_v3_bf16_cvt`,
`num_splits` and the maximum lengths.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._attention import compat_attention as attention
from ._flash_style import (
    FP8,
    band_of,
    index_in_sequence,
    per_tensor_scale,
    per_token,
    refuse,
    unit_scales,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "unified_attention"]

Result = Tensor | tuple[Tensor, ...]


def _options(
    causal: bool,
    window_size: Sequence[int],
    scale: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> dict[str, Any]:
    return {
        **band_of(causal, window_size),
        "sink_tokens": window_size[2] if len(window_size) > 2 else 0,
        "scale": scale,
        "alibi_slopes": slopes,
        "sinks": sinks,
    }


def _result(out: Tensor, lse: Tensor, return_lse: bool, return_attn_probs: bool) -> Result:
    extras = [lse] * return_lse + [out.new_empty(0)] * return_attn_probs
    return (out, *extras) if extras else out


def _with_bias_among_queries(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: dict[str, Any], qq_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs one paged sequence at a time. A packed mask would hold every token's row of zeros for
    the longest sequence's cached keys."""
    if qq_bias.ndim != 2 or (options["q_len"] > min(qq_bias.shape)).any():
        raise ValueError(
            f"qq_bias has shape {tuple(qq_bias.shape)}: it must cover max_seqlen_q squared"
        )
    # A call without queries checks the arguments, and gives the rows past the last sequence.
    no_queries: dict[str, Any] = options | {"q_len": 0}
    padding, padding_lse = attention(q, k, v, return_lse=True, out=out, **no_queries)
    options = dict(options)
    starts = options.pop("cu_seqlens_q").tolist()
    per_sequence = [
        name
        for name, rank in {"q_len": 1, "kv_len": 1, "block_table": 2, "alibi_slopes": 2}.items()
        if getattr(options.get(name), "ndim", 0) == rank
    ]
    outs, lses = [], []
    for b, (begin, end) in enumerate(pairwise(starts)):
        own = options | {name: options[name][b : b + 1] for name in per_sequence}
        new, cached = end - begin, int(own["kv_len"]) - (end - begin)
        own["mask"] = torch.nn.functional.pad(qq_bias[:new, :new], (cached, 0))
        own["out"] = None if out is None else torch.empty_like(out[None, begin:end])
        part, lse = attention(q[None, begin:end], k, v, return_lse=True, **own)
        outs.append(part[0])
        lses.append(lse[0])
    rest = slice(starts[-1], None)
    return torch.cat([*outs, padding[rest]]), torch.cat([*lses, padding_lse[:, rest]], 1)


def _covers_all_rows(q_len: Tensor, rows: int) -> bool:
    """False also where reading the lengths would wait for a GPU or break a compiled graph."""
    readable = type(q_len) is Tensor and q_len.is_cpu and not torch.compiler.is_compiling()
    return readable and sum(q_len.tolist()) == rows


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    options: dict[str, Any],
    qq_bias: Tensor | None = None,
    factor: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """AITER leaves the rows of `out` that no sequence computes as they are, while `attention`
    zeroes them. `factor` multiplies the output."""
    starts, q_len = options["cu_seqlens_q"], options["q_len"]
    target, to_fp8 = out, out is not None and out.dtype in FP8
    scales = isinstance(factor, Tensor) or factor != 1
    if out is not None and (
        qq_bias is not None or scales or to_fp8 or not _covers_all_rows(q_len, len(q))
    ):
        # The factor comes before the rounding to 16 bits, which could overflow without it.
        widened = to_fp8 or (scales and out.dtype in (torch.float16, torch.bfloat16))
        target = torch.empty_like(out, dtype=torch.float32 if widened else None)
    if qq_bias is not None:
        result, lse = _with_bias_among_queries(q, k, v, target, options, qq_bias)
    else:
        result, lse = attention(q, k, v, return_lse=True, out=target, **options)
    if out is None or target is out:
        return result, lse
    computed = index_in_sequence(starts, len(q)) < per_token(q_len, starts, len(q))
    scaled = result * factor if scales else result
    if to_fp8:
        scaled = scaled.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max).to(out.dtype)
    return out.copy_(torch.where(computed[:, None, None].to(out.device), scaled, out)), lse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
) -> Result:
    """The cumulative lengths give the real tokens of a batch that is padded on the right."""
    options = _options(causal, window_size, softmax_scale, alibi_slopes, sink_ptr)
    options["dropout"] = dropout_p
    q_len, kv_len = (None if x is None else x.diff() for x in (cu_seqlens_q, cu_seqlens_kv))
    out, lse = attention(q, k, v, return_lse=True, mask=bias, q_len=q_len, kv_len=kv_len, **options)
    return _result(out, lse, return_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Result:
    """The padded lengths say where sequences start, and the plain ones how long they are.

    `bias` has a row for each packed query, and a column for each key of its sequence. Sequences of
    at most `min_seqlen_q` queries are skipped: their rows of `out` stay, as padding does.
    """
    if block_table is not None and cu_seqlens_k_padded is not None:
        raise ValueError("cu_seqlens_k_padded and block_table are both set: give only one")
    q_len, kv_len = cu_seqlens_q.diff(), cu_seqlens_k.diff()
    if min_seqlen_q > 0:
        q_len = q_len.masked_fill((q_len > 0) & (q_len <= min_seqlen_q), 0)
    options = _options(causal, window_size, softmax_scale, alibi_slopes, sink_ptr) | {
        "dropout": dropout_p,
        "mask": bias,
        "softcap": max(logits_soft_cap, 0),
        "cu_seqlens_q": cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded,
        "q_len": q_len,
        "kv_len": kv_len,
        "block_table": block_table,
        "cu_seqlens_k": cu_seqlens_k_padded,
    }
    if block_table is None and cu_seqlens_k_padded is None:
        options["cu_seqlens_k"] = cu_seqlens_k
    if bias is not None and (
        bias.ndim != 2 or len(bias) != len(q) or (kv_len > bias.shape[1]).any()
    ):
        raise ValueError(f"bias has shape {tuple(bias.shape)}: it must be (T, max_seqlen_k)")
    return _result(*_varlen(q, k, v, out, options), return_lse, return_attn_probs)


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Causal attention of packed queries over a paged cache. It fills and returns `out`.

    `seqused_k` counts the sequences, and rows past the last one stay as they are. q, the cache and
    `out` may each be fp8.
    """
    refuse(
        q_scales=q_scales, shuffled_kv_cache=bool(shuffled_kv_cache), skip_reduce=bool(skip_reduce)
    )
    if not causal:
        raise ValueError("causal is False: unified_attention is always causal")
    descale = per_tensor_scale("q_descale", q_descale) * per_tensor_scale("k_descale", k_descale)
    divisor = per_tensor_scale("output_scale", output_scale)
    if not isinstance(divisor, Tensor) and divisor == 0:
        raise ValueError("output_scale is 0: the result is divided by it")
    starts = cu_seqlens_q[: len(seqused_k) + 1]
    q_len = starts.diff()
    options = {
        **band_of(causal, window_size),
        "scale": softmax_scale if isinstance(descale, Tensor) else softmax_scale * descale,
        "softcap": max(softcap, 0),
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "cu_seqlens_q": starts,
        "q_len": q_len,
        "block_table": block_table[: len(seqused_k)],
        "kv_len": seqused_k,
    }
    if q.dtype in FP8:
        q = q.bfloat16()
    if scales := unit_scales(k, v):  # every fp8 number is exact in either 16-bit type
        options |= {**scales, "compute": q.dtype}
    if isinstance(descale, Tensor):  # on a GPU; an f16 query could overflow under it
        options["compute"] = torch.float32 if q.dtype == torch.float32 else torch.bfloat16
        q = q.float() * descale
    factor = per_tensor_scale("v_descale", v_descale) / divisor
    return _varlen(q, k, v, out, options, qq_bias, factor)[0]
