"""The keys or the values of one layer of the in-place cache, as floats or quantised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ... import append, dequantize
from ..._formats import BLOCK_CHANNELS, FORMATS
from ..._torch_private import shares_memory
from ..._types import BlockFormat

SCALED = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


class StoredAs(NamedTuple):
    dtype: torch.dtype | None
    k_format: BlockFormat | None
    v_format: BlockFormat | None


@dataclass(frozen=True)
class Storage:
    data: Tensor  # (B, slots, Hk, channels or bytes)
    scale: Tensor | None  # (B, slots, Hk, 1), for int8 and fp8
    format: BlockFormat | None
    dim: int
    dtype: torch.dtype  # that model code sees

    @classmethod
    def like(
        cls, states: Tensor, slots: int, dtype: torch.dtype | None, block_format: BlockFormat | None
    ) -> Self:
        """Empty slots for a model's (B, Hk, tokens, D) states."""
        batch, heads, _, dim = states.shape
        rows = batch, slots, heads
        if block_format is not None:
            if dim % BLOCK_CHANNELS:
                raise ValueError(
                    f"the model's head size is {dim}: {block_format} needs a multiple of "
                    f"{BLOCK_CHANNELS}. Make the cache with dtype=torch.int8 instead"
                )
            size = dim // BLOCK_CHANNELS * FORMATS[block_format].block_bytes
            data = states.new_empty(*rows, size, dtype=torch.uint8)
            return cls(data, None, block_format, dim, states.dtype)
        data = states.new_empty(*rows, dim, dtype=dtype)
        if dtype not in SCALED:
            return cls(data, None, None, dim, data.dtype)
        return cls(data, states.new_empty(*rows, 1, dtype=torch.float32), None, dim, states.dtype)

    @property
    def is_quantized(self) -> bool:
        return self.data.itemsize == 1

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies a function of the batch and slot axes to the data and to the scales."""
        scale = None if self.scale is None else function(self.scale)
        return replace(self, data=function(self.data), scale=scale)

    def unshared(self) -> Self:
        """This storage, or a copy if a view of it is still alive."""
        return self.map(torch.clone) if shares_memory(self.data) else self

    def in_order(self, begin: int, end: int) -> Self:
        """A copy of the positions [begin, end) of a ring."""
        slots = torch.arange(begin, end) % self.data.shape[1]
        return self.map(lambda x: x[:, slots])

    def with_room(self, kept: int, slots: int) -> Self:
        """New slots, with a copy of the first ones."""

        def grow(x: Tensor) -> Tensor:
            grown = x.new_empty(len(x), slots, *x.shape[2:])
            grown[:, :kept] = x[:, :kept]
            return grown

        return self.map(grow)

    def floats(self) -> Tensor:
        """(B, Hk, slots, D), as model code wants them."""
        if not self.is_quantized:
            return self.data.transpose(1, 2)
        wide = dequantize(self.data, format=self.format, scale=self.scale)
        return wide.to(self.dtype).transpose(1, 2)

    def with_token(self, states: Tensor, slot: int) -> Tensor:
        """Stores one token of floats, and gives the states up to it."""
        batch, token, head, channel = self.data.stride()
        shape, strides = states.shape, (batch, head, token, channel)
        self.data.as_strided(shape, strides, slot * token).copy_(states)
        return self.data.as_strided((*shape[:2], slot + 1, shape[3]), strides)

    def overwrite(self, states: Tensor, positions: range) -> None:
        """Stores the rows of a model's states that differ from what their slots hold. The others
        keep their bits, which quantising them again might not."""
        count = self.data.shape[1]
        kept = positions[-count:]
        states = states.detach()[:, :, len(positions) - len(kept) :]
        changed = (states != self.in_order(kept.start, kept.stop).floats()).any(-1).transpose(1, 2)
        if not changed.any():
            return
        new = self.in_order(kept.start, kept.stop)
        scales: dict[str, Any] = {"k_scale": new.scale, "compute_k_scale": new.scale is not None}
        append(new.data, None, states.transpose(1, 2), None, at=0, k_format=self.format, **scales)
        rows, tokens, heads = changed.nonzero(as_tuple=True)
        for old, written in ((self.data, new.data), (self.scale, new.scale)):
            if old is not None and written is not None:
                old[rows, (kept.start + tokens) % count, heads] = written[rows, tokens, heads]


def options_of(keys: Storage, values: Storage) -> dict[str, Any]:
    formats = {"k_format": keys.format, "v_format": values.format}
    return {**formats, "k_scale": keys.scale, "v_scale": values.scale}


def store(storages: list[Storage], keys: Tensor, values: Tensor, **where: Any) -> None:
    """Appends a model's states."""
    k_cache, v_cache = storages
    append(
        k_cache.data,
        v_cache.data,
        keys.transpose(1, 2),
        values.transpose(1, 2),
        compute_k_scale=k_cache.scale is not None,
        compute_v_scale=v_cache.scale is not None,
        **options_of(k_cache, v_cache),
        **where,
    )
