"""The backward pass against PyTorch's, which is the only peer that has one."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

import bandattn

from .compare import SLOW
from .machine import compute_ceiling, peak_growth
from .peers import pytorch
from .timing import Run, alternate, median_ratio, seconds_per_call, time_ratio, timed
from .workloads import BY_NAME, Problem

WORKLOADS = [BY_NAME[name] for name in ("llama-prefill", "encoder", "gptoss-window")]
HEADER = "| Backward | Type | ms | Ceiling | pytorch |\n|---|---|--:|--:|--:|"


def _with_gradients(p: Problem) -> list[Tensor]:
    return [x.requires_grad_() for x in (p.q, p.k, p.v)]


def _backward_of(out: Tensor, leaves: list[Tensor]) -> Run:
    return partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


def compare(p: Problem, rounds: int) -> dict[str, Any]:
    leaves, threads = _with_gradients(p), bandattn.info().num_threads
    ours = _backward_of(p.ours()(), leaves)
    variants = [_backward_of(variant.run(), leaves) for variant in pytorch.variants(p, threads)]
    seconds, theirs = min(((seconds_per_call(run), run) for run in variants), key=lambda x: x[0])
    flop = 2.5 * p.w.flop  # five matrix products, where the forward pass has two
    times = alternate(
        {
            "ceiling": lambda: flop / compute_ceiling(p.dtype, threads, backward=True),
            "ours": timed(ours),
            "pytorch": timed(theirs),
        },
        max(rounds // 3, 1) if seconds > 4 * SLOW else rounds,
    )
    return {
        "workload": p.w.name,
        "dtype": p.dtype,
        "ms": median(times["ours"]) * 1e3,
        "share": median_ratio(times["ceiling"], times["ours"]),
        "speedup": median_ratio(times["pytorch"], times["ours"]),
    }


def markdown(row: dict[str, Any]) -> str:
    return "| {workload} | {dtype} | {ms:.0f} | {share:.0%} | {speedup:.2f} |".format(**row)


def costs(rounds: int) -> Iterator[tuple[str, float]]:
    p = Problem(BY_NAME["encoder"], "f32")
    dropped, plain = p.ours(dropout=0.1), p.ours()
    yield "time with `dropout`, forward", time_ratio(dropped, plain, rounds)
    leaves = _with_gradients(p)
    dropped_backward, plain_backward = (_backward_of(p.ours(dropout=x)(), leaves) for x in (0.1, 0))
    yield "time with `dropout`, backward", time_ratio(dropped_backward, plain_backward, rounds)

    for dtype in ("f32", "bf16"):
        p = Problem(BY_NAME["long-prefill"], dtype)
        leaves = _with_gradients(p)
        _, growth = peak_growth(lambda: _backward_of(p.ours()(), leaves)())  # noqa: B023
        inputs = sum(x.nbytes for x in leaves)
        tensors = 2 * (inputs + p.q.nbytes)
        yield (
            f"memory at 32,768 tokens against that of the tensors, {dtype}",
            (inputs + growth) / tensors,
        )
