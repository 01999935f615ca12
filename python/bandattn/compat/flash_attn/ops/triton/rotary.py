"""flash-attn's rotary kernel: it finds each token's angles and rotates in f32."""

import torch
from torch import Tensor

from ....._gpu import to_device
from ...._flash_style import index_in_sequence, per_token
from ..._rotation import apply_rotary_emb_torch, overwrite

__all__ = ["apply_rotary"]


def _check(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
) -> None:
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}: it must be (B, S, H, D), or (T, H, D) with cu_seqlens"
        )
    if cos.ndim != 2 or sin.shape != cos.shape:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)} and sin {tuple(sin.shape)}: "
            "both must be (positions, pairs)"
        )
    batch, longest = x.shape[:2] if cu_seqlens is None else (len(cu_seqlens) - 1, max_seqlen)
    if longest is None:
        raise ValueError("max_seqlen is None: cu_seqlens needs it")
    if longest > len(cos):
        raise ValueError(f"cos has {len(cos)} positions: a sequence has {longest} tokens")
    if isinstance(offsets, Tensor):
        if offsets.shape != (batch,):
            raise ValueError(
                f"seqlen_offsets has shape {tuple(offsets.shape)}: it must be ({batch},)"
            )
    elif not 0 <= offsets <= len(cos) - longest:
        raise ValueError(
            f"seqlen_offsets is {offsets}: it must be from 0 to {len(cos) - longest}, "
            "or the tokens run past the end of cos"
        )


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's row in the tables, and -1 past the last packed sequence."""
    if cu_seqlens is None:
        begin = to_device(offsets, x.device)[..., None]
        return begin + torch.arange(x.shape[1], device=x.device)
    positions = index_in_sequence(cu_seqlens, len(x)) + per_token(offsets, cu_seqlens, len(x))
    return positions.where(per_token(1, cu_seqlens, len(x)) == 1, -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Token i of a sequence takes row `seqlen_offsets + i` of cos and sin.

    A token stays as it is if a tensor of offsets puts it past the tables. `conjugate` rotates the
    other way. Only x gets a gradient.
    """
    _check(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    rows: slice | Tensor
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        rows, in_table = slice(seqlen_offsets, seqlen_offsets + x.shape[1]), None
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        rows = positions.clamp(0, len(cos) - 1)
        in_table = (rows == positions)[..., None, None]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.detach()[rows].to(wide) for table in (cos, sin))
    out = apply_rotary_emb_torch(x.to(wide), cos, -sin if conjugate else sin, interleaved)
    out = out.to(x.dtype) if in_table is None else out.to(x.dtype).where(in_table, x)
    return overwrite(x, out) if inplace else out
