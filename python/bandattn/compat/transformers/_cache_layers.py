"""The layers of the in-place cache.

As in transformers' dynamic layers, a tensor that one hands out keeps its values, and a write to it
reaches the cache until the layer next changes.
"""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..._torch_private import is_intercepted, shares_memory
from ._loans import Loan
from ._storage import Storage, StoredAs, store

KEYS, VALUES = 0, 1


class GrowingLayer(DynamicLayer):
    """Keeps every token, in buffers that double when they are full. It hands out strided views of
    floats, unless the model may need `contiguous` tensors."""

    def __init__(self, capacity: int, stored_as: StoredAs, contiguous: bool = False) -> None:
        self.capacity, self.stored_as, self.contiguous = capacity, stored_as, contiguous
        self.reset()

    def reset(self) -> None:
        self.storages: list[Storage] = []  # of keys and values
        self.loans = [Loan(), Loan()]
        self.length = 0
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        dtype, k_format, v_format = self.stored_as
        self.device = key_states.device
        self.storages = [
            Storage.like(key_states, self.capacity, dtype, k_format),
            Storage.like(value_states, self.capacity, dtype, v_format),
        ]
        self.is_initialized = True

    def _before_a_change(self, sides: Iterable[int] = (KEYS, VALUES)) -> None:
        """Takes in what was written to the tensors that we handed out. If someone still holds one,
        the buffer is theirs, and the layer moves to a copy."""
        for side in sides if self.is_initialized else ():
            self.loans[side].end(self.storages[side])
            self.loans[side] = Loan()
            self.storages[side] = self.storages[side].unshared()

    def _lend(self, side: int, begin: int) -> Tensor:
        """The keys or values from position `begin` on."""
        storage = self.storages[side].map(lambda x: x[:, : self.length])
        if not (self.contiguous or any(each.is_quantized for each in self.storages)):
            return storage.floats()
        return self.loans[side].lend(storage, range(begin, self.length))

    def _window_begin(self, length: int) -> int:
        return 0

    def _contents(self, side: int) -> Tensor | None:
        if not self.is_initialized:
            return None
        begin = self._window_begin(self.length)
        lent = self.loans[side].since(begin)
        return self._lend(side, begin)[:] if lent is None else lent

    def _replace(self, side: int, states: Tensor | None) -> None:
        contents = self._contents(side)
        if contents is None or states is None or contents.shape != states.shape:
            raise ValueError(
                "a layer of InPlaceCache can be given only keys or values of the shape that it "
                "holds: use its update, crop or batch_select_indices, or a DynamicCache"
            )
        self._before_a_change([side])
        self._lend(side, self._window_begin(self.length)).copy_(states)

    @property
    def keys(self) -> Tensor | None:
        return self._contents(KEYS)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._replace(KEYS, states)

    @property
    def values(self) -> Tensor | None:
        return self._contents(VALUES)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._replace(VALUES, states)

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.length + keys.shape[2] > self.capacity:
            self.capacity = 2 * (self.length + keys.shape[2])
            self.storages = [x.with_room(self.length, self.capacity) for x in self.storages]
        store(self.storages, keys, values, at=self.length)
        self.length += keys.shape[2]
        return self._lend(KEYS, 0), self._lend(VALUES, 0)

    def _can_copy(self, keys: Tensor, values: Tensor) -> bool:
        """Whether a step is two plain copies. Between a model's matrix products Python runs with
        cold caches, and the general path then takes longer than DynamicCache's copy of a short
        context."""
        if self.is_sliding or self.contiguous or self.length >= self.capacity or is_intercepted():
            return False
        for states, storage in zip((keys, values), self.storages, strict=True):
            batch, _, heads, dim = (data := storage.data).shape
            if states.shape != (batch, heads, 1, dim) or states.dtype != data.dtype:
                return False
            if storage.is_quantized or states.requires_grad or shares_memory(data):
                return False
            if (
                data.is_inference() and not torch.is_inference_mode_enabled()
            ):  # PyTorch would refuse
                return False
        return True

    def _copy(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        at, (k, v) = self.length, self.storages
        self.length = at + 1
        return k.with_token(keys, at), v.with_token(values, at)

    # A graph cannot tell who holds a tensor.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if self._can_copy(key_states, value_states):
            return self._copy(key_states, value_states)
        self._before_a_change()
        return self._append(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}: give minus their number")
        self._before_a_change()
        self.length = max(self.length + tokens_to_remove, 0)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._before_a_change()
        self.storages = [each.map(lambda x: x[indices]) for each in self.storages]

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            batch = len(self.storages[0].data)
            self.batch_select_indices(torch.arange(batch).repeat_interleave(repeats))

    def __getstate__(self) -> dict[str, Any]:
        for loan, storage in zip(self.loans, self.storages, strict=False):
            loan.write_back(storage)
        return {name: x for name, x in vars(self).items() if name != "loans"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loans=[Loan(), Loan()])

    def __copy__(self) -> Self:
        """Two layers must not append to one buffer."""
        return copy.deepcopy(self)


class RingLayer(GrowingLayer):
    """A ring buffer for a sliding window, with spare slots. Position j is in slot j % capacity."""

    is_sliding = True

    def __init__(self, window: int, spare: int, stored_as: StoredAs) -> None:
        self.sliding_window = window
        super().__init__(window - 1 + spare, stored_as)

    def reset(self) -> None:
        super().reset()
        self.oldest = 0

    def _window_begin(self, length: int) -> int:
        return max(length - self.sliding_window + 1, 0)

    def _lend(self, side: int, begin: int) -> Tensor:
        storage = self.storages[side].map(lambda x: x[:])  # a view, which `unshared` notices
        return self.loans[side].lend(storage, range(begin, self.length), ring=True)

    def _store(self, keys: Tensor, values: Tensor) -> None:
        end = self.length + keys.shape[2]
        keys, values = (x[:, :, -self.capacity :] for x in (keys, values))
        store(self.storages, keys, values, at=end - keys.shape[2], ring=True)
        self.length, self.oldest = end, max(self.oldest, end - self.capacity)

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        begin = self._window_begin(self.length)
        old, new = self.length - begin, keys.shape[2]
        if old + new <= self.capacity:
            self._store(keys, values)
            return self._lend(KEYS, begin), self._lend(VALUES, begin)
        # A long chunk would overwrite keys that its first queries need.
        both = [x.in_order(begin, self.length).with_room(old, old + new) for x in self.storages]
        store(both, keys, values, at=old)
        self._store(keys, values)
        keys, values = (
            loan.lend(storage, range(begin, self.length))
            for loan, storage in zip(self.loans, both, strict=True)
        )
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        begin = self._window_begin(self.length)
        return self.length + query_length - begin, begin

    def get_max_length(self) -> int:
        return self.sliding_window

    def crop(self, tokens_to_remove: int) -> None:
        if self._window_begin(self.length + tokens_to_remove) < self.oldest:
            raise ValueError(
                f"cannot take back {-tokens_to_remove} tokens: the ring has overwritten keys that "
                "would be in the window again. Make the cache with a larger `spare`"
            )
        super().crop(tokens_to_remove)


def in_place(layer: Any, capacity: int, spare: int, stored_as: StoredAs, contiguous: bool) -> Any:
    """Our layer for one of transformers'. Other kinds of layer stay as they are."""
    if type(layer) is DynamicSlidingWindowLayer:
        return RingLayer(layer.sliding_window, spare, stored_as)
    return GrowingLayer(capacity, stored_as, contiguous) if type(layer) is DynamicLayer else layer
