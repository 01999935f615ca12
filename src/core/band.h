/* The band: from a description of the mask to ranges of keys. Every kernel goes through here. */
#ifndef BA_CORE_BAND_H
#define BA_CORE_BAND_H

#include "core/view.h"

/* A bound so large that it hides nothing, and so small that adding a position cannot overflow. */
#define BA_UNBOUNDED (INT64_C(1) << 40)

typedef struct ba_band {
    int64_t left, right;
    int64_t sink_tokens; /* 0 if `left` is unbounded */
    int64_t chunk;       /* 0: none */
    ba_view key_range;   /* (B, Sq, 2) */
} ba_band;

/* One sequence, with every default and the alignment resolved. */
typedef struct ba_sequence {
    int64_t index;
    int64_t q_first, q_size;   /* its entries on the token axis of q */
    int64_t kv_first, kv_size; /* its slots in the KV cache */
    int64_t q_offset, q_len;
    int64_t kv_start, kv_len, kv_origin;
} ba_sequence;

/* The positions lo <= j < hi. It is empty if lo >= hi. */
typedef struct ba_range {
    int64_t lo, hi;
} ba_range;

/* The keys fall into two parts, which meet at kv_start + sink_tokens. In each part a query sees a
 * single range, so kernels know nothing of sink tokens and never read the gap behind them. */
enum { BA_SINK_PART, BA_MAIN_PART, BA_PARTS };

BA_INLINE int64_t ba_range_size(ba_range r) { return ba_max(r.hi - r.lo, 0); }

BA_INLINE ba_range ba_intersect(ba_range a, ba_range b) {
    const ba_range r = {ba_max(a.lo, b.lo), ba_min(a.hi, b.hi)};
    return r;
}

/* The smallest range that covers both. */
BA_INLINE ba_range ba_range_union(ba_range a, ba_range b) {
    const ba_range r = {ba_min(a.lo, b.lo), ba_max(a.hi, b.hi)};
    return !ba_range_size(a) ? b : !ba_range_size(b) ? a : r;
}

/* Where the chunk of position p begins. Before kv_start there is none, and the result is at most p.
 * Positions fit in 32 bits, and on a GPU a wider division takes a hundred instructions. */
BA_INLINE int64_t ba_chunk_start(const ba_band *band, const ba_sequence *seq, int64_t p) {
    return p - (uint32_t)(p - seq->kv_start) % (uint32_t)ba_min(band->chunk, UINT32_MAX);
}

/* The smallest range that covers what the queries begin <= i < end see of a part, before key_range
 * is applied. Both ends of a query's range grow with its position, so some query sees each key
 * inside, and all of them are safe to read. */
BA_INLINE ba_range ba_band_span(const ba_band *band, const ba_sequence *seq, int part,
                                int64_t begin, int64_t end) {
    const int64_t p0 = seq->q_offset + begin, p1 = seq->q_offset + end - 1;
    const int64_t cut = seq->kv_start + band->sink_tokens;
    ba_range r = {ba_max(seq->kv_start, seq->kv_origin), ba_min(seq->kv_len, p1 + band->right + 1)};
    if (part == BA_SINK_PART)
        r.hi = ba_min(r.hi, cut);
    else
        r.lo = ba_max(r.lo, ba_max(cut, p0 - band->left));
    if (band->chunk) {
        const int64_t chunk_end = ba_chunk_start(band, seq, p1) + band->chunk;
        r.lo = ba_max(r.lo, ba_chunk_start(band, seq, p0));
        r.hi = ba_min(r.hi, p1 < seq->kv_start ? seq->kv_start : chunk_end);
    }
    return r;
}

/* Exactly what query i < q_len sees of a part. */
BA_INLINE ba_range ba_band_keys(const ba_band *band, const ba_sequence *seq, int part, int64_t i) {
    const ba_range keys = ba_band_span(band, seq, part, i, i + 1);
    if (!band->key_range.dtype) return keys;
    const ba_range own = {
        ba_min(ba_index_at(&band->key_range, seq->index, seq->q_first + i, 0), BA_UNBOUNDED),
        ba_max(ba_index_at(&band->key_range, seq->index, seq->q_first + i, 1), -BA_UNBOUNDED),
    };
    return ba_intersect(keys, own);
}

#endif
