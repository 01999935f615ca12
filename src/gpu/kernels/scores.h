/* The arithmetic between the matrix products, one score at a time: score modification, the
 * exponential, dropout and the score's gradient. core/scoring.h explains the units. */
#ifndef BA_GPU_SCORES_H
#define BA_GPU_SCORES_H

#include "gpu/kernels/sequence.h"

namespace ba {

/* What score modification needs to know about one row. Keys are counted from some `first_key`. */
struct score_mod {
    const char *mask;      /* the row of the mask, at that key; NULL without a mask */
    float slope, position; /* the ALiBi slope, and the query's position relative to that key */
};

GPU_FN score_mod score_mod_of(const kernel_params &params, const ba_sequence &seq, query q,
                              int64_t first_key) {
    const ba_problem &p = params.p;
    score_mod mod = {nullptr, 0, (float)(seq.q_offset + q.i - first_key)};
    if (p.mask.dtype) mod.mask = ba_mask_at(&p.mask, &seq, q.i, q.head, first_key);
    if (p.slopes.dtype)
        mod.slope = (float)ba_real_at(&p.slopes, seq.index, q.head) * params.scoring.bias_scale;
    return mod;
}

/* Turns a dot product into a score: scale, softcap, ALiBi, then the mask. The key must be visible.
 * If there is a softcap, `cap_derivative` receives its derivative. */
GPU_FN float modify_score(const kernel_params &params, const score_mod &mod, float dot, int key,
                          float &cap_derivative) {
    dot *= params.scoring.q_scale;
    float x = dot * params.scoring.dot_scale;
    if (params.scoring.cap_scale > 0) {
        const float z = dot * params.scoring.cap_scale, t = tanhf(z);
        /* For a tiny z, tanh is the identity, and x is kept because z may have underflowed. */
        if (fabsf(z) > 0x1p-12f) x = t * params.cap;
        cap_derivative = 1 - t * t;
    }
    x = fmaf(-mod.slope, fabsf(mod.position - (float)key), x);
    if (!mod.mask) return x;
    const float bias = load_channel(params.p.mask, mod.mask, key);
    return bias == -INFINITY ? bias : fmaf(bias, params.scoring.bias_scale, x);
}

GPU_FN float modify_score(const kernel_params &params, const score_mod &mod, float dot, int key) {
    float unused;
    return modify_score(params, mod, dot, key, unused);
}

/* exp(score - row_max). Until a row has seen a key its maximum is -inf, and the clamp keeps
 * -inf - -inf from giving NaN. */
GPU_FN float softmax_weight(const kernel_params &params, float score, float row_max) {
    return fast_exp2((score - fmaxf(row_max, -FLT_MAX)) * params.scoring.to_log2);
}

/* The normalised weight P, recomputed for the backward pass. It is clamped to 1, because the LSE
 * may come from a kernel that rounded its scores differently. */
GPU_FN float recompute_weight(const kernel_params &params, float score, const row_stats &row) {
    const float power = fmaf(score - row.max, params.scoring.to_log2, row.shift);
    return fast_exp2(power > 0 ? 0 : power);
}

/* Dropout's 1 / (1 - p), or 1 without dropout. */
GPU_FN float keep_scale(const kernel_params &params) {
    return params.p.dropout.on ? (float)params.p.dropout.keep_scale : 1;
}

/* dS = P (dP factor - delta), where `factor` is keep_scale, or 0 for a dropped key. A key of
 * weight 0 gets a gradient of 0 even if its value holds NaN. */
GPU_FN float score_gradient(float weight, float d_weight, float factor, const row_stats &row) {
    return weight == 0 ? 0 : weight * fmaf(d_weight, factor, -row.delta);
}

/* Generates the dropout mask: bit n is set if the key at position first_key + n is kept, for
 * n < count <= 64. Several workers may each generate a part, and OR their results. */
GPU_FN uint64_t dropout_mask(const kernel_params &params, const ba_sequence &seq, query q,
                             int64_t first_key, int count, int worker = 0, int workers = 1) {
    uint64_t mask = 0;
    NO_UNROLL
    for (int n = worker * BA_KEYS_PER_COUNTER - (int)(first_key % BA_KEYS_PER_COUNTER); n < count;
         n += workers * BA_KEYS_PER_COUNTER) {
        uint32_t words[4];
        ba_dropout_words(&params.p.dropout, (uint32_t)seq.index, (uint32_t)q.head,
                         (uint32_t)(seq.q_offset + q.i), (uint32_t)(first_key + n), words);
        uint64_t bits = 0;
        UNROLL
        for (uint32_t key = 0; key < BA_KEYS_PER_COUNTER; key++)
            bits |= (uint64_t)ba_keeps(&params.p.dropout, words[ba_word_of_key(key)], key) << key;
        mask |= n < 0 ? bits >> -n : bits << n;
    }
    return mask;
}

/* The same, with the lanes of a fragment row as the workers. Each of them gets the whole mask. */
GPU_FN uint64_t row_dropout_mask(const kernel_params &params, const ba_sequence &seq, query q,
                                 int64_t first_key, int count) {
    const uint64_t own_bits =
        dropout_mask(params, seq, q, first_key, count, lane_in_row(), LANES_PER_ROW);
    const auto bit_or = [](uint32_t a, uint32_t b) { return a | b; };
    return (uint64_t)reduce_row((uint32_t)(own_bits >> 32), bit_or) << 32 |
           reduce_row((uint32_t)own_bits, bit_or);
}

/* What dropout multiplies one key's weight by. */
GPU_FN float dropout_factor(const kernel_params &params, const ba_sequence &seq, query q,
                            int64_t key) {
    return !params.p.dropout.on || dropout_mask(params, seq, q, key, 1) & 1 ? keep_scale(params)
                                                                            : 0;
}

/* Returns 1 / the softmax denominator, which includes the sink logit, and may write the LSE. */
GPU_FN float finalize_row(const kernel_params &params, const ba_sequence &seq, query q,
                          float row_max, float row_sum, bool writes_lse) {
    const ba_view &to = params.p.lse;
    const bool writes = writes_lse && to.dtype;
    const ba_final_row row = ba_finalize_row(&params.scoring, row_max, row_sum,
                                             ba_sink_logit(&params.p.sinks, q.head), writes);
    if (writes) store_lse(lse_at(to, seq, q), to.dtype, row.lse);
    return 1 / row.denominator;
}

} // namespace ba

#endif
