"""The attention function that transformers' layers call."""

from typing import Any

import torch

from ... import attention
from ..._arrays import draw_seed
from ._cache import RingWindow
from ._mask import BandMask
from ._packing import with_lengths, with_restarts

_MAX_HEAD_SIZE = 1024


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


def _weights(q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """(B, H, Sq, Sk), as attention over one-hot values, so that they have gradients."""
    one_hot = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)
    parts = [
        attention(q, k, columns[:, None].expand(*k.shape[:3], -1), **options)
        for columns in one_hot.split(_MAX_HEAD_SIZE, 1)
    ]
    return torch.cat(parts, -1).transpose(1, 2)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes (B, H, S, D) tensors and gives (B, Sq, H, Dv), as transformers expects."""
    sizes, real = (query.shape[0], query.shape[2], key.shape[2]), None
    positions = None if getattr(module, "is_cross_attention", False) else extras.get("position_ids")
    if isinstance(attention_mask, BandMask):
        options, real = (
            attention_mask.options(*sizes[1:]),
            attention_mask.request.get("attention_mask"),
        )
        if positions is None:
            positions = attention_mask.positions
    elif attention_mask is None:
        options = _without_a_mask(module, extras)
    else:  # a user's own mask says everything, as it does in eager attention
        options, positions = {"mask": attention_mask[..., : key.shape[2]]}, None
    if (starts := extras.get("cu_seq_lens_q")) is not None:
        options = with_lengths(options, sizes, starts, extras.get("cu_seq_lens_k"))
    elif positions is not None:
        options = with_restarts(options, sizes, positions, real)

    options = {
        **options,
        "scale": scaling,
        "softcap": extras.get("softcap"),
        "sinks": extras.get("s_aux", extras.get("sinks")),
    }
    if (bias := extras.get("position_bias")) is not None:
        options["mask"] = _add_bias(options.get("mask"), bias)
    if dropout:
        options.update(dropout=dropout, seed=draw_seed(query))
    q, weights = query.transpose(1, 2), None
    if extras.get("output_attentions"):
        weights = _weights(q, key.transpose(1, 2), options)
    if isinstance(key, RingWindow) and isinstance(value, RingWindow):
        key, value, options = key.in_place(value, options)
    return attention(q, key.transpose(1, 2), value.transpose(1, 2), **options), weights
