"""Ring attention: each rank keeps its queries, and gets the others' keys and values in turn."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _calls
from .._attention import check
from .._types import Values
from ._layout import Layout, local_slices
from ._plan import Plan, make_plan, options_for_queries, overlap
from ._shard import options_for_shard
from ._transfer import Transfer, buffer_for, ring_steps

_OPTIONS = {"causal", "window", "left", "right", "sink_tokens", "chunk", "key_range", "kv_start"}
_OPTIONS |= {"kv_len", "scale", "softcap", "alibi_slopes", "dropout", "seed", "compute"}


def _queries_that_see(plan: Plan, keys: range) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each of this rank's runs of queries that sees some of the keys: its slice and options."""
    for n, (run, local) in enumerate(local_slices(plan.layout[plan.rank])):
        if any(overlap(keys, seen) for seen in plan.visible[plan.rank][n]):
            options = options_for_queries(plan.options, run, local)
            yield local, options_for_shard(options, keys.start, len(keys))


def _forward(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The backward pass rebuilds each weight from the merged LSE. Unless that is the weight
    which went into the output, a component that all keys share does not cancel in dQ. So the LSEs
    are in f64, and `invariant` has a short shard round its scores as the backward pass does."""
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
    lse = out.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf, dtype=torch.float64)
    for shards in ring_steps(plan, k, v):
        for run, keys, values in shards:
            for rows, options in _queries_that_see(plan, run):
                tensors = {
                    "q": q[:, rows],
                    "k": keys,
                    "v": values,
                    "out": torch.empty_like(out[:, rows]),
                }
                part, part_lse = _calls.with_precise_lse(options | tensors | {"invariant": True})
                out[:, rows], lse[..., rows] = _calls.merge(
                    [out[:, rows], part], [lse[..., rows], part_lse], None, "float64"
                )
    out, lse = _calls.merge([out], [lse], sinks, "float64")
    return out.to(q.dtype), lse


def _backward(plan: Plan, k: Tensor, v: Tensor, per_query: dict[str, Any]) -> list[Tensor]:
    """At each step a rank computes partial dK and dV, from its own queries, for another rank's
    keys. It sends them to that rank while it works on the next step. The owner adds them up in ring
    order, so the result is deterministic."""

    def results(rows: slice) -> dict[str, Any]:
        return {
            name: None if x is None else x[..., rows] if name.endswith("lse") else x[:, rows]
            for name, x in per_query.items()
        }

    d_q, d_k, d_v = (torch.zeros_like(x, dtype=torch.float32) for x in (per_query["q"], k, v))

    def accumulate(distance: int, partials: Any) -> None:
        runs = plan.needed(plan.peer(distance), plan.rank)
        for (_, at), own in zip(local_slices(runs), plan.own_slices(runs), strict=True):
            d_k[:, own] += partials[0][:, at]
            d_v[:, own] += partials[1][:, at]

    in_flight = None
    for distance, shards in enumerate(ring_steps(plan, k, v)):
        runs = [run for run, _, _ in shards]
        partials = [buffer_for(runs, x, torch.float32).zero_() for x in (k, v)]
        for (run, keys, values), (_, at) in zip(shards, local_slices(runs), strict=True):
            for rows, options in _queries_that_see(plan, run):
                arguments = {**options, **results(rows), "k": keys, "v": values, "merged": True}
                found = _calls.backward("attention", arguments, "qkv", torch.float32)
                d_q[:, rows] += found["q"]
                partials[0][:, at] += found["k"]
                partials[1][:, at] += found["v"]
        if in_flight:
            accumulate(distance - 1, in_flight.wait())
        if distance:
            sent_keys = plan.needed(plan.peer(distance), plan.rank)
            incoming = [buffer_for(sent_keys, x) for x in partials]
            in_flight = Transfer(plan, -distance, partials, incoming)
        else:
            accumulate(0, partials)
    if in_flight:
        accumulate(len(plan.layout) - 1, in_flight.wait())
    return [d_q, d_k, d_v]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = _forward(plan, q, k, v, sinks)
        ctx.plan = plan
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse.float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        per_query = {"q": q, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
        gradients = _backward(ctx.plan, k, v, per_query)
        d_sinks = None
        if sinks is not None:  # its gradient needs no keys
            arguments = {**per_query, "k": k[:, :0], "v": v[:, :0], "sinks": sinks, "merged": True}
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
    """Self-attention over a sequence that is sharded across the ranks, with autograd.

    Every rank of the group must make the call, and then the backward pass.

    Args:
        q: (B, this rank's tokens, H, D).
        k: (B, this rank's tokens, Hk, D).
        v: (B, this rank's tokens, Hk, Dv).
        layout: Which positions each rank holds; the same on all.
        sinks: (H) logits. Their gradient covers this rank's queries, so sum it over the ranks as
            you do any other parameter's.
        group: The default is all ranks.
        return_lse: Also return each row's log-sum-exp.
        options: `causal`, `window`, `left`, `right`, `sink_tokens`, `chunk`, `kv_start`, `kv_len`,
            `scale`, `softcap`, `alibi_slopes`, `dropout`, `seed` and `compute`, as for `attention`
            on the whole sequence; and `key_range` for this rank's queries. Rank 0's seed is used.
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"{unknown[0]} is given: ring_attention does not take it")
    if sinks is not None and not isinstance(sinks, Tensor):
        sinks = torch.tensor(sinks, dtype=torch.float64, device=q.device)
    plan = make_plan(q, k, v, layout, group, options)
    # Every rank checks the options now: an error raised on only one rank would hang the others.
    empty = options_for_shard(options_for_queries(plan.options, range(0), slice(0)), 0, 0)
    check(*(x[:, :0].detach() for x in (q, k, v)), **empty)
    out, lse = _RingAttention.apply(plan, q, k, v, sinks)
    return (out, lse) if return_lse else out
