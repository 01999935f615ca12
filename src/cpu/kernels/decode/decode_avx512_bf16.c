/* The decode kernel with VDPBF16PS. K is transposed as pairs of channels, and V is interleaved as
 * pairs of keys. */
#define PER_WORD 2
#define DIRECT_TYPES(X) X(bf16, BANDATTN_BF16, )
#include "cpu/kernels/decode/decode_template.h"

#include "cpu/kernels/simd/pairs_avx512.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return multiply_add_pairs(a, b, c); }

INLINE vec load_words(const ba_rows *rows, int row, int e, int n, vec factor) {
    return _mm512_castsi512_ps(round_channels(rows, row, e, n, factor));
}

INLINE void pack_words(const ba_rows *rows, int keys, int e, int n, float *panel,
                       ptrdiff_t stride) {
    for (int key = 0; key < keys; key++)
        for (int d = 0; d < n; d += PAIR)
            vec_store(panel + key * stride + d / 2,
                      load_words(rows, key, e + d, n - d, vec_splat(1)));
}

INLINE int32_t direct_type(const ba_rows *rows) {
    return rows->dtype == BANDATTN_BF16 && rows_are_dense(rows) ? BANDATTN_BF16 : 0;
}

INLINE vec load_key(const ba_rows *k, int key, int e, int n, int32_t type) {
    const char *p = dense_row_at(k, key, e, type);
    return n < PAIR ? _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1U << n) - 1, p)) : vec_load(p);
}

/* Unpacking works within 128 bits, so x[0] gets the channels 0-3, 8-11, 16-19 and 24-27. */
INLINE void load_values(const ba_rows *v, int key, int e, vec *x, int32_t type) {
    const __m512i even = _mm512_castps_si512(vec_load(dense_row_at(v, key, e, type)));
    const __m512i odd = _mm512_castps_si512(vec_load(dense_row_at(v, key + 1, e, type)));
    x[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(even, odd));
    x[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(even, odd));
}

INLINE void order_channels(vec *x, int32_t v_dtype) {
    const vec low = _mm512_shuffle_f32x4(x[0], x[1], 0x44),
              high = _mm512_shuffle_f32x4(x[0], x[1], 0xee);
    x[0] = _mm512_shuffle_f32x4(low, low, 0xd8);
    x[1] = _mm512_shuffle_f32x4(high, high, 0xd8);
    (void)v_dtype;
}

/* The shuffles work within 128 bits too, and the permutation puts their words back in order. */
INLINE void pack_weights(float *weights, index_range keys) {
    for (int j = keys.begin; j < keys.end; j += PAIR) {
        const vec a = vec_load(weights + j), b = vec_load(weights + j + VEC);
        const vec words =
            interleave_weights(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd));
        static const uint16_t in_order[PAIR] = {0,  1,  2,  3,  8,  9,  10, 11, 16, 17, 18,
                                                19, 24, 25, 26, 27, 4,  5,  6,  7,  12, 13,
                                                14, 15, 20, 21, 22, 23, 28, 29, 30, 31};
        vec_store(weights + j / 2,
                  _mm512_castsi512_ps(_mm512_permutexvar_epi16(
                      _mm512_maskz_loadu_epi16(~0U, in_order), _mm512_castps_si512(words))));
    }
}

const ba_kernel ba_decode_avx512_bf16 = {DECODE_KERNEL};
