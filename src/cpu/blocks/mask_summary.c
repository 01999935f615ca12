#include "cpu/blocks/mask_summary.h"

enum { MAX_STORED = 1 << 18 }; /* 6 MiB */

/* Threads that summarise a row at the same time store the same words. `keys` is stored last: it
 * holds lo << 32 | hi, or UNKNOWN. */
struct ba_stored_summary {
    _Atomic uint64_t keys, visible, irregular;
};

#define UNKNOWN UINT64_MAX

/* A mask that is summarised has a row for each token or for each head, and never for both. Returns
 * the number of the row of query i and query head h. */
static int64_t row_number(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h) {
    if (!p->mask.stride[2]) return p->mask.stride[1] ? seq->index * p->heads + h : seq->index;
    return (p->packed_queries ? seq->q_first : seq->index * p->queries.size) + i;
}

ba_mask_summaries ba_take_mask_summaries(ba_arena *arena, const ba_problem *p) {
    const int64_t rows = ba_size_product(p->batch, ba_max(p->queries.size, p->heads));
    const int64_t capacity = ba_min(rows, MAX_STORED);
    return (ba_mask_summaries){ba_take(arena, capacity, sizeof(struct ba_stored_summary)),
                               capacity};
}

void ba_clear_mask_summaries(const ba_mask_summaries *summaries, const ba_problem *p) {
    if (!ba_summarises_mask(p)) return;
    const ba_sequence past_the_last = {.index = p->batch, .q_first = p->queries.size};
    for (int64_t n = ba_min(row_number(p, &past_the_last, 0, 0), summaries->capacity); n--;)
        atomic_init(&summaries->stored[n].keys, UNKNOWN);
}

/* Adds keys that come after all those so far. The first and the last of them are visible. */
static void add_keys(ba_mask_summary *s, const ba_sequence *seq, ba_range keys, bool all_neutral) {
    const uint64_t segments = ba_segments_of(seq, keys);
    if (!s->visible)
        s->keys.lo = keys.lo;
    else if (s->keys.hi < keys.lo)
        s->irregular |= ba_segments_of(seq, (ba_range){s->keys.hi, keys.lo});
    s->keys.hi = keys.hi;
    s->visible |= segments;
    if (!all_neutral) s->irregular |= segments;
}

/* `keys` lie in one segment, and `at` is the mask's element for the first. */
static void add_segment(ba_mask_summary *s, const ba_view *mask, const ba_sequence *seq,
                        const char *at, ba_range keys) {
    if (ba_mask_is_uniform(mask, at, keys.hi - keys.lo)) {
        const double x = ba_load_real(at, mask->dtype);
        if (x != -INFINITY) add_keys(s, seq, keys, x == 0);
        return;
    }
    for (int64_t j = keys.lo; j < keys.hi; j += BA_WORD_BITS) {
        const ba_mask_bits bits = ba_read_mask_bits(mask, at + (j - keys.lo) * mask->stride[3],
                                                    (int)ba_min(BA_WORD_BITS, keys.hi - j));
        if (!bits.visible) continue;
        const int begin = ba_lowest_bit(bits.visible), end = ba_end_of_bits(bits.visible);
        add_keys(s, seq, (ba_range){j + begin, j + end}, bits.neutral == ba_bit_range(begin, end));
    }
}

/* Reads only the elements that the band leaves visible. */
static ba_mask_summary summarise(const ba_problem *p, const ba_sequence *seq, int64_t i,
                                 int64_t h) {
    const int64_t segment_keys = INT64_C(1) << ba_segment_shift(seq);
    ba_mask_summary s = {{0, 0}, 0, 0};
    for (int part = 0; part < BA_PARTS; part++) {
        const ba_range keys = p->mask.stride[2] ? ba_band_keys(&p->band, seq, part, i)
                                                : ba_band_span(&p->band, seq, part, 0, seq->q_len);
        for (int64_t j = keys.lo, end; j < keys.hi; j = end) {
            const int64_t column = j - seq->kv_origin;
            end = ba_min(j + segment_keys - (column & (segment_keys - 1)), keys.hi);
            add_segment(&s, &p->mask, seq, ba_mask_at(&p->mask, seq, i, h, j), (ba_range){j, end});
        }
    }
    return s;
}

static ba_mask_summary summary_of_row(const ba_mask_summaries *summaries, const ba_problem *p,
                                      const ba_sequence *seq, int64_t i, int64_t h) {
    const int64_t n = row_number(p, seq, i, h);
    if (n >= summaries->capacity) return summarise(p, seq, i, h);
    struct ba_stored_summary *stored = &summaries->stored[n];
    const uint64_t keys = atomic_load_explicit(&stored->keys, memory_order_acquire);
    if (keys != UNKNOWN)
        return (ba_mask_summary){{(int64_t)(keys >> 32), (uint32_t)keys},
                                 atomic_load_explicit(&stored->visible, memory_order_relaxed),
                                 atomic_load_explicit(&stored->irregular, memory_order_relaxed)};
    const ba_mask_summary s = summarise(p, seq, i, h);
    atomic_store_explicit(&stored->visible, s.visible, memory_order_relaxed);
    atomic_store_explicit(&stored->irregular, s.irregular, memory_order_relaxed);
    atomic_store_explicit(&stored->keys, (uint64_t)s.keys.lo << 32 | (uint64_t)s.keys.hi,
                          memory_order_release);
    return s;
}

/* The segments of the keys that lie in `all` but not in `own`, which is a part of it. */
static uint64_t segments_outside(const ba_sequence *seq, ba_range own, ba_range all) {
    if (!ba_range_size(own)) return ba_range_size(all) ? ba_segments_of(seq, all) : 0;
    return (all.lo < own.lo ? ba_segments_of(seq, (ba_range){all.lo, own.lo}) : 0) |
           (own.hi < all.hi ? ba_segments_of(seq, (ba_range){own.hi, all.hi}) : 0);
}

ba_mask_summary ba_mask_summary_of(const ba_mask_summaries *summaries, const ba_problem *p,
                                   const ba_sequence *seq, int64_t i, ba_range heads) {
    ba_mask_summary s = summary_of_row(summaries, p, seq, i, heads.lo);
    for (int64_t h = heads.lo + 1; p->mask.stride[1] && h < heads.hi; h++) {
        const ba_mask_summary next = summary_of_row(summaries, p, seq, i, h);
        const ba_range keys = ba_range_union(s.keys, next.keys);
        s.irregular |= next.irregular | segments_outside(seq, s.keys, keys) |
                       segments_outside(seq, next.keys, keys);
        s.visible |= next.visible;
        s.keys = keys;
    }
    return s;
}
