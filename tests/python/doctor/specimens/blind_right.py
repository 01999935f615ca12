"""The right kernels of `blind.py`. They differ only in how they round."""

import math

import torch

from .tiled import Tiled


def finite(maximum):
    """The number to subtract from a row's scores, which is 0 if the row sees no key."""
    return maximum.masked_fill(maximum == -torch.inf, 0)


class Exact(Tiled):
    """It keeps each row's maximum and sum apart, since an LSE loses the sum at extreme scores."""

    tile, split = 128, 1 << 30

    def exp(self, x):
        return x.exp()

    def order(self, tiles):
        return tiles

    def partial(self, out, dtype):
        return out

    def dense(self, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        q = q * 0 if softmax_scale == 0 else q
        return super().dense(q, k, v, softmax_scale, causal, window_size, softcap)

    def widened(self, *tensors):
        """Inputs whose products could overflow f32 are computed in f64."""
        huge = any((x.abs() > 1e10).any() for x in tensors)
        return [x.double() if huge else x for x in tensors]

    def one_split(self, scores, v, dtype):
        maximum = torch.full_like(scores[..., :1], -torch.inf)
        total = accumulator = torch.zeros_like(maximum)
        tiles = list(zip(scores.split(self.tile, -1), v.split(self.tile, -2), strict=True))
        for own, values in self.order(tiles):
            new = self.maximum(maximum, own)
            weights, factor = self.exp(own - finite(new)), self.exp(maximum - finite(new))
            total, maximum = total * factor + weights.sum(-1, True), new
            accumulator = accumulator * factor + self.rounded(weights, dtype) @ values
        return self.partial(accumulator / total.where(total != 0, 1), dtype), maximum, total

    def forward(self, q, k, v, call, dtype):
        if not k.shape[2]:
            return q.new_zeros(*q.shape[:3], v.shape[3]), None
        q, k, v = self.widened(q, k, v)
        scores = self.scores(q, k, *call)
        splits = zip(scores.split(self.split, -1), v.split(self.split, -2), strict=True)
        parts = zip(*(self.one_split(*split, dtype) for split in splits), strict=True)
        outs, maxima, totals = map(torch.stack, parts)
        shares = totals * self.exp(maxima - finite(maxima.amax(0)))
        total = shares.sum(0)
        return (shares / total.where(total != 0, 1) * outs).sum(0), None

    def backward(self, q, k, v, out, lse, d_out, call, dtype):
        if not k.shape[2]:
            return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        _, scale, softcap = call
        q, k, v, d_out = self.widened(q, k, v, d_out)
        scores = self.scores(q, k, *call)
        weights = self.exp(scores - finite(scores.amax(-1, True)))
        total = weights.sum(-1, True)
        weights = weights / total.where(total != 0, 1)
        slope = (1 - (scores / softcap) ** 2).clamp(min=0) if softcap else 1
        d_weights = d_out @ v.mT
        delta = (weights * d_weights).sum(-1, True)
        d_scores = self.rounded(self.d_scores(weights, d_weights, delta, slope), dtype)
        d_v = self.rounded(weights, dtype).mT @ d_out
        return self.d_q(d_scores, k, scale), self.d_k(d_scores, q, scale), d_v


class PolynomialExp2(Exact):
    """exp is a power of two times a polynomial of degree 4, whose error is below f16's rounding."""

    def exp(self, x):
        power = (x * math.log2(math.e)).clamp(min=-200)
        whole = power.round()
        r = (power - whole) * math.log(2)
        polynomial = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r / 24)))
        return (polynomial * whole.exp2()).masked_fill(power == -200, 0)


class ReversedTiles(Exact):
    """Small tiles are visited from the last key to the first."""

    tile = 48

    def order(self, tiles):
        return reversed(tiles)


class RoundedOperands(Exact):
    """The probabilities and dS are rounded to bf16 for their matrix products."""

    def rounded(self, x, dtype):
        return x.bfloat16().to(x.dtype)


class HalfPartials(Exact):
    """There are many splits, and their normalised results are stored in the inputs' type."""

    split = 96

    def partial(self, out, dtype):
        return out.to(dtype).to(out.dtype)


class AtomicDq(Exact):
    """Each block of 512 keys adds its part of dQ to a buffer in bf16."""

    def d_q(self, d_scores, k, scale):
        d_q = 0
        for own, keys in zip(d_scores.split(512, -1), k.split(512, -2), strict=True):
            d_q = (d_q + own @ keys * scale).bfloat16().to(k.dtype)
        return d_q


class DeferredMaximum(Exact):
    """The running maximum moves only when a score passes it by 5, so weights may exceed 1."""

    tile, split = 64, 700

    def maximum(self, old, scores):
        new = super().maximum(old, scores)
        return old.where(new - old < 5, new)
