"""flash-attn 3's functions. After `install()`, `import flash_attn_interface` gives this module.

Arguments that only steer its GPU kernels change nothing here: `num_splits`, `pack_gqa`,
`sm_margin`, `deterministic`, `scheduler_metadata` and the maximum lengths.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._attention import compat_attention as attention
from .._flash_style import band_of
from ._cache import Rotation, append_to_cache, cache_form
from ._fp8 import Descales
from ._merge import merge_splits
from ._qv import check_qv, with_qv
from ._stacked import split_qkv

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Result = Tensor | tuple[Tensor, ...]


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> dict[str, Any]:
    """Translates the arguments that all four attention functions have."""
    return {
        **band_of(causal, window_size),
        "chunk": attention_chunk if attention_chunk > 0 else None,
        "scale": softmax_scale,
        "softcap": max(softcap, 0),
    }


def _with_lse(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    out, lse = attention(q, k, v, return_lse=True, **options)
    # An empty row has -inf, except that the original marks a call with no keys at all by +inf.
    return out, lse if k.numel() else torch.full_like(lse, torch.inf)


def _attend(
    qkv: Sequence[Tensor],
    given_descales: Sequence[Tensor | None],
    qv: Tensor | None,
    options: dict[str, Any],
    return_attn_probs: bool,
) -> Result:
    q, k, v = qkv
    descales = Descales(qkv, given_descales, qv, options.get("cu_seqlens_q"))
    options = options | descales.options()
    check_qv(q, v, qv)
    q, k, v = with_qv(descales.queries(), k, v, qv, is_cache=False)
    if return_attn_probs:
        out, lse = _with_lse(q, k, v, options)
        return descales.output(out), lse
    return descales.output(attention(q, k, v, **options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is (B, S, 3, H, D), or with `num_heads_q` (B, S, H + 2 Hk, D)."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    descales = q_descale, k_descale, v_descale
    return _attend(split_qkv(qkv, num_heads_q), descales, None, options, return_attn_probs)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """With `return_attn_probs` the result is `(out, lse)`."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    return _attend((q, k, v), (q_descale, k_descale, v_descale), qv, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """The cumulative lengths say where sequences start, and `seqused_*` how much is in use."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options |= {"q_len": seqused_q, "kv_len": seqused_k}
    return _attend((q, k, v), (q_descale, k_descale, v_descale), qv, options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends k and v at `cache_seqlens`, then attends. A refused call writes nothing.

    With `return_softmax_lse` the result has four parts: out, the LSE, and two empty tensors in
    place of the original's split-KV accumulators.
    """
    descales = Descales((q, k_cache, v_cache), (q_descale, k_descale, v_descale), qv, cu_seqlens_q)
    check_qv(q, v_cache, qv)
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    k_cache, v_cache, form = cache_form(
        batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    )
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= descales.options() | form | {"cu_seqlens_q": cu_seqlens_q}
    positions = cache_seqlens if rotary_seqlens is None else rotary_seqlens
    q, options = append_to_cache(
        descales.queries(),
        k_cache,
        v_cache,
        descales.new_tokens("k", k, cu_seqlens_k_new),
        descales.new_tokens("v", v, cu_seqlens_k_new),
        cache_seqlens,
        Rotation(rotary_cos, rotary_sin, rotary_interleaved, positions),
        options,
        cu_seqlens_k_new,
        qv,
    )
    q, k_cache, v_cache = with_qv(q, k_cache, v_cache, qv, is_cache=True)
    if return_softmax_lse:
        out, lse = _with_lse(q, k_cache, v_cache, options)
        return descales.output(out), lse, lse.new_empty(0), lse.new_empty(0)
    return descales.output(attention(q, k_cache, v_cache, **options))


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges (splits, B, S, H, Dv) outputs by their (splits, B, S, H) LSEs."""
    return merge_splits(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty schedule: each call plans its own work."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
