"""The ways in which a tensor may lie in memory."""

from typing import Literal

import torch
from torch import Tensor

Layout = Literal["contiguous", "transposed", "sliced", "channel-strided", "mixed"]
_MIXED: list[Layout] = ["sliced", "contiguous", "transposed", "channel-strided"]  # q, k, v and dO


def laid_out(x: Tensor, layout: Layout, index: int) -> Tensor:
    """A copy of the call's `index`th tensor. Gradients flow through it, and its gaps hold NaN."""
    layout = _MIXED[index] if layout == "mixed" else layout
    if layout == "transposed":  # tokens and heads trade places
        axes = (1, 2) if x.ndim > 3 else (0, 1)
        return x.transpose(*axes).clone(memory_format=torch.contiguous_format).transpose(*axes)
    if layout == "sliced":
        # Each tensor gets its own strides. Rows stay aligned to 16 bytes, as GPU kernels need.
        margins = [1 + index] * (x.ndim - 1) + [8]
        sizes = list(zip(margins, x.shape, strict=True))
        buffer = x.new_full([margin + n for margin, n in sizes], torch.nan)
        return buffer[tuple(slice(margin, None) for margin in margins)].copy_(x)
    if layout == "channel-strided":
        return torch.stack([x, torch.full_like(x, torch.nan)], -1).contiguous()[..., 0]
    return x.clone(memory_format=torch.contiguous_format)
