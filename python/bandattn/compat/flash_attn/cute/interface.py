"""The functions of flash-attn 4. The attention functions always return `(out, lse)`.

Arguments that only steer its GPU kernels change nothing here: `num_splits`, `pack_gqa`,
`deterministic`, `min_seqlen_k`, `config`, the maximum lengths, and those of its scheduler and of
its backward pass over gathered keys.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._attention import compat_attention as attention
from ..._flash_style import band_of, refuse
from .._cache import capacity
from .._fp8 import Descales
from .._merge import merge_splits
from .._qv import check_qv, with_qv

__all__ = [
    "BlockScales",
    "TensorwiseScales",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
]

_MLA_HEAD_SIZE = 512


class TensorwiseScales(NamedTuple):
    """The descales of fp8 tensors, each (B, Hk). None is 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


class BlockScales(NamedTuple):
    """MXFP8 scales. Code may import this name, but a call that passes them is refused."""

    q: Tensor
    k: Tensor
    v: Tensor | None = None
    v_bf16: Tensor | None = None
    pv_normalizer: str = "rounded_p"


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int | None],
    learnable_sink: Tensor | None,
    softcap: float,
) -> dict[str, Any]:
    return {
        **band_of(causal, [-1 if bound is None else bound for bound in window_size]),
        "scale": softmax_scale,
        "softcap": abs(softcap or 0.0),  # c * tanh(x / c) is even in c
        "sinks": learnable_sink,
    }


def _key_blocks(indices: Tensor | None, q: Tensor) -> dict[str, Any]:
    """Each query lists single keys of its sequence, and any negative number pads the list."""
    if indices is None:
        return {}
    if indices.shape[:-1] != q.shape[:-2]:
        raise ValueError(
            f"gather_kv_indices is of shape {tuple(indices.shape)}: it must be "
            f"{tuple(q.shape[:-2])} and then an axis for the keys of each query"
        )
    return {"key_blocks": indices.clamp(min=-1).unsqueeze(-3), "block_size": (1, 1)}


def _attend(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None,
    indices: Tensor | None,
    scales: Sequence[Any] | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    if scales is not None and len(scales) != len(TensorwiseScales()):
        raise ValueError("scales is not a TensorwiseScales: bandattn has no MXFP8 block scales")
    # The original's MLA kernel lays out the LSE with the heads last.
    shared_latent = k is v and v.shape[-1] == _MLA_HEAD_SIZE
    heads_last = qv is not None or shared_latent
    if q is None and qv is not None and (k is None or shared_latent):
        refuse(scales=scales)
        q, k, qv = qv, v, None
    elif q is None or k is None:
        raise ValueError("q or k is None: give both, or give qv alone")
    elif shared_latent and qv is not None:
        raise ValueError("q and qv are both given and k is v: flash-attn 4 would ignore q")
    check_qv(q, v, qv)
    lists = _key_blocks(indices, q)
    descales = Descales((q, k, v), scales or TensorwiseScales(), qv, options.get("cu_seqlens_q"))
    is_cache = bool(lists) or options.get("block_table") is not None
    q, k, v = with_qv(descales.queries(), k, v, qv, is_cache=is_cache)
    out, lse = attention(q, k, v, return_lse=True, **options, **lists, **descales.options())
    return descales.output(out), lse.mT.contiguous() if heads_last else lse


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: TensorwiseScales | BlockScales | None = None,
) -> tuple[Tensor, Tensor]:
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(aux_tensors=aux_tensors or None, aux_scalars=aux_scalars or None)
    refuse(
        block_sparse_tensors=block_sparse_tensors, block_sparse_tensors_bwd=block_sparse_tensors_bwd
    )
    options = _options(softmax_scale, causal, window_size, learnable_sink, softcap)
    return _attend(q, k, v, qv, gather_kv_indices, scales, options)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_sparse_tensors: object = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor]:
    """Queries and keys are each packed or dense, and the keys may be paged."""
    if page_table is not None and cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k and page_table are both set: give the lengths as seqused_k")
    whole_table = page_table is not None and seqused_k is None
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(aux_tensors=aux_tensors or None, aux_scalars=aux_scalars or None)
    refuse(block_sparse_tensors=block_sparse_tensors)
    options = _options(softmax_scale, causal, window_size, learnable_sink, softcap)
    options |= {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "block_table": page_table,
        "q_len": seqused_q,
        "kv_len": capacity(v, page_table) if whole_table else seqused_k,
    }
    return _attend(q, k, v, qv, gather_kv_indices, scales, options)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges (splits, B, S, H, Dv) or (splits, T, H, Dv) outputs by their LSEs."""
    refuse(cu_seqlens=cu_seqlens, seqused=seqused, virtual_batch_idx=virtual_batch_idx)
    out, lse = merge_splits(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None
