/* Operands as pairs of bf16 in 32-bit words, as both AMX and AVX512-BF16 take them. Such memory is
 * addressed as floats. */
#ifndef BA_CPU_PAIRS_AVX512_H
#define BA_CPU_PAIRS_AVX512_H

#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/common/dropout_mask.h"

enum { PAIR = 2 * VEC }; /* bf16 numbers in a vector */

/* Rounds two lines to bf16 and interleaves them, so that each word holds one number of each. */
INLINE vec interleave_lines(vec even, vec odd) {
    static const uint16_t in_turn[PAIR] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                           21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                           11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i both = __extension__(__m512i) _mm512_cvtne2ps_pbh(odd, even);
    return _mm512_castsi512_ps(
        _mm512_permutexvar_epi16(_mm512_maskz_loadu_epi16(~0U, in_turn), both));
}

/* The multiply_add of gemm_template.h, with VDPBF16PS. */
INLINE vec multiply_add_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, __extension__(__m512bh) a, __extension__(__m512bh) b);
}

/* The next n channels of row i from e on, or PAIR if there are more, times a factor. */
INLINE __m512i round_channels(const ba_rows *rows, int i, int e, int n, vec factor) {
    const vec low = cache_load(rows, i, e, n);
    const vec high = n > VEC ? cache_load(rows, i, e + VEC, n - VEC) : vec_splat(0);
    return __extension__(__m512i) _mm512_cvtne2ps_pbh(vec_mul(high, factor), vec_mul(low, factor));
}

/* The same for a key or value. Outside the step it is zero: its weight is 0, but 0 * NaN is not. */
INLINE __m512i load_channels(const ba_step *step, const ba_rows *rows, int j, int e, int n) {
    if (j < step->begin || j >= step->end) return _mm512_setzero_si512();
    if (rows->dtype != BANDATTN_BF16 || !rows_are_dense(rows))
        return round_channels(rows, j, e, n, vec_splat(1));
    return _mm512_maskz_loadu_epi16(n >= PAIR ? ~0U : (1U << n) - 1, row_at(rows, j, e));
}

/* A strip's Q^T has a line for each pair of channels. */
INLINE ptrdiff_t queries_offset(const ba_tile *tile, column c) {
    return (column_offset(c, tile->dim) - c.lane) / 2 + c.lane;
}

INLINE void store_pair_lines(vec *rows, column c, int d, float *to) {
    vec_transpose(rows);
    UNROLL
    for (int i = 0; i < VEC; i++)
        vec_store(to + (d / 2 + i) * c.width, rows[i]);
}

static __attribute__((unused)) void with_isa(pack_query_pairs)(const ba_tile *tile,
                                                               const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    const bool unchanged = q->dtype == BANDATTN_BF16 && tile->scoring.q_scale == 1;
    const int copied = unchanged ? dense_channels(q, tile->dim, PAIR) : 0;
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        float *to = (float *)packed + queries_offset(tile, c);
        for (int d = 0; d < copied; d += PAIR) {
            vec v[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++)
                v[i] = vec_load(dense_row_at(q, row + i, d, BANDATTN_BF16));
            store_pair_lines(v, c, d, to);
        }
        for (int d = copied; d < tile->dim; d += PAIR) {
            vec v[VEC];
            for (int i = 0; i < VEC; i++)
                v[i] = _mm512_castsi512_ps(round_channels(q, row + i, d, tile->dim - d, factor));
            store_pair_lines(v, c, d, to);
        }
    }
}

/* Rounds two weights to bf16 and interleaves them in each lane. Integer operations are faster
 * than the conversion. They may lose a NaN, which the row's sum keeps. */
INLINE vec interleave_weights(vec even, vec odd) {
    const __m512i half = _mm512_set1_epi32(0x8000);
    const __m512i low = _mm512_add_epi32(_mm512_castps_si512(even), half);
    const __m512i high = _mm512_add_epi32(_mm512_castps_si512(odd), half);
    const __m512i upper_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return _mm512_castsi512_ps(
        _mm512_mask_shuffle_epi8(high, 0x3333333333333333, low, upper_halves));
}

/* A column's dot products become P^T in place, with a line for each pair of the keys in `all`,
 * which is aligned to BA_WEIGHT_SUMS. Returns the rescale factor for the accumulator. */
static __attribute__((unused)) vec with_isa(softmax_column)(const ba_tile *tile,
                                                            const ba_step *step, column c,
                                                            index_range keys, index_range all,
                                                            const float *bias, float *scores) {
    vec rescale, sum[BA_WEIGHT_SUMS] = {0};
    const vec row_max = update_row_max(tile, step, c, keys, bias, scores, &rescale);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    fill_padding(c, keys, all, scores, -INFINITY);
    float room[BA_MAX_BLOCK * VEC];
    const float *keep = dropout_mask_of(step, c, all, room);
    for (int j = all.begin; j < all.end; j += BA_WEIGHT_SUMS) {
        vec weight[BA_WEIGHT_SUMS];
        UNROLL
        for (int i = 0; i < BA_WEIGHT_SUMS; i++) {
            weight[i] = weight_of(vec_load(scores + (j + i) * c.width), row_max, to_log2);
            sum[i] = vec_add(sum[i], weight[i]);
            weight[i] = after_dropout(weight[i], keep, j + i);
        }
        vec_store(scores + j / 2 * c.width, interleave_weights(weight[0], weight[1]));
        vec_store(scores + (j / 2 + 1) * c.width, interleave_weights(weight[2], weight[3]));
    }
    update_row_sum(step, c, rescale, total_of_sums(sum));
    return rescale;
}

#endif
