/* Stores the AMX prefill kernel's output. Beside its products, the general way of strip.h would
 * take up to a fifth of a call's time. */
#ifndef BA_CPU_AMX_OUTPUT_H
#define BA_CPU_AMX_OUTPUT_H

#include "cpu/kernels/simd/pairs_avx512.h"

/* A row's sum, ready to divide by. A huge sink logit makes it infinite, and the quotient 0. */
typedef struct divisor {
    vec reciprocal, negated;
} divisor;

INLINE divisor divisor_of(vec sum) {
    const vec zero = vec_splat(0);
    return (divisor){vec_div(vec_splat(1), sum),
                     vec_if_less(sum, vec_splat(INFINITY), vec_sub(zero, sum), zero)};
}

/* Markstein's correction gives the division's result at several times its rate, and -0 as +0. */
INLINE vec divide(vec x, divisor by) {
    const vec estimate = vec_mul(x, by.reciprocal);
    return vec_fma(vec_fma(estimate, by.negated, x), by.reciprocal, estimate);
}

/* Rounding to bf16 first halves the transposition. Returns the flags of flag_non_finite. */
INLINE vec store_pairs(const ba_rows *out, int row, int e, const float *acc, divisor sum) {
    vec words[VEC], flags = vec_splat(0);
    UNROLL
    for (int i = 0; i < VEC; i++, acc += PAIR) {
        const vec even = vec_load(acc), odd = vec_load(acc + VEC);
        flags = flag_non_finite(vec_add(even, odd), flags);
        words[i] = interleave_lines(divide(even, sum), divide(odd, sum));
    }
    vec_transpose(words);
    UNROLL
    for (int i = 0; i < VEC; i++)
        if (out->at[row + i]) vec_store(row_at(out, row + i, e), words[i]);
    return flags;
}

static bool with_isa(store_output)(const ba_tile *tile, const ba_state *state,
                                   const ba_rows *given) {
    const ba_rows out = *given;
    const int rows = tile->rows, v_dim = tile->v_dim;
    if (dense_type(&out) != BANDATTN_BF16) return with_isa(store_strips)(tile, state, given);
    vec flags = vec_splat(0);
    for (int row = 0; row < rows; row += VEC) {
        const column c = {row, 0, VEC};
        const float *acc = state->acc + column_offset(c, v_dim);
        const vec sum = vec_load(state->sum + row);
        const divisor by = divisor_of(sum);
        int e = 0;
        for (; e + PAIR <= v_dim; e += PAIR)
            flags = vec_add(flags, store_pairs(&out, row, e, acc + e * c.width, by));
        for (; e < v_dim; e += VEC)
            flags = vec_add(flags, store_square(&out, c, e, v_dim - e, acc, sum));
    }
    return none_flagged(flags);
}

#endif
