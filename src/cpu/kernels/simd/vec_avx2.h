/* AVX2 with FMA and F16C: 16 registers of 8 lanes. */
#ifndef BA_CPU_VEC_AVX2_H
#define BA_CPU_VEC_AVX2_H

#include <immintrin.h>

#define VEC_ISA avx2
#define VEC 8
#define STRIP_VECS 2
#define STRIP_ACCUMULATORS 12
#define DECODE_ACCUMULATORS 12

typedef __m256 vec;

INLINE vec vec_splat(float x) { return _mm256_set1_ps(x); }
INLINE vec vec_load(const void *p) { return _mm256_loadu_ps(p); }
INLINE void vec_store(void *p, vec v) { _mm256_storeu_ps(p, v); }

INLINE vec vec_add(vec a, vec b) { return _mm256_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm256_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm256_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm256_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec vec_abs(vec x) { return _mm256_andnot_ps(vec_splat(-0.0f), x); }

INLINE vec vec_if_less(vec a, vec b, vec x, vec y) {
    return _mm256_blendv_ps(y, x, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

INLINE vec vec_xor(vec a, vec b) { return _mm256_xor_ps(a, b); }

INLINE void vec_multiply_wide(vec x, uint32_t by, vec *high, vec *low) {
    const __m256i factor = _mm256_set1_epi32((int)by);
    const vec even = _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_castps_si256(x), factor));
    const vec odd =
        _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_castps_si256(_mm256_movehdup_ps(x)), factor));
    *high = _mm256_blend_ps(_mm256_movehdup_ps(even), odd, 0xaa);
    *low = _mm256_blend_ps(even, _mm256_moveldup_ps(odd), 0xaa);
}

INLINE vec vec_shift_to_exponent(vec x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

INLINE float vec_reduce_add(vec v) {
    __m128 x = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_add_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

INLINE float vec_reduce_max(vec v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

/* Each level pairs a blend with one shuffle, where vhaddps would cost two. */
INLINE void vec_sum4(float *to, vec a, vec b, vec c, vec d) {
    const vec ac = vec_add(_mm256_blend_ps(a, c, 0xcc), _mm256_shuffle_ps(a, c, 0x4e));
    const vec bd = vec_add(_mm256_blend_ps(b, d, 0xcc), _mm256_shuffle_ps(b, d, 0x4e));
    const vec all = vec_add(_mm256_blend_ps(ac, bd, 0xaa),
                            _mm256_permute_ps(_mm256_blend_ps(bd, ac, 0xaa), 0xb1));
    _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1)));
}

INLINE void vec_transpose(vec *v) {
    vec quads[VEC];
    UNROLL
    for (int i = 0; i < VEC; i += 4) {
        const vec a = _mm256_unpacklo_ps(v[i], v[i + 1]),
                  b = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        const vec c = _mm256_unpackhi_ps(v[i], v[i + 1]),
                  d = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        quads[i] = _mm256_shuffle_ps(a, b, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

INLINE vec vec_load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

/* The broadcast is part of the load, so this is one operation where widen-and-shift is two. */
INLINE vec vec_load_bf16(const void *p) {
    const __m256i spread =
        _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, /* */
                         -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(p));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(both, spread));
}

/* Cheaper still, one instruction a vector, if the middle quarters of a pair may change places. */
#define VEC_MIXES_BF16
INLINE void vec_load_mixed_bf16(const void *p, vec *x) {
    const __m256i both = _mm256_loadu_si256(p), zero = _mm256_setzero_si256();
    x[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(zero, both));
    x[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(zero, both));
}

INLINE void vec_mix(vec *x) {
    const vec first = _mm256_permute2f128_ps(x[0], x[1], 0x20);
    x[1] = _mm256_permute2f128_ps(x[0], x[1], 0x31);
    x[0] = first;
}

INLINE vec vec_load_bool(const void *p) {
    const __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(p));
    const __m256i hidden = _mm256_cmpeq_epi32(bytes, _mm256_setzero_si256());
    return vec_shift_to_exponent(_mm256_castsi256_ps(hidden));
}

typedef __m128i vec_codes;

INLINE vec_codes vec_load_codes(const void *p) { return _mm_loadl_epi64(p); }

INLINE vec vec_splat_f16(uint16_t h) { return _mm256_cvtph_ps(_mm_set1_epi16((short)h)); }
INLINE vec vec_of_i8(vec_codes c) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(c)); }
INLINE vec vec_of_e5m2(vec_codes c) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), c));
}

/* The shift leaves a copy of the sign in the f16's highest exponent bit. That bit
 * must be 1 for NaN and else 0, and only for NaN does adding 1 to the code carry into it. */
INLINE vec vec_of_e4m3(vec_codes c) {
    const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(c), 7);
    const __m128i carried = _mm_add_epi16(moved, _mm_set1_epi16(0x80));
    const __m128i h = _mm_xor_si128(moved, _mm_and_si128(carried, _mm_set1_epi16(0x4000)));
    return _mm256_cvtph_ps(h);
}

INLINE vec vec_of_nibbles(vec_codes c, bool high, vec scale) {
    const __m256i both = _mm256_cvtepu8_epi32(c);
    const __m256i nibbles =
        high ? _mm256_srli_epi32(both, 4) : _mm256_and_si256(both, _mm256_set1_epi32(15));
    return vec_mul(_mm256_cvtepi32_ps(_mm256_sub_epi32(nibbles, _mm256_set1_epi32(8))), scale);
}

INLINE vec vec_of_entries(vec_codes c, bool high, const int8_t *table) {
    const __m128i nibbles = _mm_and_si128(high ? _mm_srli_epi16(c, 4) : c, _mm_set1_epi8(15));
    return vec_of_i8(_mm_shuffle_epi8(_mm_loadu_si128((const void *)table), nibbles));
}

INLINE vec vec_where_bits(uint32_t bits, vec x) {
    const __m256i own = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
    const __m256i is_set =
        _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_set1_epi32((int)bits), own), own);
    return _mm256_and_ps(_mm256_castsi256_ps(is_set), x);
}

INLINE void vec_store_f16(void *p, vec v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_bf16(void *p, vec v) {
    v = _mm256_blendv_ps(v, vec_splat(NAN), _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i h = _mm256_srli_epi32(_mm256_add_epi32(bits, half), 16);
    _mm_storeu_si128(p,
                     _mm_packus_epi32(_mm256_castsi256_si128(h), _mm256_extracti128_si256(h, 1)));
}

#endif
