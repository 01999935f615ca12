"""The numbers in a case's tensors. Every float type holds them exactly."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Generator, Tensor

Inputs = Literal[
    "normal",
    "large scores",
    "very negative scores",
    "large dot products",
    "large values",
    "a NaN query",
]


def normal(shape: Sequence[int], generator: Generator) -> Tensor:
    return (torch.randn(*shape, generator=generator) * 16).round() / 16


def _extreme_scores(q: Tensor, k: Tensor, lowest: int, generator: Generator) -> list[Tensor]:
    """Each query picks one channel of the keys, which holds one of four levels.

    At the default scale for 64 channels, the scores are `lowest` plus 0, 128, 256 or 384. So two
    scores are either equal or too far apart for the smaller to count, and the right output does not
    depend on how a kernel rounds them. The high levels are rare, so a row's maximum keeps rising.
    """
    channel = torch.randint(q.shape[-1], (*q.shape[:-1], 1), generator=generator)
    chance = torch.rand(k.shape, generator=generator)
    level = sum((chance < 6.0**-n).float() for n in (1, 2, 3))
    return [torch.zeros_like(q).scatter(-1, channel, 8), torch.as_tensor(lowest + 128 * level)]


def generate(
    inputs: Inputs, q_shape: Sequence[int], kv_shape: Sequence[int], generator: Generator
) -> list[Tensor]:
    q, k, v = (normal(shape, generator) for shape in (q_shape, kv_shape, kv_shape))
    if inputs in ("large scores", "very negative scores"):
        q, k = _extreme_scores(q, k, 512 if inputs == "large scores" else -896, generator)
    elif inputs == "large dot products":  # they fit f16 only after the scale
        q, k = _extreme_scores(q, k, 512, generator)
        q = 16 * q
    elif inputs == "large values":  # each fits f16, but the sum of three does not
        v = 2**15 + 2**12 * v.round().clamp(-2, 2)
    elif inputs == "a NaN query":
        q[0, q.shape[1] // 3, 0, 0] = torch.nan
    return [q, k, v]


def telescoping_values(shape: Sequence[int], generator: Generator) -> Tensor:
    """V[j] = u[j + 1] - u[j] for random u, so that the sum over any run of keys has only two terms.

    With equal weights, one missing or repeated key then changes the output by as much as the output
    itself, however long the row is.
    """
    batch, keys, *rest = shape
    u = torch.randint(2, (batch, keys + 1, *rest), generator=generator)
    return 64.0 * u.diff(dim=1)
