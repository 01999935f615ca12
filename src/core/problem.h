/* One checked attention call, as the API hands it to a back end. */
#ifndef BA_CORE_PROBLEM_H
#define BA_CORE_PROBLEM_H

#include "core/dropout.h"
#include "core/key_blocks.h"
#include "core/kv.h"

typedef struct ba_problem {
    int64_t batch;
    int64_t heads, kv_heads, group; /* H, Hk, and the GQA group size H / Hk */
    int32_t dim, v_dim;
    int32_t compute;
    bool invariant;
    bool on_device;                   /* the host cannot read its tensors */
    bool packed_queries, packed_keys; /* known before any tensor is read */

    ba_tokens queries;
    ba_cache cache;
    ba_view q, k, v, out;     /* (B or page, token or slot, head, channel) */
    ba_view k_scale, v_scale; /* indexed like k and v */
    ba_view lse;              /* (B, H, token) */
    ba_view mask;             /* (B, H, token, j - kv_origin) */
    int64_t mask_keys;        /* on its last axis */
    ba_view mask_scale;       /* (H) */
    ba_view slopes;           /* (B, H) */
    ba_view sinks;            /* (H) */
    double scale, softcap;
    ba_dropout dropout;
    ba_view dropout_mask; /* indexed like the mask, if the caller drew it */

    ba_band band;
    ba_key_blocks key_blocks;
    bool bottom_right;
    ba_per_seq q_offset, q_len, kv_start, kv_len, kv_origin;

    int32_t (*should_stop)(void *user);
    void *user;
} ba_problem;

/* The element of the mask, or of its gradient, for query i, query head h and position j. */
BA_INLINE char *ba_mask_at(const ba_view *mask, const ba_sequence *seq, int64_t i, int64_t h,
                           int64_t j) {
    return ba_at(mask, seq->index, h, seq->q_first + i, j - seq->kv_origin);
}

/* Packed tokens past the last sequence count as one more sequence, which is all padding. */
BA_INLINE int64_t ba_sequence_count(const ba_problem *p) {
    return p->batch + (p->queries.starts.dtype != 0);
}

BA_INLINE ba_sequence ba_sequence_at(const ba_problem *p, int64_t b) {
    ba_sequence seq = BA_ZEROS;
    seq.index = b;
    if (b == p->batch) {
        seq.q_first = ba_index_at(&p->queries.starts, b, 0, 0);
        seq.q_size = p->queries.size - seq.q_first;
        return seq;
    }
    const ba_range queries = ba_tokens_of(&p->queries, b), slots = ba_tokens_of(&p->cache.slots, b);
    seq.q_first = queries.lo;
    seq.q_size = queries.hi - queries.lo;
    seq.kv_first = slots.lo;
    seq.kv_size = slots.hi - slots.lo;
    seq.q_len = ba_per_seq_at(&p->q_len, b, seq.q_size);
    seq.kv_origin = ba_per_seq_at(&p->kv_origin, b, 0);
    seq.kv_start = ba_per_seq_at(&p->kv_start, b, 0);
    seq.kv_len = ba_per_seq_at(&p->kv_len, b, seq.kv_origin + seq.kv_size);
    seq.q_offset = ba_per_seq_at(&p->q_offset, b, p->bottom_right ? seq.kv_len - seq.q_len : 0);
    return seq;
}

#endif
