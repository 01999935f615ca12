"""What a case should give. This is plain torch, which has gradients and is quick on thousands of
keys, and shares no arithmetic with bandattn's kernels. A test holds it to `reference`."""

from functools import cached_property

import torch
from torch import Tensor

from .case import Case, Visible, offset_of, visible_in_batch

_SMALLEST_SIZE = 1e-3  # f16 cannot hold the rounding errors of smaller weights


def distances(case: Case) -> Tensor:
    """From each query to each key, as (B or 1, 1, Sq, Sk)."""
    offsets = torch.as_tensor(offset_of(case.options, case.sq, case.sk)).view(-1, 1, 1, 1)
    return (offsets + torch.arange(case.sq)[:, None] - torch.arange(case.sk)).abs().float()


class Expected:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.scale: float = case.options.get("scale", case.dim**-0.5)
        self.visible: Visible = visible_in_batch(case.batch, case.sq, case.sk, case.options)

    @cached_property
    def bias(self) -> Tensor:
        """All that is added to the scores, as (B, 1 or H, Sq, Sk)."""
        options = self.case.options
        bias = torch.where(torch.from_numpy(self.visible), 0.0, -torch.inf)
        if (mask := torch.as_tensor(options.get("mask", True))).is_floating_point():
            bias = bias + mask
        if "alibi_slopes" in options:
            slopes = torch.as_tensor(options["alibi_slopes"])[..., None, None]
            bias = bias - slopes * distances(self.case)
        return bias

    def _per_query_head(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).repeat_interleave(self.case.heads // self.case.kv_heads, 1)

    def _softmax(self, scores: Tensor) -> Tensor:
        sinks = torch.as_tensor(self.case.options.get("sinks", -torch.inf)).view(-1, 1, 1)
        maximum = torch.maximum(scores.detach().amax(-1, True), sinks).nan_to_num(neginf=0)
        terms = (scores - maximum).exp()
        # The sum is at least 1, unless the row sees nothing.
        return terms / (terms.sum(-1, True) + (sinks - maximum).exp()).clamp(min=0.5)

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        """(B, H, Sq, Sk)."""
        scores = (q.transpose(1, 2) * self.scale) @ self._per_query_head(k).mT
        if cap := self.case.options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        return self._softmax(scores + self.bias)

    @cached_property
    def weights_without_scores(self) -> Tensor:
        """The weights when Q is 0."""
        return self._softmax(self.bias.expand(-1, self.case.heads, -1, -1))

    def output(self, weights: Tensor, v: Tensor) -> Tensor:
        return (weights @ self._per_query_head(v)).transpose(1, 2)

    def sizes(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """How large a weighted sum of independent terms of size 1 is: (B, Sq, H) for the sums over
        each query's keys, and (B, Sk, Hk) for those over each key's queries."""
        squares = weights.detach().square()
        by_key = squares.sum(2).unflatten(1, (self.case.kv_heads, -1)).sum(2)
        by_query, by_key = (x.sqrt().clamp(min=_SMALLEST_SIZE).mT for x in (squares.sum(3), by_key))
        return by_query, by_key
