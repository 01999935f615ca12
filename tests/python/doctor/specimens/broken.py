"""Broken kernels that were written together with the sweep. All but a few run in bf16, where the
tolerance is widest."""

import torch

import planted

from . import Specimen
from .tiled import Tiled

BROKEN = {}


def broken(finding, entry="dense", dtype="bf16"):
    def register(kernel):
        BROKEN[kernel.__name__] = Specimen(getattr(kernel(), entry), dtype=dtype, finding=finding)
        return kernel

    return register


def _as_if_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


@broken("keys of sequence 0 used for all")
class KeysOfTheFirstSequence(Tiled):
    def load_keys(self, x):
        return self.load(x[:1].expand_as(x))


@broken("length of sequence 0 used for all", "kvcache")
class LengthOfTheFirstSequence(Tiled):
    def length_of(self, cache_seqlens, b):
        return int(cache_seqlens[0])


@broken("wrong keys with a batch", "varlen")
class KeysStartWhereQueriesDo(Tiled):
    def key_starts(self, cu_seqlens_q, cu_seqlens_k):
        return torch.minimum(cu_seqlens_q, cu_seqlens_k)


@broken("wrong keys", "kvcache")
class PagesTakenToBeAdjacent(Tiled):
    def pages_of(self, block_table, b):
        return (block_table[b, 0].long() - torch.arange(block_table.shape[1])).abs()


@broken("wrong keys with over 512 keys")
class StopsAfter512Keys(Tiled):
    def scores(self, q, k, seen, *rest):
        return super().scores(q, k, seen & (torch.arange(k.shape[2]) < 512), *rest)


@broken("wrong keys with over 512 keys")
class LastKeyOfEachSplitLost(Tiled):
    def scores(self, q, k, seen, *rest):
        return super().scores(q, k, seen & (torch.arange(k.shape[2]) % 2048 != 2047), *rest)


@broken("wrong weights with over 512 keys")
class SplitsOverlapByOneKey(Tiled):
    def scores(self, q, k, *rest):
        j = torch.arange(k.shape[2])
        return super().scores(q, k, *rest) + 0.6931 * ((j % self.split == 0) & (j > 0))


@broken("wrong weights with over 512 keys")
class SplitsAveraged(Tiled):
    def merge(self, outs, lses):
        return outs.mean(0), lses.logsumexp(0)


@broken("NaN in the output with over 512 keys")
class EmptySplitGivesNaN(Tiled):
    def merge(self, outs, lses):
        poisoned = outs.where(lses.isfinite() | lses.isinf().all(0), torch.nan)
        return super().merge(poisoned, lses)


@broken("wrong values")
class AccumulatorNotRescaled(Tiled):
    def rescale(self, accumulator, factor):
        return accumulator


@broken("NaN in the output with large scores")
class MaximumNotSubtracted(Tiled):
    def maximum(self, old, scores):
        return torch.zeros_like(old)


@broken("wrong values with very negative scores")
class MaximumStartsAtZero(Tiled):
    first_maximum = 0


@broken("wrong values with very negative scores")
class FiniteMask(Tiled):
    def scores(self, q, k, seen, *rest):
        return super().scores(q, k, seen, *rest).where(seen | ~seen.any(1, True), -1e4)


@broken("NaN in the output with large scores")
class TanhOverflows(Tiled):
    def tanh(self, x):
        return ((2 * x).exp().half().float() - 1) / ((2 * x).exp().half().float() + 1)


@broken("infinity in the output with large values", dtype="f16")
class AccumulatorInF16(Tiled):
    def one_split(self, scores, v, dtype):
        out, lse = super().one_split(scores, v, dtype)
        total = (lse - scores.amax(-1, True)).exp().nan_to_num(1)
        return (out * total).half() / total, lse


@broken("NaN swallowed")
class GuardHidesNaN(Tiled):
    def merge(self, outs, lses):
        return super().merge(outs.nan_to_num(), lses.nan_to_num(-torch.inf, None, -torch.inf))


@broken("wrong keys with strided inputs")
class StridesIgnored(Tiled):
    def load_keys(self, x):
        return self.load(_as_if_contiguous(x).nan_to_num())


@broken("wrong shape")
class HeadSizeRoundedUp(Tiled):
    def dense(self, q, k, v, **options):
        return torch.nn.functional.pad(super().dense(q, k, v, **options), (0, -q.shape[3] % 16))


@broken("input overwritten")
class ScalesQueryInPlace(Tiled):
    def dense(self, q, k, v, softmax_scale=None, **options):
        q.detach().mul_(softmax_scale or q.shape[3] ** -0.5)
        return super().dense(q, k, v, 1.0, **options)


@broken("wrong values")
class LastRowOfEachTileRepeated(Tiled):
    def load(self, x):
        i = torch.arange(x.shape[1])
        return super().load(x[:, i - (i % 32 == 31).long()])

    load_keys = load_d_out = Tiled.load


@broken("wrong dQ")
class DQWithoutScale(Tiled):
    def d_q(self, d_scores, k, scale):
        return d_scores @ k


@broken("wrong dK with over 512 keys")
class DKStopsAfter1024Queries(Tiled):
    def d_k(self, d_scores, q, scale):
        return super().d_k(d_scores[:, :, :1024], q[:, :, :1024], scale)


@broken("wrong dQ")
class DeltaLeftOut(Tiled):
    def d_scores(self, weights, d_weights, delta, slope_of_cap):
        return super().d_scores(weights, d_weights, 0, slope_of_cap)


@broken("wrong dQ")
class SoftcapLeftOutOfBackward(Tiled):
    def d_scores(self, weights, d_weights, delta, slope_of_cap):
        return super().d_scores(weights, d_weights, delta, 1)


@broken("wrong dK")
class GroupOverwritesGradient(Tiled):
    def over_group(self, x):
        return x[:, :, -1]


@broken("backward mask: wrong keys with strided inputs")
class DOutTakenToBeContiguous(Tiled):
    def load_d_out(self, d_out):
        return self.load(_as_if_contiguous(d_out).nan_to_num())


PLANTED = [
    ("top_left_decode", "flash-attn", "top-left alignment with a single query"),
    ("wide_window", "flash-attn", "window one key too wide"),
    ("skipped_prefix", "gpt-oss", "cached prefix skipped"),
    ("dropped_sinks", "gpt-oss", "sinks dropped"),
    ("lone_query_ignores_causal", "sdpa", "causal ignored with a single query"),
    ("lost_partial_tile", "flash-attn", "partial tile of keys lost"),
]
BROKEN |= {
    name: Specimen(getattr(planted, name), convention, "bf16", finding)
    for name, convention, finding in PLANTED
}
