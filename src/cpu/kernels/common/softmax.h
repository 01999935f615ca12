/* Score modification and the online softmax, lane by lane, for kernels of any layout. */
#ifndef BA_CPU_SOFTMAX_H
#define BA_CPU_SOFTMAX_H

#include "cpu/kernels/common/rows.h"

/* 2^x for x <= 0, within 2e-7. It is exactly 1 at 0, exactly 0 from -126.5 down, and keeps NaN.
 * Kernels that round their weights to bf16 need that accuracy too, since the LSE is not rounded. */
#ifndef VEC_HAS_EXP2
INLINE vec vec_exp2(vec x) {
    /* The sum rounds x to an integer and leaves it, with the exponent's bias, in the low bits. */
    const vec magic = vec_splat(0x1.8p23f + 127);
    x = vec_max(vec_splat(-127), x);
    const vec rounded = vec_add(x, magic), f = vec_sub(x, vec_sub(rounded, magic));
    /* Minimax on [-1/2, 1/2]. */
    vec y = vec_fma(vec_splat(0.00132647331f), f, vec_splat(0.00967151485f));
    y = vec_fma(y, f, vec_splat(0.0555073358f));
    y = vec_fma(y, f, vec_splat(0.240222424f));
    y = vec_fma(y, f, vec_splat(0.693147004f));
    y = vec_fma(y, f, vec_splat(1));
    return vec_mul(y, vec_shift_to_exponent(rounded));
}
#endif

/* tanh(z) / z for |z| <= BA_TANH_LIMIT, as a minimax ratio of two quartics in z^2. Leaving the
 * factor z to the caller keeps small scores whole under a huge cap. */
INLINE vec vec_tanh_ratio(vec z) {
    const vec u = vec_mul(z, z), one = vec_splat(1);
    vec p = vec_fma(vec_splat(1.34198279e-08f), u, vec_splat(2.06612676e-05f));
    vec q = vec_fma(vec_splat(7.80473215e-07f), u, vec_splat(0.000329103874f));
    p = vec_fma(p, u, vec_splat(0.00349899638f));
    q = vec_fma(q, u, vec_splat(0.0258902069f));
    p = vec_fma(p, u, vec_splat(0.133839801f));
    q = vec_fma(q, u, vec_splat(0.46717301f));
    return vec_div(vec_fma(p, u, one), vec_fma(q, u, one));
}

/* Whether dot products need more than the band to become scores. With a float mask they are scaled
 * even in the blocks that run without it. */
INLINE bool modifies_scores(const ba_tile *tile, const ba_step *step) {
    return tile->scoring.cap_scale > 0 || tile->scoring.dot_scale != 1 || step->mask.at ||
           step->slopes;
}

INLINE vec clamped_to_cap(const ba_scoring *scoring, vec dot) {
    return vec_min(vec_splat(scoring->cap_limit), vec_max(vec_splat(-scoring->cap_limit), dot));
}

INLINE vec score_of_dot(const ba_scoring *scoring, vec dot) {
    if (scoring->cap_scale == 0) return vec_mul(dot, vec_splat(scoring->dot_scale));
    dot = clamped_to_cap(scoring, dot);
    return vec_mul(vec_mul(dot, vec_splat(scoring->dot_scale)),
                   vec_tanh_ratio(vec_mul(dot, vec_splat(scoring->cap_scale))));
}

/* The softcap's derivative, 1 - tanh^2. Beside score_of_dot, the compiler computes tanh once. */
INLINE vec cap_slope_at(const ba_scoring *scoring, vec dot) {
    const vec z = vec_mul(clamped_to_cap(scoring, dot), vec_splat(scoring->cap_scale));
    const vec t = vec_mul(z, vec_tanh_ratio(z));
    return vec_if_less(vec_abs(dot), vec_splat(scoring->cap_limit),
                       vec_sub(vec_splat(1), vec_mul(t, t)), vec_splat(0));
}

INLINE vec score_with_alibi(vec score, vec slope, vec position, vec key) {
    return vec_sub(score, vec_mul(slope, vec_abs(vec_sub(position, key))));
}

/* A bias of -inf hides a key even if its score is NaN. */
INLINE vec score_with_bias(vec score, vec bias, vec bias_scale) {
    return vec_if_less(bias, vec_splat(-FLT_MAX), bias, vec_fma(bias, bias_scale, score));
}

INLINE vec score_in_band(vec score, vec key, vec lo, vec hi) {
    const vec hidden = vec_splat(-INFINITY);
    return vec_if_less(key, lo, hidden, vec_if_less(key, hi, score, hidden));
}

/* What to subtract from a row's scores. While a row has seen nothing, its maximum is -inf, and
 * -inf - -inf would be NaN. */
INLINE vec finite_max(vec max) { return vec_max(vec_splat(-FLT_MAX), max); }

INLINE vec weight_of(vec score, vec row_max, vec to_log2) {
    return vec_exp2(vec_mul(vec_sub(score, row_max), to_log2));
}

/* Merges the maximum and the sum of VEC rows, and gives the rescale factor for each accumulator. */
INLINE void merge_max_and_sum(const ba_tile *tile, const ba_state *into, const ba_state *from,
                              int row, vec *own, vec *other) {
    const vec a = vec_load(into->max + row), b = vec_load(from->max + row);
    const vec max = vec_max(a, b), to_log2 = vec_splat(tile->scoring.to_log2);
    *own = weight_of(a, finite_max(max), to_log2);
    *other = weight_of(b, finite_max(max), to_log2);
    vec_store(into->max + row, max);
    vec_store(into->sum + row,
              vec_fma(vec_load(into->sum + row), *own, vec_mul(vec_load(from->sum + row), *other)));
}

/* `flags` starts as 0, and a lane of it becomes NaN with the first x that is not finite. */
INLINE vec flag_non_finite(vec x, vec flags) { return vec_fma(x, vec_splat(0), flags); }

INLINE bool none_flagged(vec flags) { return vec_reduce_add(flags) == 0; }

/* Adding 0 turns -0 into +0. Otherwise the sign would depend on how many empty states were merged.
 */
INLINE vec normalize(vec out, vec sum) { return vec_add(vec_div(out, sum), vec_splat(0)); }

#endif
