/* quads.h on x86. A vector of quads is split into its even and its odd codes as int16, once for all
 * rows. That takes as many products as two planes of bytes would on VNNI, with half the sums, and
 * it serves plain AVX2, whose product of bytes saturates. Quads of four keys hold them as 0, 2, 1,
 * 3, so that their factors need no shuffle. */
#ifndef BA_CPU_QUADS_X86_H
#define BA_CPU_QUADS_X86_H

#include "cpu/kernels/simd/words_x86.h"

enum { FACTOR_PEAK = 32766, QUAD_ROWS = VEC / 2 };

typedef __m256i block_codes;

INLINE block_codes load_bytes(const void *p) { return _mm256_loadu_si256(p); }

INLINE block_codes load_nibbles(const void *p) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(p));
    const __m256i moved = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
    return _mm256_and_si256(moved, _mm256_set1_epi8(15));
}

INLINE block_codes minus(block_codes x, int n) {
    return _mm256_sub_epi8(x, _mm256_set1_epi8((char)n));
}

INLINE block_codes looked_up(block_codes x, const int8_t *table) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                               x);
}

typedef struct quads {
    vec even, odd;
} quads;

typedef vec lane_sums;

INLINE lane_sums no_sums(void) { return vec_splat(0); }
INLINE vec floats_of(lane_sums s) { return vec_of_sums(s); }

INLINE lane_sums add_products(lane_sums s, quads x, const float *factors) {
    s = multiply_add_words(x.even, vec_splat(factors[0]), s);
    return multiply_add_words(x.odd, vec_splat(factors[1]), s);
}

#ifdef BA_VEC_AVX512

INLINE block_codes with_fifth_bits(block_codes x, uint32_t bits) {
    return _mm256_mask_add_epi8(x, bits, x, _mm256_set1_epi8(16));
}

INLINE __m512i side_by_side(block_codes a, block_codes b) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(a), b, 1);
}

/* The blocks 0 to 3 lie beside 4 to 7, and 8 to 11 beside 12 to 15. */
INLINE void quads_by_key(const block_codes *x, float *to, ptrdiff_t stride) {
    vec fours[8];
    UNROLL
    for (ptrdiff_t half = 0; half < 2; half++) {
        vec v[4];
        UNROLL
        for (ptrdiff_t i = 0; i < 4; i++)
            v[i] = FLOATS_OF(side_by_side(x[8 * half + i], x[8 * half + i + 4]));
        const vec a = _mm512_unpacklo_ps(v[0], v[1]), b = _mm512_unpacklo_ps(v[2], v[3]);
        const vec c = _mm512_unpackhi_ps(v[0], v[1]), d = _mm512_unpackhi_ps(v[2], v[3]);
        fours[4 * half] = _mm512_shuffle_ps(a, b, 0x44);
        fours[4 * half + 1] = _mm512_shuffle_ps(a, b, 0xee);
        fours[4 * half + 2] = _mm512_shuffle_ps(c, d, 0x44);
        fours[4 * half + 3] = _mm512_shuffle_ps(c, d, 0xee);
    }
    UNROLL
    for (ptrdiff_t i = 0; i < 4; i++) {
        vec_store(to + i * stride, _mm512_shuffle_f32x4(fours[i], fours[i + 4], 0x88));
        vec_store(to + (i + 4) * stride, _mm512_shuffle_f32x4(fours[i], fours[i + 4], 0xdd));
    }
}

/* Each 128 bits get four channels of all four blocks, and are then transposed as bytes. */
INLINE void quads_by_channel(const block_codes *x, vec *to) {
    static const int32_t words[2][VEC] = {
        {0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27},
        {4, 12, 20, 28, 5, 13, 21, 29, 6, 14, 22, 30, 7, 15, 23, 31}};
    const __m512i first = side_by_side(x[0], x[2]), second = side_by_side(x[1], x[3]);
    const __m512i transposed = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
    UNROLL
    for (int half = 0; half < 2; half++)
        to[half] = FLOATS_OF(_mm512_shuffle_epi8(
            _mm512_permutex2var_epi32(first, INTEGERS(vec_load(words[half])), second), transposed));
}

INLINE quads load_quads(const float *p) {
    const __m512i x = INTEGERS(vec_load(p));
    return (quads){FLOATS_OF(_mm512_srai_epi16(_mm512_slli_epi16(x, 8), 8)),
                   FLOATS_OF(_mm512_srai_epi16(x, 8))};
}

INLINE void store_factors(float *to, vec x) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x)));
}

INLINE float largest_magnitude(vec x) {
    return ba_float_of_bits((uint32_t)_mm512_reduce_max_epi32(INTEGERS(x)));
}

INLINE vec in_order_of_keys(vec x) { return _mm512_shuffle_ps(x, x, 0xd8); }

#else

INLINE block_codes with_fifth_bits(block_codes x, uint32_t bits) {
    const __m256i own_byte =
        _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i own_bit = _mm256_set1_epi64x((long long)0x8040201008040201);
    const __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32((int)bits), own_byte);
    const __m256i is_set = _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bit), own_bit);
    return _mm256_or_si256(x, _mm256_and_si256(is_set, _mm256_set1_epi8(16)));
}

INLINE void quads_by_key(const block_codes *x, float *to, ptrdiff_t stride) {
    vec v[VEC];
    UNROLL
    for (int i = 0; i < VEC; i++)
        v[i] = FLOATS_OF(x[i]);
    vec_transpose(v);
    UNROLL
    for (ptrdiff_t i = 0; i < VEC; i++)
        vec_store(to + i * stride, v[i]);
}

INLINE void quads_by_channel(const block_codes *x, vec *to) {
    const __m256i pairs[] = {_mm256_unpacklo_epi8(x[0], x[2]), _mm256_unpacklo_epi8(x[1], x[3]),
                             _mm256_unpackhi_epi8(x[0], x[2]), _mm256_unpackhi_epi8(x[1], x[3])};
    UNROLL
    for (ptrdiff_t i = 0; i < 2; i++) {
        const __m256i low = _mm256_unpacklo_epi16(pairs[2 * i], pairs[2 * i + 1]);
        const __m256i high = _mm256_unpackhi_epi16(pairs[2 * i], pairs[2 * i + 1]);
        to[i] = FLOATS_OF(_mm256_inserti128_si256(low, _mm256_castsi256_si128(high), 1));
        to[i + 2] = FLOATS_OF(_mm256_permute2x128_si256(low, high, 0x31));
    }
}

INLINE quads load_quads(const float *p) {
    const __m256i x = INTEGERS(vec_load(p));
    return (quads){FLOATS_OF(_mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8)),
                   FLOATS_OF(_mm256_srai_epi16(x, 8))};
}

INLINE void store_factors(float *to, vec x) {
    const __m256i whole = _mm256_cvtps_epi32(x);
    _mm_storeu_si128((void *)to, _mm_packs_epi32(_mm256_castsi256_si128(whole),
                                                 _mm256_extracti128_si256(whole, 1)));
}

INLINE float largest_magnitude(vec x) {
    x = max_of_magnitudes(x, _mm256_permute2f128_ps(x, x, 1));
    x = max_of_magnitudes(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_cvtss_f32(max_of_magnitudes(x, _mm256_movehdup_ps(x)));
}

INLINE vec in_order_of_keys(vec x) { return _mm256_shuffle_ps(x, x, 0xd8); }

#endif

#endif
