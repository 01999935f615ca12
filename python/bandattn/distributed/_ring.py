"""Ring attention: each rank keeps its queries, and the keys come round."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _calls, merge
from .._attention import check
from .._types import Values
from ._layout import Layout, places
from ._partial import attend, for_shard
from ._plan import Plan, for_queries, make_plan, overlap
from ._transfer import Transfer, circulate, room_for

_OPTIONS = {"causal", "window", "left", "right", "sink_tokens", "chunk", "key_range", "kv_start"}
_OPTIONS |= {"kv_len", "scale", "softcap", "alibi_slopes", "dropout", "seed", "compute"}


def _meetings(plan: Plan, keys: range) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each of this rank's runs of queries that sees some of the keys: its place and options."""
    for n, (run, place) in enumerate(places(plan.layout[plan.rank])):
        if any(overlap(keys, seen) for seen in plan.sights[plan.rank][n]):
            yield place, for_shard(for_queries(plan.options, run, place), keys.start, len(keys))


def _forward(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
    lse = out.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf)
    for shards in circulate(plan, k, v):
        for run, keys, values in shards:
            for rows, options in _meetings(plan, run):
                part, part_lse = attend(q[:, rows], keys, values, options)
                out[:, rows], lse[..., rows] = merge(
                    [out[:, rows], part], [lse[..., rows], part_lse]
                )
    out, lse = merge([out], [lse], sinks)
    return out.to(q.dtype), lse


def _backward(plan: Plan, k: Tensor, v: Tensor, by_row: dict[str, Any]) -> list[Tensor]:
    """Each rank finds its queries' share of the gradients of the keys that it borrowed, and sends
    that home while it works on the next. Shares are added in the order of the ring."""

    def results(rows: slice) -> dict[str, Any]:
        return {
            name: None if x is None else x[..., rows] if name.endswith("lse") else x[:, rows]
            for name, x in by_row.items()
        }

    d_q, d_k, d_v = (torch.zeros_like(x, dtype=torch.float32) for x in (by_row["q"], k, v))

    def add_home(distance: int, shares: Any) -> None:
        runs = plan.needed(plan.peer(distance), plan.rank)
        for (_, at), home in zip(places(runs), plan.own_places(runs), strict=True):
            d_k[:, home] += shares[0][:, at]
            d_v[:, home] += shares[1][:, at]

    returning = None
    for distance, shards in enumerate(circulate(plan, k, v)):
        runs = [run for run, _, _ in shards]
        shares = [room_for(runs, x, torch.float32).zero_() for x in (k, v)]
        for (run, keys, values), (_, at) in zip(shards, places(runs), strict=True):
            for rows, options in _meetings(plan, run):
                arguments = {**options, **results(rows), "k": keys, "v": values, "merged": True}
                found = _calls.backward("attention", arguments, "qkv", torch.float32)
                d_q[:, rows] += found["q"]
                shares[0][:, at] += found["k"]
                shares[1][:, at] += found["v"]
        if returning:
            add_home(distance - 1, returning.wait())
        if distance:
            lent = plan.needed(plan.peer(distance), plan.rank)
            returning = Transfer(plan, -distance, shares, [room_for(lent, x) for x in shares])
        else:
            add_home(0, shares)
    if returning:
        add_home(len(plan.layout) - 1, returning.wait())
    return [d_q, d_k, d_v]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = _forward(plan, q, k, v, sinks)
        ctx.plan = plan
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        by_row = {"q": q, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
        gradients = _backward(ctx.plan, k, v, by_row)
        d_sinks = None
        if sinks is not None:  # its gradient needs no keys
            arguments = {**by_row, "k": k[:, :0], "v": v[:, :0], "sinks": sinks, "merged": True}
            d_sinks = _calls.backward("attention", arguments, ["sinks"])["sinks"]
        return None, *(d.to(x.dtype) for d, x in zip(gradients, (q, k, v), strict=True)), d_sinks


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Layout,
    sinks: Values | None = None,
    group: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Self-attention over a sequence whose tokens are shared among the ranks, with autograd.

    Every rank of the group must make the call, and then the backward pass.

    Args:
        q: (B, this rank's tokens, H, D).
        k: (B, this rank's tokens, Hk, D).
        v: Alike, with Dv.
        layout: Which positions each rank holds; the same on all.
        sinks: (H) logits. Their gradient covers this rank's queries, so sum it over the ranks as
            you do any other parameter's.
        group: The default is all ranks.
        return_lse: Also return each row's log-sum-exp.
        options: `causal`, `window`, `left`, `right`, `sink_tokens`, `chunk`, `kv_start`, `kv_len`,
            `scale`, `softcap`, `alibi_slopes`, `dropout`, `seed` and `compute`, as for `attention`
            on the whole sequence; and `key_range` for this rank's queries. Rank 0's seed counts.
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"{unknown[0]} is given: ring_attention does not take it")
    if sinks is not None and not isinstance(sinks, Tensor):
        sinks = torch.tensor(sinks, dtype=torch.float64, device=q.device)
    plan = make_plan(q, k, v, layout, group, options)
    # A fault that shows only in some rank's shard would leave the others waiting.
    empty = for_shard(for_queries(plan.options, range(0), slice(0)), 0, 0)
    check(*(x[:, :0].detach() for x in (q, k, v)), **empty)
    out, lse = _RingAttention.apply(plan, q, k, v, sinks)
    return (out, lse) if return_lse else out
