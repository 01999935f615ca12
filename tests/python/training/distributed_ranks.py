"""What each process of test_distributed.py runs. Every rank checks its own part of the results."""

import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import bandattn
import bandattn.ops  # before the fork, or each rank would import the compiler
from bandattn.distributed import (
    balanced_layout,
    contiguous_layout,
    ring_attention,
    shard,
    sharded_attention,
    unshard,
)

LENGTH = 203
NEVER = timedelta(hours=1)  # longer than the test waits for a process


def whole(dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"q": (2, LENGTH, 4, 8), "k": (2, LENGTH, 2, 8), "v": (2, LENGTH, 2, 6), "sinks": (4,)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def uneven_layout(ranks):
    """The last rank of four holds nothing."""
    runs = [[range(150, LENGTH), range(3)], [range(3, 150)]]
    return runs if ranks == 2 else [runs[0], [range(3, 4)], [range(4, 150)], []]


def check_ring(layout, options, dtype=torch.float32, group=None):
    runs, tensors = layout[dist.get_rank(group)], whole(dtype)
    d_out, d_lse = torch.randn(2, LENGTH, 4, 6).to(dtype), torch.randn(2, 4, LENGTH)
    leaves = {name: x.double().requires_grad_() for name, x in tensors.items()}
    results = bandattn.reference(**leaves, align="top_left", return_lse=True, **options)
    *wanted, d_sinks = torch.autograd.grad(
        results, list(leaves.values()), (d_out.double(), d_lse.double())
    )

    own = {
        name: (x if name == "sinks" else shard(x, runs)).requires_grad_()
        for name, x in tensors.items()
    }
    if "key_range" in options:
        options = {**options, "key_range": shard(options["key_range"], runs)}
    out, lse = ring_attention(**own, layout=layout, return_lse=True, group=group, **options)
    *found, own_sinks = torch.autograd.grad(
        (out, lse), list(own.values()), (shard(d_out, runs), shard(d_lse, runs, 2))
    )
    dist.all_reduce(own_sinks, group=group)
    allowed = {torch.float32: 2e-5, torch.bfloat16: 0.03}[dtype]
    torch.testing.assert_close(
        [out, *found, lse, own_sinks],
        [*(shard(x, runs) for x in (results[0], *wanted)), shard(results[1], runs, 2), d_sinks],
        atol=allowed,
        rtol=allowed,
        check_dtype=False,
    )


def rings(rank, ranks):
    documents = torch.tensor([[0, 90]] * 90 + [[90, LENGTH]] * (LENGTH - 90)).expand(2, -1, -1)
    for layout in (
        balanced_layout(LENGTH, ranks),
        contiguous_layout(LENGTH, ranks),
        uneven_layout(ranks),
    ):
        x = whole()["q"]
        assert torch.equal(unshard([shard(x, runs) for runs in layout], layout), x)
        for options in (
            {},
            {"causal": True, "dropout": 0.2, "seed": 2**63 + 1},
            {"window": 20, "sink_tokens": 2, "softcap": 2.0},
            {"left": 9, "right": 30, "alibi_slopes": [0.1, 0.2, 0.3, 0.4]},
            {"causal": True, "chunk": 40, "kv_start": [0, 70], "kv_len": [LENGTH, 160]},
            {"causal": True, "key_range": documents},
        ):
            check_ring(layout, options)
        check_ring(layout, {"window": 50}, torch.bfloat16)
    odd = dist.new_group(list(range(1, ranks, 2)))
    if rank % 2:
        check_ring(balanced_layout(LENGTH, ranks // 2), {"causal": True}, group=odd)


def offset_keys(rank, ranks):
    """A component that all keys share cancels in dQ as well as it does in one call."""
    for length, offset in ((24, 100), (24, 10), (200, 100)):
        torch.manual_seed(0)
        q, k, v, d_out = torch.randn(4, 4, length, 4, 64)
        k, layout = k + offset, balanced_layout(length, ranks)

        def d_q(function, q, k, v, d_out):
            q = q.clone().requires_grad_()
            return torch.autograd.grad(function(q, k, v, causal=True), q, d_out)[0]

        exact = d_q(bandattn.reference, *(x.double() for x in (q, k, v, d_out)))
        own = [shard(x, layout[rank]) for x in (q, k, v, d_out)]
        ring, one_call, exact = (
            d_q(partial(ring_attention, layout=layout), *own),
            shard(d_q(bandattn.attention, q, k, v, d_out), layout[rank]),
            shard(exact, layout[rank]),
        )
        ratio = (ring - exact).norm() / (one_call - exact).norm()
        assert ratio < 1.5, (length, offset, ratio)


def traffic(rank, ranks):
    """With a window of 10, only 9 keys go to the next rank, and they leave before any work."""
    events, start, attend = [], dist.batch_isend_irecv, bandattn._calls.attend

    def record(operations):
        events.extend((op.peer, op.tensor.shape[1]) for op in operations if op.op is dist.isend)
        return start(operations)

    dist.batch_isend_irecv = record
    bandattn._calls.attend = lambda *x: events.append("work") or attend(*x)
    layout = contiguous_layout(LENGTH, ranks)
    q, k, v = (shard(whole()[name], layout[rank]).requires_grad_() for name in "qkv")
    out = ring_attention(q, k, v, layout=layout, window=10)
    keys = [(rank + 1, 9)] * 2 * (rank + 1 < ranks)
    assert events == [*keys, "work", *["work"] * (rank > 0)]
    events.clear()
    out.sum().backward()
    assert events == keys + [(rank - 1, 9)] * 2 * (rank > 0)
    dist.batch_isend_irecv, bandattn._calls.attend = start, attend


def decode(rank, ranks):
    tensors = whole()
    q, k, v = tensors["q"][:, :2], tensors["k"], tensors["v"]
    ends = [0, 160, LENGTH] if ranks == 2 else [0, 5, 5, 160, LENGTH]
    begin, end = ends[rank : rank + 2]
    for band in ({"causal": True}, {"window": 70, "sink_tokens": 3}):
        options = {
            "q_offset": [198, 98],
            "kv_len": [200, 100],
            "sinks": tensors["sinks"],
            "return_lse": True,
            **band,
        }
        wanted = bandattn.attention(q, k, v, **options)
        own = [x[:, begin:end] for x in (k, v)]
        torch.testing.assert_close(sharded_attention(q, *own, kv_origin=begin, **options), wanted)
        pages = [x.reshape(-1, 1, *x.shape[2:]) for x in own]
        table = torch.arange(len(pages[0])).view(2, end - begin)
        paged = sharded_attention(q, *pages, kv_origin=begin, block_table=table, **options)
        torch.testing.assert_close(paged, wanted)


def mistakes(rank, ranks):
    """Every rank gets the error, and the group still works afterwards."""
    layout = contiguous_layout(LENGTH, ranks)
    q, k, v = (shard(whole()[name], layout[rank]) for name in "qkv")
    with pytest.raises(ValueError, match="differ from rank"):
        ring_attention(q, k.half() if rank else k, v, layout=layout)
    with pytest.raises(ValueError, match="hold every position"):
        ring_attention(q, k, v, layout=[layout[0]] * ranks)
    with pytest.raises(ValueError, match="softcap is -1"):
        ring_attention(q, k, v, layout=layout, softcap=-1.0)
    with pytest.raises(TypeError, match="align is given"):
        sharded_attention(q, k, v, q_offset=0, kv_origin=0, align="bottom_right")


def results(rank, ranks):
    for check in (mistakes, traffic, decode, rings, offset_keys):
        check(rank, ranks)


def lost_rank(rank, ranks, how):
    """The last rank is killed or stopped between the two passes.

    A short timeout on the group could also expire in a call that should succeed, and gloo cannot
    shorten it later. So only the backward pass waits with one, on each of the group's transfers.
    """
    layout = balanced_layout(LENGTH, ranks)
    q, k, v = (shard(whole()[name], layout[rank]).requires_grad_() for name in "qkv")
    group = dist.new_group(timeout=NEVER)
    out = ring_attention(q, k, v, layout=layout, causal=True, group=group)
    # Not dist.barrier(), which fails on a slow rank if a fast one has left it and died.
    store.set(f"forward done {rank}", "")
    store.wait([f"forward done {n}" for n in range(ranks)], NEVER)
    if rank == ranks - 1:
        os.kill(os.getpid(), getattr(signal, how))
    start = dist.batch_isend_irecv

    def with_a_short_timeout(operations):
        assert all(op.group is group for op in operations)
        waits = (partial(work.wait, timedelta(seconds=1)) for work in start(operations))
        return [SimpleNamespace(wait=wait) for wait in waits]

    dist.batch_isend_irecv = with_a_short_timeout
    with pytest.raises(RuntimeError):
        out.sum().backward()
    os._exit(0)  # the group cannot be shut down in good order


def run(rank, ranks, path, name, *rest):
    global store
    store = dist.FileStore(path, ranks)
    store.set_timeout(NEVER)
    dist.init_process_group("gloo", None, NEVER, ranks, rank, store)
    globals()[name](rank, ranks, *rest)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, task = int(sys.argv[1]), sys.argv[2:]
    fork = multiprocessing.get_context("fork").Process  # so that torch is imported only once
    processes = [fork(target=run, args=(rank, ranks, *task)) for rank in range(ranks)]
    for process in processes:
        process.start()
    survivors = processes[:-1] if "lost_rank" in task else processes
    for process in survivors:
        process.join()
    processes[-1].kill()
    print(*(process.exitcode for process in survivors))
