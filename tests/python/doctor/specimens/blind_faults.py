"""The broken kernels of `blind.py`. Each has one fault."""

import math

import torch

import bandattn
from bandattn.compat import gpt_oss
from bandattn.compat.flash_attn import flash_attn_func
from planted import band

from .tiled import Tiled


class LazyRescale(Tiled):
    """The accumulator is not rescaled when the maximum grows only a little, but the sum is."""

    def rescale(self, accumulator, factor):
        return accumulator * factor.where(factor < 0.9, 1)


class TanhByExp(Tiled):
    """The cap's tanh is a ratio of exponentials, which overflow far above the cap."""

    def tanh(self, x):
        grown = (2 * x).exp()
        return (grown - 1) / (grown + 1)


class MaximumFromZero(Tiled):
    """The running maximum starts at 0, so a row of very negative scores underflows."""

    first_maximum = 0.0


class SplitsRoundedDown(Tiled):
    """Decode divides a long context into eight splits, and loses the remainder."""

    def forward(self, q, k, v, call, dtype):
        seen, *rest = call
        keys = k.shape[2]
        if q.shape[2] <= 4 and keys >= 2048:
            seen = seen & (torch.arange(keys) < keys // 8 * 8)
        return super().forward(q, k, v, (seen, *rest), dtype)


class EmptySplitCounts(Tiled):
    """A split that sees no key leaves its LSE at the 0 with which the workspace was filled."""

    def merge(self, outs, lses):
        return super().merge(outs, lses.masked_fill(lses == -torch.inf, 0))


class HalfAccumulator(Tiled):
    """The accumulator is held in f16 before it is normalised, so large values overflow."""

    tile = 64

    def rescale(self, accumulator, factor):
        return accumulator.half().float() * factor


class HalfProduct(Tiled):
    """Q K^T saturates at f16's largest number before it is scaled."""

    def scores(self, q, k, seen, scale, softcap):
        scores = (q @ k.mT).clamp(-65504, 65504) * scale
        capped = softcap * (scores / softcap).tanh() if softcap else scores
        return capped.masked_fill(~seen, -torch.inf)


class ChannelTail(Tiled):
    """Q K^T runs over whole steps of 16 channels, and omits a last, partial step."""

    def scores(self, q, k, *call):
        channels = max(16, q.shape[-1] // 16 * 16)
        return super().scores(q[..., :channels], k[..., :channels], *call)


class RoundedLse(Tiled):
    """The LSE is saved for the backward pass in the inputs' type."""

    def forward(self, q, k, v, call, dtype):
        out, lse = super().forward(q, k, v, call, dtype)
        return out, lse.to(dtype).float()


class CapSlopeTwice(Tiled):
    """The backward pass takes the cap's slope from tanh of the score that is already capped."""

    def d_scores(self, weights, d_weights, delta, slope_of_cap):
        capped = torch.as_tensor(1.0 - slope_of_cap).sqrt()
        return super().d_scores(weights, d_weights, delta, 1 - capped.tanh() ** 2)


class DenseDOut(Tiled):
    """The backward pass reads a transposed dO as if it were contiguous."""

    def load_d_out(self, d_out):
        in_memory = d_out.permute(sorted(range(4), key=d_out.stride, reverse=True))
        return self.load(in_memory.reshape(d_out.shape))


class GroupTree(Tiled):
    """dK and dV are summed over a group by halving, which loses a head when the count is odd."""

    def over_group(self, x):
        while half := x.shape[2] // 2:
            x = x[:, :, :half] + x[:, :, half : 2 * half]
        return x[:, :, 0]


class DqSlots(Tiled):
    """dQ's partials for tiles of 128 keys go to 16 slots, and a later tile overwrites its slot."""

    def d_q(self, d_scores, k, scale):
        first = max(0, math.ceil(k.shape[2] / 128) - 16) * 128
        return super().d_q(d_scores[..., first:], k[:, :, first:], scale)


class BackwardEmptyRows(Tiled):
    """The backward pass subtracts an LSE of -inf, so a row that sees no key spreads NaN."""

    def backward(self, q, k, v, out, lse, d_out, call, dtype):
        d_out = d_out.masked_fill(lse == -torch.inf, torch.nan)
        return super().backward(q, k, v, out, lse, d_out, call, dtype)


class InteriorTiles(Tiled):
    """A tile of 64 by 64 goes unmasked by a test of its corners that is one row off. At certain
    offsets of the band's right edge, one query then sees one key too many."""

    def scores(self, q, k, seen, scale, softcap):
        seen = seen.clone()
        for rows in seen.split(64, 0):
            for tile in rows.split(64, 1):
                if tile.shape == (64, 64) and tile[-1, 0] and tile[1, -1]:
                    tile.fill_(True)
        return super().scores(q, k, seen, scale, softcap)


class StalePlan(Tiled):
    """The last call's plan is reused if the shapes match, though the window may have changed."""

    key = window = None

    def dense(self, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        key = q.shape, k.shape, causal, window_size[0] >= 0
        if key != self.key:
            self.key, self.window = key, window_size
        return super().dense(q, k, v, softmax_scale, causal, self.window, softcap)


class StagedTable(Tiled):
    """Only 128 entries of a block table are staged, and the index into them wraps."""

    def pages_of(self, block_table, b):
        return block_table[b, torch.arange(block_table.shape[1]) % 128].long()


def tile_straddles_pages(q, k, v, cache_seqlens, block_table=None, **options):
    """A tile of 16 keys looks up only its first key's page, and runs on into the next in memory."""
    if block_table is not None:
        size = k.shape[1]
        position = torch.arange(block_table.shape[1] * size)
        first = position - position % min(16, size)
        slots = block_table[:, first // size].long() * size + first % size + position - first
        k, v = (x.flatten(0, 1)[slots % (len(x) * size)] for x in (k, v))
    return Tiled().kvcache(q, k, v, cache_seqlens, **options)


def unused_values_times_zero(q, k, v, cache_seqlens, block_table=None, **options):
    """The last tile loads V past the length, and trusts a weight of 0 to cancel it."""
    out = Tiled().kvcache(q, k, v, cache_seqlens, block_table, **options)
    v = v if block_table is None else v[block_table.long()].flatten(1, 2)
    lengths = cache_seqlens.tolist()
    tails = torch.stack([(0 * v[b, n : n + -n % 32]).sum(0) for b, n in enumerate(lengths)])
    return out + tails.repeat_interleave(q.shape[2] // v.shape[2], 1)[:, None]


class EmptySequenceShifts(Tiled):
    """Sequences without queries are not scheduled, and later ones find their keys by rank."""

    def key_starts(self, cu_seqlens_q, cu_seqlens_k):
        scheduled = cu_seqlens_q.diff() > 0
        starts = cu_seqlens_k[(scheduled.cumsum(0) - 1).clamp(min=0)]
        return starts.where(scheduled, cu_seqlens_k[:-1])


def offset_from_longest(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    """Every sequence's causal offset is the difference of the two longest lengths."""
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    offset = max_seqlen_k - max_seqlen_q
    return bandattn.attention(
        q, k, v, scale=softmax_scale, causal=causal, q_offset=offset, **packing
    )


def slopes_of_first_sequence(q, k, v, alibi_slopes=None, **options):
    """ALiBi's slopes have no batch stride."""
    if alibi_slopes is not None and alibi_slopes.ndim == 2 and len(alibi_slopes):
        alibi_slopes = alibi_slopes[0]
    return flash_attn_func(q, k, v, alibi_slopes=alibi_slopes, **options)


def alibi_positions_rounded(q, k, v, softmax_scale=None, causal=False, alibi_slopes=None):
    """ALiBi's positions are made in the inputs' type, and f16 counts exactly only to 2048."""
    sq, sk = q.shape[1], k.shape[1]
    bias = None
    if alibi_slopes is not None:
        rows, keys = (torch.arange(start, sk).to(q.dtype).float() for start in (sk - sq, 0))
        bias = -alibi_slopes[..., None, None] * (rows[:, None] - keys).abs()
    return bandattn.attention(
        q, k, v, scale=softmax_scale, causal=causal, align="bottom_right", mask=bias
    )


def value_strides_of_keys(q, k, v, **options):
    """V is read in K's order of axes, which is wrong if only one of them is head-major."""
    if k.shape == v.shape and (k.stride(1) < k.stride(2)) != (v.stride(1) < v.stride(2)):
        b, s, h, d = v.shape
        if v.stride(1) < v.stride(2):
            v = v.transpose(1, 2).reshape(b, s, h, d)
        else:
            v = v.reshape(b, h, s, d).transpose(1, 2)
    return flash_attn_func(q, k, v, **options)


def sdpa_with(change):
    """SDPA, with a function that changes the mask after it has been given rank 4."""

    def sdpa(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
        if attn_mask is not None:
            attn_mask = change(attn_mask[(None,) * (4 - attn_mask.ndim)], q, k)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"mask": attn_mask, "causal": is_causal, "scale": scale, "align": "top_left"}
        return bandattn.attention(q, k, v, **options).transpose(1, 2)

    return sdpa


def mask_tiled_over_heads(mask, q, k):
    """A mask that heads share is repeated along the fused batch and head axis, not interleaved."""
    b, h = q.shape[:2]
    return mask.repeat(h, 1, 1, 1).view(b, h, *mask.shape[2:]) if mask.shape[:2] == (b, 1) else mask


def bias_in_wrong_base(mask, q, k):
    """The scores are multiplied by log2(e) for exp2, and the additive mask is not."""
    return mask if mask.dtype == torch.bool else mask.float() * math.log(2)


def tiles_skipped_by_corners(mask, q, k):
    """A tile of 128 by 128 is skipped when a bool mask hides its four corners."""
    if mask.dtype != torch.bool or not mask.numel():
        return mask
    sq, sk = mask.shape[2:]
    rows, keys = (torch.arange(n) // 128 * 128 for n in (sq, sk))
    ends = [(x, (x + 127).clamp(max=len(x) - 1)) for x in (rows, keys)]
    return mask & torch.stack([mask[:, :, i][..., j] for i in ends[0] for j in ends[1]]).any(0)


def sink_in_every_split(q, k, v, sinks, sm_scale, bandwidth, start_q):
    """In decode, each split of 512 keys adds the sink to its own sum."""
    if q.shape[1] == 1 and not bandwidth:
        sinks = q.new_zeros(q.shape[2] * q.shape[3]) if sinks is None else sinks
        sinks = sinks.float() + math.log(int(start_q) // 512 + 1)
    return gpt_oss.attention(q, k, v, sinks, sm_scale, bandwidth, start_q)


def window_loop_starts_late(q, k, v, sinks, sm_scale, bandwidth, start_q):
    """The loop goes back by the window's number of tiles, rounded down instead of up."""
    sq, sk, start = q.shape[1], k.shape[1], int(start_q)
    seen = band(sq, sk, start, bandwidth - 1 if bandwidth else -1, 0)
    if bandwidth:
        first = ((torch.arange(sq) + start) // 64 - max(1, bandwidth // 64)) * 64
        seen = seen & (torch.arange(sk) >= first[:, None])
    q = q.flatten(2, 3)
    sinks = q.new_zeros(q.shape[2]) if sinks is None else sinks.flatten()
    return bandattn.attention(q, k, v, scale=sm_scale, sinks=sinks, mask=seen).flatten(2).bfloat16()


def chunk_ignores_left_padding(q, k, v, **options):
    """Chunks are counted from slot 0, not from the first key after the left padding."""
    simple = k.ndim == 4 and all(options.get(x) is None for x in ("block_table", "key_range"))
    if options.get("chunk") and options.get("kv_start") is not None and simple and q.ndim == 4:
        start = torch.as_tensor(options.pop("kv_start")).view(-1, 1).expand(q.shape[:2])
        options["key_range"] = torch.stack([start, torch.full_like(start, 2**30)], -1)
    return bandattn.attention(q, k, v, **options)


def sink_tokens_one_tile(q, k, v, **options):
    """Only the first tile of 16 keys is visited for the tokens that stay outside the window."""
    if options.get("sink_tokens"):
        options["sink_tokens"] = min(options["sink_tokens"], 16)
    return bandattn.attention(q, k, v, **options)


def padded_rows_in_backward(q, k, v, **options):
    """The backward pass ignores `q_len`, so rows of padding add to the gradients."""
    out = bandattn.attention(q, k, v, **options)
    if options.get("q_len") is None or q.ndim != 4 or options.get("return_lse"):
        return out
    lengths = torch.as_tensor(options["q_len"]).expand(len(q))
    if options.get("align") == "bottom_right":
        keys = options.get("kv_len")
        keys = torch.as_tensor(k.shape[1] if keys is None else keys)
        options = {**options, "align": None, "q_offset": keys - lengths}
    whole = bandattn.attention(q, k, v, **{**options, "q_len": None})
    return out.detach() + (whole - whole.detach()).nan_to_num()
