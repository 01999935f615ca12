"""A KV cache that appends in place. DynamicCache copies all keys and values at every token."""

import torch
from transformers import DynamicCache, PreTrainedConfig

from ..._formats import format_named
from ..._types import BlockFormat
from ._private import IN_PLACE_CACHE
from ._storage import SCALED, StoredAs
from ._traits import traits_of

if IN_PLACE_CACHE.problem is None:
    from ._cache_layers import in_place

_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16, *SCALED)


class InPlaceCache(DynamicCache):
    """Pass it to `generate` or to the model as `cache`. Sliding layers get a ring.

    Args:
        config: The model's, which says what kind each layer is.
        capacity: Tokens to make room for at first in a full layer. It grows when it must.
        spare: Slots in a ring beyond its window. Up to this many tokens can be appended without a
            copy, or taken back.
        dtype: The type to store, by default the model's. Another float type needs bandattn's
            attention. With int8, float8_e4m3fn or float8_e5m2, each token and head gets a scale.
        k_format: A block format such as "q8_0", to store the keys in that and not in `dtype`.
        v_format: The same for the values.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        capacity: int = 256,
        spare: int = 64,
        dtype: torch.dtype | None = None,
        k_format: BlockFormat | None = None,
        v_format: BlockFormat | None = None,
    ) -> None:
        if IN_PLACE_CACHE.problem is not None:
            raise ImportError(IN_PLACE_CACHE.problem)
        if dtype not in _DTYPES:
            raise TypeError(
                f"dtype is {dtype!r}: it must be one of {', '.join(map(str, _DTYPES))}. "
                'Give a block format such as "q8_0" as k_format and v_format'
            )
        for name, block_format in {"k_format": k_format, "v_format": v_format}.items():
            if block_format is not None:
                format_named(name, block_format)
        stored_as = StoredAs(dtype, k_format, v_format)
        if capacity < 1 or spare < 1:
            raise ValueError(
                f"capacity is {capacity} and spare is {spare}: each must be at least 1"
            )
        super().__init__(config=config)
        # A model with its own attention code may take a `view` of its keys.
        contiguous = bool(traits_of(config.get_text_config()).own_attention)
        self.layers[:] = [
            in_place(layer, capacity, spare, stored_as, contiguous) for layer in self.layers
        ]
