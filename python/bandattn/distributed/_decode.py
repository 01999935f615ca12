"""Decode over a KV cache that is sharded across ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import attention, merge
from .._arrays import prepare_array
from .._calls import output_shape
from .._types import PerSequence, Values
from ._shard import options_for_shard


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_offset: PerSequence,
    kv_origin: PerSequence,
    sinks: Values | None = None,
    group: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention of the same queries on every rank over the keys of all ranks, without gradients.

    Only partial outputs and LSEs are exchanged, and every rank gets the same bits.

    Args:
        q: The queries, the same on every rank.
        k: This rank's shard of the cache, dense or paged.
        v: The values of the same shard.
        q_offset: The first query's position in the whole sequence.
        kv_origin: The position of this shard's first key. Shards must not overlap.
        sinks: (H) logits, counted once.
        group: The ranks that hold the shards. The default is all.
        return_lse: Also return each row's log-sum-exp.
        options: Those of `attention`. `kv_start` and `kv_len` refer to the whole sequence.
    """
    for name in ("align", "ring", "mask", "cu_seqlens_k", "out"):
        if options.get(name) is not None:
            raise TypeError(f"{name} is given: it has no meaning across shards")
    for name, x in {"q": q, "k": k, "v": v, "sinks": sinks}.items():
        if isinstance(x, Tensor):
            prepare_array(name, x)  # refuses a gradient
    if k.ndim != 4:
        raise ValueError(f"k has rank {k.ndim}: a shard must be dense or paged, with rank 4")
    table = options.get("block_table")
    slots = k.shape[1] * (1 if table is None else torch.as_tensor(table).shape[-1])
    options = options_for_shard(options, kv_origin, slots)
    # The output stays in f32 until all parts are merged.
    out = q.new_empty(output_shape(q, v, options.get("v_format")), dtype=torch.float32)
    out, lse = attention(q, k, v, q_offset=q_offset, return_lse=True, out=out, **options)

    own = torch.cat([out, lse.mT[..., None]], -1)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    out, lse = merge([x[..., :-1] for x in parts], [x[..., -1].mT for x in parts], sinks)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
