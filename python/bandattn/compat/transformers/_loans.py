"""What the in-place cache hands out for a ring or a quantised storage, which has no plain view."""

import weakref
from typing import Any

from torch import Tensor

from ._lazy import LazyTensor
from ._storage import Storage, options_of


class CachedStates(LazyTensor):
    """Some positions of a storage. To model code they look like a (B, Hk, tokens, D) tensor of
    floats, with the tokens in order."""

    source: Storage
    positions: range
    ring: bool  # otherwise the source holds just these positions
    loan: "Loan"

    def in_order(self) -> Storage:
        source, positions = self.source, self.positions
        return source.in_order(positions.start, positions.stop) if self.ring else source

    def build(self) -> Tensor:
        self.loan.floats = self.in_order().floats().contiguous()  # as DynamicCache's
        return self.loan.floats


class Loan:
    """The keys or the values that a layer has handed out since it last changed. Once someone
    computes with them they are a copy, and what is written to it must be written back."""

    def __init__(self) -> None:
        self.states: weakref.ref[CachedStates] | None = None
        self.positions = range(0)
        self.floats: Tensor | None = None

    def lend(self, source: Storage, positions: range, ring: bool = False) -> Tensor:
        batch, _, heads, _ = source.data.shape
        shape = batch, heads, len(positions), source.dim
        states = CachedStates.placeholder(shape, source.dtype, source.data.device)
        states.source, states.positions, states.ring, states.loan = source, positions, ring, self
        self.states, self.positions = weakref.ref(states), positions
        return states

    def since(self, begin: int) -> Tensor | None:
        """A view of what is lent already, so that there is never a second copy to write to."""
        lent = self.floats
        if lent is None and self.states is not None:
            lent = self.states()
        return None if lent is None else lent[:, :, begin - self.positions.start :]

    def write_back(self, storage: Storage) -> None:
        if self.floats is not None:
            storage.overwrite(self.floats, self.positions)

    def end(self, storage: Storage) -> None:
        self.write_back(storage)
        self.floats = None


def operands(
    keys: Tensor, values: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The k, v and options with which `attention` reads a model's states, in place if it can."""
    if not (isinstance(keys, CachedStates) and isinstance(values, CachedStates)) or (
        keys.materialized is not None or values.materialized is not None  # and so maybe written
    ):
        return keys.transpose(1, 2), values.transpose(1, 2), options
    one_ring = keys.ring and values.ring and keys.positions == values.positions
    if one_ring and options.get("kv_origin") == keys.positions.start:
        k, v = keys.source, values.source
        options = {"kv_len": keys.positions.stop, **options, "ring": True}
    else:
        k, v = keys.in_order(), values.in_order()
    return k.data, v.data, options | options_of(k, v)
