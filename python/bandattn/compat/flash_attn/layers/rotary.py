"""flash-attn's rotary embedding layer and its functions.

After a rotation in place, train on the tensor that is returned: only it carries the gradient.
"""

import torch
from torch import Tensor

from .._rotation import apply_rotary_emb_torch, overwrite, rotate_half
from .._stacked import split_qkv, unstack
from ..ops.triton.rotary import apply_rotary

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_Device = torch.device | str | None


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (B, S, H, D), or with `cu_seqlens` (T, H, D). cos and sin are (positions, pairs)."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place in (B, S, 3, H, D), or with `num_heads_q` (B, S, H + 2 Hk, D)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in place in (B, S, 2, H, D)."""
    k, v = unstack("kv", kv, 2)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack([k, v], 2))


# The originals are autograd functions, which some models call through `apply`.
class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels of q and k in place. `scale_base` turns on xPos.

    The private names are the original's too, because models override and read them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Tensor | None = None
    _sin_cached: Tensor | None = None
    _cos_k_cached: Tensor | None = None
    _sin_k_cached: Tensor | None = None
    _seq_len_cached = 0

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: _Device = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        xpos = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        for name, buffer in {"inv_freq": self._compute_inv_freq(device), "scale": xpos}.items():
            self.register_buffer(name, buffer, persistent=False)

    def _fractions(self, device: _Device) -> Tensor:
        """2m / dim for each pair m."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: _Device = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: _Device = None, dtype: torch.dtype | None = None
    ) -> None:
        table = self._cos_cached
        fits = table is not None and (table.device, table.dtype) == (device, dtype)
        # Autograd cannot save a table that was made in inference mode.
        unusable = table is not None and self.training and table.is_inference()
        if fits and not unusable and seqlen <= self._seq_len_cached:
            return
        # A model cast to 16 bits has rounded the buffer, and a position multiplies that error.
        exact = self.inv_freq.dtype == torch.float32
        inv_freq = self.inv_freq if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * inv_freq.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            xpos = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / xpos).to(dtype=dtype)
            tables = tables * xpos
        self._cos_cached, self._sin_cached = tables.to(dtype=dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, the first tensor is q alone. A tensor of offsets needs `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise ValueError("max_seqlen is None: a tensor as seqlen_offset needs it")
        if self.scale is None or cos_k is None or sin_k is None:
            cos_k, sin_k = cos, sin
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary(qkv, cos, sin, seqlen_offset, interleaved=self.interleaved, inplace=True)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
