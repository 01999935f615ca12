"""Recovers a function's attention weights, and so its mask, from its outputs alone.

With Q = 0 every visible key has some weight. If key j's value is 1 in channel j and 0 elsewhere,
channel j of the output is that weight, and a hidden key gives an exact 0 in any type.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._cases.case import Visible

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _one_hot(like: Tensor) -> Iterator[Tensor]:
    """One tensor for each run of as many tokens as there are channels."""
    for first in range(0, like.shape[1], like.shape[3]):
        x = torch.zeros_like(like)
        x.diagonal(-first, 1, 3).fill_(1)
        yield x


def forward_weights(attend: Attend, q: Tensor, k: Tensor) -> Tensor:
    """(B, H, Sq, Sk)."""
    outs = [attend(torch.zeros_like(q), k, v) for v in _one_hot(k)]
    return torch.cat(outs, -1)[..., : k.shape[1]].transpose(1, 2).detach()


def backward_weights(attend: Attend, q: Tensor, k: Tensor) -> Tensor:
    """(B, Hk, Sq, Sk), summed over each GQA group: dV when query i's dO is 1 in channel i."""
    with torch.enable_grad():
        v = torch.ones_like(k, requires_grad=True)
        d_vs = [
            torch.autograd.grad(attend(torch.zeros_like(q), k, v), v, d_out)[0]
            for d_out in _one_hot(q)
        ]
    return torch.cat(d_vs, -1)[..., : q.shape[1]].permute(0, 2, 3, 1)


def visible_in(weights: Tensor) -> Visible:
    """A finite mask such as -1e4 leaves a weight too small to count."""
    return (weights.abs() > 1e-30).numpy()


def faint(weights: Tensor) -> Visible:
    """The weights that a right kernel may round to 0, since they are subnormal in f16."""
    limit = (weights.amax(-1, True) / 2).clamp(max=torch.finfo(torch.float16).tiny)
    return (weights < limit).numpy()
