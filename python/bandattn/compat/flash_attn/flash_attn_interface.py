"""The attention functions of flash-attn 2.

Results and gradients are always deterministic, so `deterministic`, `num_splits` and `max_seqlen`
change nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._attention import compat_attention as attention
from .._flash_style import band_of
from ._cache import Rotation, append_to_cache, cache_form
from ._stacked import unstack

Result = Tensor | tuple[Tensor, ...]


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """Translates the arguments that all seven functions have."""
    scores = {"scale": softmax_scale, "softcap": max(softcap, 0), "alibi_slopes": alibi_slopes}
    return band_of(causal, window_size) | scores


def _with_lse(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)  # flash-attn's mark of an empty row


def _attend(q: Tensor, k: Tensor, v: Tensor, return_attn_probs: bool, **options: Any) -> Result:
    if return_attn_probs:
        return *_with_lse(q, k, v, options), q.new_empty(0)
    out: Tensor = attention(q, k, v, **options)
    return out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, return_attn_probs, dropout=dropout_p, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    k, v = unstack("kv", kv, 2)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, return_attn_probs, dropout=dropout_p, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    q, k, v = unstack("qkv", qkv, 3)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, return_attn_probs, dropout=dropout_p, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    keys = (
        {"cu_seqlens_k": cu_seqlens_k}
        if block_table is None
        else {"block_table": block_table, "kv_len": cu_seqlens_k.diff()}
    )
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes) | keys
    return _attend(
        q, k, v, return_attn_probs, dropout=dropout_p, cu_seqlens_q=cu_seqlens_q, **options
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    k, v = unstack("kv", kv, 2)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _attend(q, k, v, return_attn_probs, dropout=dropout_p, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    q, k, v = unstack("qkv", qkv, 3)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        q, k, v, return_attn_probs, dropout=dropout_p, cu_seqlens_q=cu_seqlens, **options
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends k and v at `cache_seqlens`, then attends. A refused call writes nothing."""
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx and block_table are both set: give only one")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k_cache, v_cache, form = cache_form(
        len(q), k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    rotation = Rotation(rotary_cos, rotary_sin, rotary_interleaved, cache_seqlens)
    q, options = append_to_cache(q, k_cache, v_cache, k, v, cache_seqlens, rotation, options | form)
    if return_softmax_lse:
        return _with_lse(q, k_cache, v_cache, options)
    out: Tensor = attention(q, k_cache, v_cache, **options)
    return out
