"""What flash-attn's calls share with AITER's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._gpu import to_device

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def band_of(causal: bool, window_size: Sequence[int]) -> dict[str, Any]:
    """Translates flash-attn's `causal` and `window_size`. Both bounds are inclusive, a negative one
    means no bound, and `causal` overrides the right one."""
    left, right = (None if bound < 0 else bound for bound in window_size[:2])
    return {"left": left, "right": 0 if causal else right, "align": "bottom_right"}


def refuse(**unsupported: object) -> None:
    """Raises if one of these arguments is set, that is, neither None nor False."""
    for name, value in unsupported.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is set: bandattn does not have it, so leave it out")


def per_tensor_scale(name: str, scale: Tensor | float | None) -> Tensor | float:
    """The one number in a descale tensor, which engines expand to (B, Hk). On a GPU it stays a
    tensor and is not checked, since reading it would wait for the stream and break a capture."""
    if scale is None:
        return 1.0
    if isinstance(scale, Tensor) and not scale.is_cpu and scale.numel():
        return scale[(0,) * scale.ndim].float()
    values = set(scale.flatten().tolist()) if isinstance(scale, Tensor) else {scale}
    if len(values) > 1:
        raise ValueError(f"{name} holds {len(values)} different numbers: they must all be the same")
    return float(next(iter(values), 1.0))


def unit_scales(k: Tensor, v: Tensor) -> dict[str, Any]:
    """Options with which `attention` reads the codes of an fp8 cache as they are."""
    return {name: 1.0 for name, x in {"k_scale": k, "v_scale": v}.items() if x.dtype in FP8}


def per_token(values: Tensor | int, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Gives each packed token its sequence's value, and 0 to those past the last sequence."""
    device = cu_seqlens.device
    each = to_device(values, device).expand(len(cu_seqlens) - 1)
    ends = cu_seqlens[1:].contiguous()
    sequence = torch.bucketize(torch.arange(tokens, device=device), ends, right=True)
    return torch.nn.functional.pad(each, (0, 1))[sequence]


def index_in_sequence(cu_seqlens: Tensor, tokens: int) -> Tensor:
    rows = torch.arange(tokens, device=cu_seqlens.device)
    return rows - per_token(cu_seqlens[:-1], cu_seqlens, tokens)
