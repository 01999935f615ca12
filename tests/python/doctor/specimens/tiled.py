"""Flash attention in torch, in steps that a subclass can break one at a time."""

import torch

from planted import band


class Tiled:
    """The online softmax over tiles of keys, split-KV, and a backward pass that recomputes the
    weights from the LSE. Inside, tensors are (B, H, S, D) in f32."""

    tile, split = 256, 1024
    hidden_score, first_maximum = -torch.inf, -torch.inf

    def load(self, x):
        return x.float().transpose(1, 2)

    def load_keys(self, x):
        return self.load(x)

    def rounded(self, x, dtype):
        """An operand of a matrix product."""
        return x

    def scores(self, q, k, seen, scale, softcap):
        scores = q @ k.mT * scale
        capped = softcap * self.tanh(scores / softcap) if softcap else scores
        return capped.masked_fill(~seen, self.hidden_score)

    def tanh(self, x):
        return x.tanh()

    def maximum(self, old, scores):
        return torch.maximum(old, scores.amax(-1, True))

    def rescale(self, accumulator, factor):
        return accumulator * factor

    def one_split(self, scores, v, dtype):
        maximum = torch.full_like(scores[..., :1], self.first_maximum)
        total, accumulator = torch.zeros_like(maximum), torch.zeros_like(maximum)
        for own, values in zip(scores.split(self.tile, -1), v.split(self.tile, -2), strict=True):
            new = self.maximum(maximum, own)
            base = new.nan_to_num(torch.nan, torch.inf, 0)
            weights, factor, maximum = (own - base).exp(), (maximum - base).exp(), new
            total = total * factor + weights.sum(-1, True)
            accumulator = self.rescale(accumulator, factor) + self.rounded(weights, dtype) @ values
        return accumulator / total.where(total != 0, 1), maximum + total.log()

    def merge(self, outs, lses):
        lse = lses.logsumexp(0)
        return ((lses - lse.nan_to_num(torch.nan, torch.inf, 0)).exp() * outs).sum(0), lse

    def forward(self, q, k, v, call, dtype):
        if not k.shape[2]:
            return torch.zeros_like(q), torch.zeros_like(q[..., :1])
        splits = zip(
            self.scores(q, k, *call).split(self.split, -1), v.split(self.split, -2), strict=True
        )
        outs, lses = zip(*(self.one_split(*split, dtype) for split in splits), strict=True)
        return self.merge(torch.stack(outs), torch.stack(lses))

    def load_d_out(self, d_out):
        return self.load(d_out)

    def d_scores(self, weights, d_weights, delta, slope_of_cap):
        return weights * (d_weights - delta) * slope_of_cap

    def d_q(self, d_scores, k, scale):
        return d_scores @ k * scale

    def d_k(self, d_scores, q, scale):
        return d_scores.mT @ q * scale

    def over_group(self, x):
        """(B, Hk, G, S, D) to (B, Hk, S, D)."""
        return x.sum(2)

    def backward(self, q, k, v, out, lse, d_out, call, dtype):
        _, scale, softcap = call
        scores = self.scores(q, k, *call)
        weights = (scores - lse.nan_to_num(neginf=0)).exp()
        slope = (1 - (scores / softcap) ** 2).clamp(min=0) if softcap else 1
        delta = (d_out * self.rounded(out, dtype)).sum(-1, True)
        d_scores = self.rounded(self.d_scores(weights, d_out @ v.mT, delta, slope), dtype)
        d_v = self.rounded(weights, dtype).mT @ d_out
        return self.d_q(d_scores, k, scale), self.d_k(d_scores, q, scale), d_v

    def dense(self, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        sq, sk = q.shape[1], k.shape[1]
        seen = band(sq, sk, sk - sq, window_size[0], 0 if causal else window_size[1])
        return _Call.apply(q, k, v, self, (seen, softmax_scale or q.shape[3] ** -0.5, softcap))

    def pages_of(self, block_table, b):
        return block_table[b].long()

    def length_of(self, cache_seqlens, b):
        return int(cache_seqlens[b])

    def kvcache(self, q, k, v, cache_seqlens, block_table=None, **options):
        def keys(x, b):
            own = x[b] if block_table is None else x[self.pages_of(block_table, b)].flatten(0, 1)
            return own[None, : self.length_of(cache_seqlens, b)]

        sequences = range(len(q))
        return torch.cat(
            [self.dense(q[b, None], keys(k, b), keys(v, b), **options) for b in sequences]
        )

    def key_starts(self, cu_seqlens_q, cu_seqlens_k):
        return cu_seqlens_k

    def varlen(self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        starts = self.key_starts(cu_seqlens_q, cu_seqlens_k)
        outs = []
        for b, length in enumerate(cu_seqlens_k.diff()):
            rows, keys = slice(*cu_seqlens_q[b : b + 2]), slice(starts[b], starts[b] + length)
            outs.append(self.dense(q[None, rows], k[None, keys], v[None, keys], **options)[0])
        return torch.cat(outs)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v, kernel, call):
        group = q.shape[2] // k.shape[2]
        loaded = [
            kernel.load(q),
            *(kernel.load_keys(x).repeat_interleave(group, 1) for x in (k, v)),
        ]
        out, lse = kernel.forward(*loaded, call, q.dtype)
        context.saved = kernel, group, [*loaded, out, lse], call
        return out.transpose(1, 2).to(q.dtype).clone()

    @staticmethod
    def backward(context, d_out):
        kernel, group, saved, call = context.saved
        d_q, *d_keys = kernel.backward(*saved, kernel.load_d_out(d_out), call, d_out.dtype)
        d_keys = [kernel.over_group(x.unflatten(1, (-1, group))) for x in d_keys]
        return *(x.transpose(1, 2).to(d_out.dtype) for x in (d_q, *d_keys)), None, None
