"""The paged cache of continuous batching, in the steps that have a block table."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ... import append
from ._lazy import LazyTensor
from ._private import is_ours
from ._tracing import can_read_values


class PagedStates(LazyTensor):
    """The pages of a batch. To model code they look like the (1, Hk, tokens, D) tensor that the
    cache gathers in a step without a block table."""

    pool: Tensor  # (pages, page size, Hk, D)
    table: Tensor
    starts: Tensor  # the cumulative lengths of the sequences

    @classmethod
    def of(cls, pool: Tensor, table: Tensor, starts: Tensor) -> Self:
        _, page_size, heads, dim = pool.shape
        exact = pool.is_cpu and can_read_values()  # otherwise, unused tokens follow the last one
        tokens = int(starts[-1]) if exact else table.numel() * page_size
        states = cls.placeholder((1, heads, tokens, dim), pool.dtype, pool.device)
        states.pool, states.table, states.starts = pool, table, starts
        return states

    def build(self) -> Tensor:
        tokens = torch.arange(self.metadata.shape[2], device=self.pool.device)
        tokens = tokens.clamp(max=self.starts[-1] - 1)
        sequences = torch.searchsorted(self.starts, tokens, right=True) - 1
        positions, page_size = tokens - self.starts[sequences], self.pool.shape[1]
        pages = self.table[sequences, positions // page_size]
        return self.pool[pages, positions % page_size].transpose(0, 1)[None]


def write_pages(
    update: Callable[..., Any],
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
    *rest: Any,
    **keywords: Any,
) -> Any:
    """Wraps the paged cache's `update`. With a block table it leaves the write to the attention
    function, but a model may change its keys and values on the way there, or attend twice."""
    states = update(cache, key_states, value_states, layer_idx, kwargs, *rest, **keywords)
    paging: list[Any] = [kwargs.get(name) for name in ("block_table", "k_cache", "v_cache")]
    if any(x is None for x in paging) or not is_ours(cache.config):
        return states
    table, *pools = paging
    starts, key_starts = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    where = {"at": (key_starts - starts).diff(), "cu_seqlens": starts, "block_table": table}
    # The pools are shifted views of one buffer, which a single call would refuse as overlapping.
    for pool, new in zip(pools, states, strict=True):
        append(pool, None, new[0].transpose(0, 1), None, **where)
    return tuple(PagedStates.of(pool, table, key_starts) for pool in pools)
