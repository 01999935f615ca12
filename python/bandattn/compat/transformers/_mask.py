"""The mask that a model passes from its mask function to its attention layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, masking_utils

from ._band import band_of
from ._lazy import LazyTensor
from ._tracing import can_read_values
from ._traits import traits_of

_eager_mask = AttentionMaskInterface()["eager"]


def _real_mask(request: dict[str, Any], dtype: torch.dtype) -> Tensor:
    build: Any = masking_utils.sdpa_mask if dtype == torch.bool else _eager_mask
    mask: Tensor = build(**request)
    return mask


class BandMask(LazyTensor):
    """A band that looks like a (B, 1, Sq, Sk) mask: eager attention's additive one, or SDPA's bool.

    It must be a tensor, since `generate` hands it back to the model as one.
    """

    band: dict[str, Any] | None
    request: dict[str, Any]  # the keywords that `make_mask` got
    is_optional: bool  # the model allows None in place of this causal mask
    open_keys: int  # if it is for one query that sees all its keys, their number; otherwise 0
    dense_mask: Tensor | None  # bool, for a mask function that is not a band

    def build(self) -> Tensor:
        return _real_mask(self.request, self.metadata.dtype)

    def options(self, q_size: int, kv_size: int) -> dict[str, Any]:
        """Options for `attention`."""
        self.check_unwritten()
        past = {"q_offset": self.request["q_offset"]}  # for the search for packed documents
        if self.materialized is not None:  # model code has used it, and may have changed it
            return {"mask": self.materialized[..., :kv_size], **past}
        if self.band is None:
            return {"mask": self.dense_mask, **past}
        mask_size = self.request["q_length"], self.request["kv_length"]
        if self.band and mask_size != (q_size, kv_size):
            if mask_size == (1, kv_size):  # eager attention gives every query this one row
                return {"mask": self.materialize()}
            raise ValueError(
                f"the mask was made for {mask_size[0]} queries and {mask_size[1]} keys, "
                f"but the layer has {q_size} and {kv_size}"
            )
        return dict(self.band)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BandMask({tuple(self.shape)}, {self.band})"


def has_no_padding(request: dict[str, Any]) -> Tensor | bool:
    padding_mask: Tensor | None = request.get("attention_mask")
    if padding_mask is None:
        return True
    if padding_mask.shape[-1] < request["kv_offset"] + request["kv_length"]:
        return False
    return padding_mask.all()


def _open_keys(band: dict[str, Any] | None, request: dict[str, Any]) -> int:
    if band is None or request["q_length"] != 1 or not can_read_values():
        return 0
    position, origin, keys = request["q_offset"], request["kv_offset"], request["kv_length"]
    is_bounds = band.keys() <= {"left", "right", "q_offset", "kv_origin"}
    if not (is_bounds and type(position) is type(origin) is int):
        return 0
    left, right = band.get("left"), band.get("right")
    sees_first = left is None or position - left <= origin
    return keys if sees_first and (right is None or position + right >= origin + keys - 1) else 0


def make_mask(**request: Any) -> Tensor | None:
    """Takes the keywords of transformers' own mask functions."""
    may_skip = request.get("allow_is_bidirectional_skip")
    is_optional = bool(request.get("allow_is_causal_skip"))
    for name in ("q_offset", "kv_offset"):
        offset = request.get(name, 0)
        # A static cache gives its length as a tensor that it then advances in place.
        request[name] = offset.clone() if isinstance(offset, Tensor) else offset
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if can_read_values() and has_no_padding(request):
        request["attention_mask"] = None
    if may_skip and request.get("attention_mask") is None and request.get("local_size") is None:
        return None  # as under eager attention and SDPA; the length of the keys may not be known
    band = band_of(
        request.get("mask_function"),
        request.get("attention_mask"),
        request["q_offset"],
        request["kv_offset"],
        request["kv_length"],
    )
    traits = traits_of(request.get("config"))
    dtype = request.get("dtype", torch.float32)
    if traits.wants_bool_masks or not dtype.is_floating_point:  # SDPA ignores the type
        dtype = torch.bool
    if traits.assigns_to_masks and torch.compiler.is_compiling():
        # The compiler hides such a write from a placeholder, and cannot make it in a bool view.
        return _real_mask(request, dtype).clone()
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    mask = BandMask.placeholder(shape, dtype, request.get("device"))
    mask.band, mask.request, mask.is_optional = band, request, is_optional
    mask.open_keys = _open_keys(band, request)
    mask.dense_mask = _real_mask(request, torch.bool) if band is None else None
    return mask
