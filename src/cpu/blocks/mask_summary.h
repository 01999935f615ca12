/* Summaries of the rows of a dense mask that the heads or the queries share.
 *
 * Most masks only spell out a range of keys for each query. A summary recovers that range, and the
 * block iterator then treats it as it treats the band. Any row is summarised by the first task that
 * needs it, and the other tasks find the summary in the workspace. */
#ifndef BA_CPU_MASK_SUMMARY_H
#define BA_CPU_MASK_SUMMARY_H

#include <stdatomic.h>

#include "core/problem.h"
#include "cpu/blocks/mask_bits.h"
#include "runtime/arena.h"

/* A sequence's keys are divided into at most 64 segments, and each has a bit in the two words. */
typedef struct ba_mask_summary {
    ba_range keys;      /* from the first visible key to the last */
    uint64_t visible;   /* segments with a visible key */
    uint64_t irregular; /* segments in which a key inside `keys` is hidden or has a bias */
} ba_mask_summary;

/* A segment has 2^shift keys, counted from kv_origin. */
static inline int ba_segment_shift(const ba_sequence *seq) {
    const int64_t last_key = ba_max(seq->kv_len - seq->kv_origin - 1, 1);
    return (int)ba_max(ba_end_of_bits((uint64_t)last_key) - 6, 6);
}

/* The segments that a nonempty range of positions touches. */
static inline uint64_t ba_segments_of(const ba_sequence *seq, ba_range keys) {
    const int shift = ba_segment_shift(seq);
    return ba_bit_range((keys.lo - seq->kv_origin) >> shift,
                        ((keys.hi - 1 - seq->kv_origin) >> shift) + 1);
}

/* A mask whose rows are each used once is read block by block, and so is one beside key_blocks,
 * which needs only a small part of it. */
static inline bool ba_summarises_mask(const ba_problem *p) {
    const bool shared = !p->mask.stride[1] || (!p->mask.stride[2] && p->queries.size > 1);
    return p->mask.dtype && shared && !p->key_blocks.given;
}

/* The summaries of one call. Rows past `capacity` are summarised again by each task. */
typedef struct ba_mask_summaries {
    struct ba_stored_summary *stored;
    int64_t capacity;
} ba_mask_summaries;

/* Reads only the problem's sizes, so that a workspace serves calls with and without a mask. */
ba_mask_summaries ba_take_mask_summaries(ba_arena *arena, const ba_problem *p);

void ba_clear_mask_summaries(const ba_mask_summaries *summaries, const ba_problem *p);

/* The summary for query i < q_len over some query heads, where ba_summarises_mask. A key on which
 * the heads disagree is irregular. Any thread may ask at any time. */
ba_mask_summary ba_mask_summary_of(const ba_mask_summaries *summaries, const ba_problem *p,
                                   const ba_sequence *seq, int64_t i, ba_range heads);

#endif
