/* One checked call, as the API hands it to a back end. */
#ifndef BA_CORE_PROBLEM_H
#define BA_CORE_PROBLEM_H

#include "core/band.h"

typedef struct ba_per_seq {
    bool given;
    int64_t all;
    ba_view each; /* (B) */
} ba_per_seq;

typedef struct ba_problem {
    int64_t batch, q_size, kv_size; /* B, Sq, Sk */
    int64_t heads, kv_heads, group; /* H, Hk, H / Hk */
    int32_t dim, v_dim;
    int32_t compute;

    ba_view q, k, v, out; /* (B, token or slot, head, channel) */
    ba_view lse;          /* (B, H, Sq) */
    ba_view mask;         /* (B, H, Sq, Sk) */
    ba_view slopes;       /* (B, H) */
    ba_view sinks;        /* (H) */
    double scale, softcap;

    ba_band band;
    bool bottom_right;
    ba_per_seq q_offset, q_len, kv_start, kv_len, kv_origin;
} ba_problem;

BA_INLINE int64_t ba_per_seq_at(const ba_per_seq *values, int64_t b, int64_t fallback) {
    if (!values->given) return fallback;
    return values->each.dtype ? ba_index_at(&values->each, b, 0, 0) : values->all;
}

BA_INLINE ba_sequence ba_sequence_at(const ba_problem *p, int64_t b) {
    ba_sequence seq;
    seq.index = b;
    seq.q_len = ba_per_seq_at(&p->q_len, b, p->q_size);
    seq.kv_origin = ba_per_seq_at(&p->kv_origin, b, 0);
    seq.kv_start = ba_per_seq_at(&p->kv_start, b, 0);
    seq.kv_len = ba_per_seq_at(&p->kv_len, b, seq.kv_origin + p->kv_size);
    seq.q_offset = ba_per_seq_at(&p->q_offset, b, p->bottom_right ? seq.kv_len - seq.q_len : 0);
    return seq;
}

/* A head without a sink has one of weight zero. */
BA_INLINE double ba_sink_logit(const ba_problem *p, int64_t head) {
    return p->sinks.dtype ? ba_real_at(&p->sinks, head, 0) : -INFINITY;
}

#endif
