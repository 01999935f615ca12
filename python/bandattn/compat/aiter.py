"""AITER's attention functions on bandattn.

Arguments that only steer its GPU kernels change nothing here: `deterministic`, `how_v3_bf16_cvt`,
`num_splits`, `min_seqlen_q` and the maximum lengths.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import attention
from .._attention import check
from ._flash_style import band_of

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "unified_attention"]

Result = Tensor | tuple[Tensor, ...]


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    window_size = given["window_size"]
    return {
        **band_of(given["causal"], window_size),
        "sink_tokens": window_size[2] if len(window_size) > 2 else 0,
        "scale": given["softmax_scale"],
        "alibi_slopes": given["alibi_slopes"],
        "sinks": given["sink_ptr"],
        "dropout": given["dropout_p"],
    }


def _result(out: Tensor, lse: Tensor, return_lse: bool, return_attn_probs: bool) -> Result:
    extras = [lse] * return_lse + [out.new_empty(0)] * return_attn_probs
    return (out, *extras) if extras else out


def _biased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    options: dict[str, Any],
    bias_of: Callable[[range, int], Tensor],
) -> tuple[Tensor, Tensor]:
    """A packed call with a dense bias, which only dense queries take: one sequence at a time.

    `bias_of` gets a sequence's rows in q and its number of keys.
    """
    with torch.no_grad():
        check(q, k, v, **options)
    options, given = dict(options), out
    starts, key_starts = options.pop("cu_seqlens_q"), options.pop("cu_seqlens_k", None)
    # A call that sees no key fills the rows that no sequence owns.
    out, lse = attention(
        q,
        k,
        v,
        return_lse=True,
        out=out,
        cu_seqlens_q=starts,
        cu_seqlens_k=key_starts,
        **{**options, "q_len": 0},
    )
    if out.requires_grad:  # the backward pass reads these, so the sequences go into copies
        out, lse = (out.clone() if given is None else given), lse.clone()
    per_sequence = [
        name
        for name, rank in {"q_len": 1, "kv_len": 1, "block_table": 2, "alibi_slopes": 2}.items()
        if getattr(options.get(name), "ndim", 0) == rank
    ]
    for b, (first, last) in enumerate(pairwise(starts.tolist())):
        own = options | {name: options[name][b : b + 1] for name in per_sequence}
        keys, values = k, v
        if key_starts is not None:
            keys, values = (
                x[None, key_starts[b] : key_starts[b + 1]][:, : int(own["kv_len"])] for x in (k, v)
            )
        mask = bias_of(range(first, last), int(own["kv_len"]))
        rows = slice(first, last)
        _, lse[None, :, rows] = attention(
            q[None, rows], keys, values, return_lse=True, out=out[None, rows], mask=mask, **own
        )
    return out, lse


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
    options = _options(locals())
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

    `bias` has a row for each packed query, and a column for each key of its sequence.
    """
    options: dict[str, Any] = _options(locals()) | {
        "softcap": max(logits_soft_cap, 0),
        "cu_seqlens_q": cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded,
        "q_len": cu_seqlens_q.diff(),
        "kv_len": cu_seqlens_k.diff(),
        "block_table": block_table,
        "cu_seqlens_k": cu_seqlens_k_padded,
    }
    if block_table is None and cu_seqlens_k_padded is None:
        options["cu_seqlens_k"] = cu_seqlens_k
    if bias is None:
        out, lse = attention(q, k, v, return_lse=True, out=out, **options)
    elif bias.ndim == 2 and len(bias) == len(q) and (options["kv_len"] <= bias.shape[1]).all():
        out, lse = _biased(
            q, k, v, out, options, lambda rows, keys: bias[rows.start : rows.stop, :keys]
        )
    else:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: it must be (T, max_seqlen_k)")
    return _result(out, lse, return_lse, return_attn_probs)


def _factor(scale: Tensor | None) -> float:
    return 1.0 if scale is None else float(scale)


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
    """Causal attention of packed queries over a paged cache. It fills and returns `out`."""
    lacking = {
        "q_scales": q_scales is not None,
        "shuffled_kv_cache": shuffled_kv_cache,
        "skip_reduce": skip_reduce,
    }
    for name, is_set in lacking.items():
        if is_set:
            raise ValueError(f"{name} is set: bandattn does not have it, so leave it out")
    if not causal:
        raise ValueError("causal is False: unified_attention is always causal")
    options = {
        **band_of(causal, window_size),
        "scale": softmax_scale * _factor(q_descale) * _factor(k_descale),
        "softcap": max(softcap, 0),
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "cu_seqlens_q": cu_seqlens_q,
        "block_table": block_table,
        "kv_len": seqused_k,
    }
    factor = _factor(v_descale) / _factor(output_scale)
    if qq_bias is None:
        attention(q, k, v, out=out, **options)
    elif qq_bias.ndim == 2 and (cu_seqlens_q.diff() <= min(qq_bias.shape)).all():

        def among_new_tokens(rows: range, keys: int) -> Tensor:
            return torch.nn.functional.pad(qq_bias[: len(rows), : len(rows)], (keys - len(rows), 0))

        _biased(q, k, v, out, options, among_new_tokens)
    else:
        raise ValueError(
            f"qq_bias has shape {tuple(qq_bias.shape)}: it must cover max_seqlen_q squared"
        )
    return out if factor == 1 else out.mul_(factor)
