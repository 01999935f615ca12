"""The mask that a model passes from its mask function to its attention layers."""

import sys
from functools import cached_property
from typing import Any, Self

import torch
from transformers import masking_utils as stock

from ._band import band_of
from ._lazy import LazyTensor


class BandMask(LazyTensor):
    """A band that poses as eager attention's (B, 1, Sq, Sk) additive mask.

    It must be a tensor, since `generate` hands it back to the model as one.
    """

    band: dict[str, Any] | None
    request: dict[str, Any]
    positions: torch.Tensor | None = None

    def __new__(cls, band: dict[str, Any] | None, request: dict[str, Any]) -> Self:
        if band == {}:  # transformers may not know the length of keys that it need not mask
            request = {**request, "q_length": 1, "kv_length": 1}
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        mask = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=request.get("dtype", torch.float32), device=request.get("device")
        )
        mask.band, mask.request = band, request
        return mask

    @cached_property
    def keeps(self) -> torch.Tensor | None:
        return stock.sdpa_mask(**self.request)

    def build(self) -> torch.Tensor:
        mask: torch.Tensor = stock.eager_mask(**self.request)
        return mask

    def options(self, q_size: int, kv_size: int) -> dict[str, Any]:
        """Options for `attention`."""
        if self.was_built:  # someone has had the real mask, and may have changed it
            return {"mask": self.built[..., :kv_size]}
        if self.band is None:
            return {"mask": self.keeps}
        if self.band and self.shape[2:] != (q_size, kv_size):
            raise ValueError(
                f"the mask was made for {self.shape[2]} queries and {self.shape[3]} keys, "
                f"but the layer has {q_size} and {kv_size}"
            )
        return self.band

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BandMask({tuple(self.shape)}, {self.band})"


def make_mask(**request: Any) -> BandMask:
    """Takes the keywords of transformers' own mask functions."""
    # A static cache gives its length as a tensor that it then advances in place.
    offsets = {name: int(request.get(name, 0)) for name in ("q_offset", "kv_offset")}
    request.update(offsets, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    rule = request.get("mask_function", stock.causal_mask_function)
    band = band_of(
        rule,
        request.get("attention_mask"),
        offsets["q_offset"],
        offsets["kv_offset"],
        request["kv_length"],
    )
    mask = BandMask(band, request)
    # Some models give their positions only to our caller, which with a cache or a padding mask does
    # not look for packed documents in them.
    mask.positions = sys._getframe(1).f_locals.get("position_ids")
    return mask
