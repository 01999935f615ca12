"""The attention function that transformers' layers call."""

from typing import Any

import torch

from ... import attention
from ._cache import RingWindow
from ._mask import BandMask


def _without_a_mask(module: torch.nn.Module, extras: dict[str, Any]) -> dict[str, Any]:
    """For layers that build no mask. As on the flash path, their keys end with the queries."""
    causal = extras.get("is_causal")
    window = extras.get("sliding_window")
    if getattr(module, "is_causal", False) if causal is None else causal:
        return {"causal": True, "window": window, "align": "bottom_right"}
    return {}


def _add_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (B, H, S, D) tensors and gives (B, Sq, H, Dv), as transformers expects."""
    if dropout:
        raise ValueError(f"dropout is {dropout}, and bandattn has none: call model.eval()")
    if isinstance(attention_mask, BandMask):
        options = attention_mask.options(query.shape[2], key.shape[2])
    elif attention_mask is None:
        options = _without_a_mask(module, extras)
    else:  # a user's own mask says everything, as it does in eager attention
        options = {"mask": attention_mask[..., : key.shape[2]]}
    if (bias := extras.get("position_bias")) is not None:
        options = {**options, "mask": _add_bias(options.get("mask"), bias)}
    if isinstance(key, RingWindow) and isinstance(value, RingWindow):
        key, value, options = key.in_place(value, options)
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        softcap=extras.get("softcap"),
        sinks=extras.get("s_aux", extras.get("sinks")),
        **options,
    )
    return out, None
