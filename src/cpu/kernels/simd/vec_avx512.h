/* AVX-512 F, DQ, BW and VL: 32 registers of 16 lanes. */
#ifndef BA_CPU_VEC_AVX512_H
#define BA_CPU_VEC_AVX512_H

#include <immintrin.h>

#define VEC_ISA avx512
#define VEC 16
#ifndef STRIP_VECS
#define STRIP_VECS 4
#endif
#define STRIP_ACCUMULATORS 24
#define DECODE_ACCUMULATORS 24

typedef __m512 vec;

INLINE vec vec_splat(float x) { return _mm512_set1_ps(x); }
INLINE vec vec_load(const void *p) { return _mm512_loadu_ps(p); }
INLINE void vec_store(void *p, vec v) { _mm512_storeu_ps(p, v); }

INLINE vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm512_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec vec_abs(vec x) { return _mm512_abs_ps(x); }
INLINE float vec_reduce_add(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float vec_reduce_max(vec v) { return _mm512_reduce_max_ps(v); }

INLINE vec vec_if_less(vec a, vec b, vec x, vec y) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), y, x);
}

INLINE vec vec_xor(vec a, vec b) { return _mm512_xor_ps(a, b); }

INLINE void vec_multiply_wide(vec x, uint32_t by, vec *high, vec *low) {
    const __m512i factor = _mm512_set1_epi32((int)by);
    const vec even = _mm512_castsi512_ps(_mm512_mul_epu32(_mm512_castps_si512(x), factor));
    const vec odd =
        _mm512_castsi512_ps(_mm512_mul_epu32(_mm512_castps_si512(_mm512_movehdup_ps(x)), factor));
    *high = _mm512_mask_blend_ps(0xaaaa, _mm512_movehdup_ps(even), odd);
    *low = _mm512_mask_blend_ps(0xaaaa, even, _mm512_moveldup_ps(odd));
}

/* As in softmax.h, in four operations fewer: VREDUCEPS gives x - floor(x), and VSCALEFPS multiplies
 * by 2^floor(x). Both give 0 for -inf, so x needs no clamp. */
#define VEC_HAS_EXP2
INLINE vec vec_exp2(vec x) {
    const vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    /* Minimax on [0, 1]. */
    vec y = vec_fma(vec_splat(0.00186713261f), f, vec_splat(0.00901702512f));
    y = vec_fma(y, f, vec_splat(0.0557999164f));
    y = vec_fma(y, f, vec_splat(0.240164444f));
    y = vec_fma(y, f, vec_splat(0.693151295f));
    return _mm512_scalef_ps(vec_fma(y, f, vec_splat(1)), x);
}

INLINE void vec_sum4(float *to, vec a, vec b, vec c, vec d) {
    const vec ab = vec_add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    const vec cd = vec_add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
    vec all = vec_add(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
    all = vec_add(all, _mm512_shuffle_f32x4(all, all, 0x4e));
    all = vec_add(all, _mm512_shuffle_f32x4(all, all, 0xb1));
    _mm_storeu_ps(to, _mm512_castps512_ps128(all));
}

INLINE void vec_transpose(vec *v) {
    vec quads[VEC];
    UNROLL
    for (int i = 0; i < VEC; i += 4) {
        const vec a = _mm512_unpacklo_ps(v[i], v[i + 1]),
                  b = _mm512_unpacklo_ps(v[i + 2], v[i + 3]);
        const vec c = _mm512_unpackhi_ps(v[i], v[i + 1]),
                  d = _mm512_unpackhi_ps(v[i + 2], v[i + 3]);
        quads[i] = _mm512_shuffle_ps(a, b, 0x44);
        quads[i + 1] = _mm512_shuffle_ps(a, b, 0xee);
        quads[i + 2] = _mm512_shuffle_ps(c, d, 0x44);
        quads[i + 3] = _mm512_shuffle_ps(c, d, 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        const vec a = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
        const vec b = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
        const vec c = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xdd);
        const vec d = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xdd);
        v[i] = _mm512_shuffle_f32x4(a, b, 0x88);
        v[i + 4] = _mm512_shuffle_f32x4(c, d, 0x88);
        v[i + 8] = _mm512_shuffle_f32x4(a, b, 0xdd);
        v[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
    }
}

INLINE vec vec_of_bf16(__m256i h) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(h), 16));
}

INLINE vec vec_load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec vec_load_bf16(const void *p) { return vec_of_bf16(_mm256_loadu_si256(p)); }

INLINE vec vec_load_bool(const void *p) {
    const __mmask16 hidden = _mm_cmpeq_epi8_mask(_mm_loadu_si128(p), _mm_setzero_si128());
    return _mm512_mask_blend_ps(hidden, vec_splat(0), vec_splat(-INFINITY));
}

/* The first n floats of any type, then zeros. Lanes that a masked load leaves out cannot fault. */
#define VEC_LOADS_PARTS
INLINE vec vec_load_part(const void *p, int32_t dtype, int n) {
    const __mmask16 lanes = (__mmask16)((1U << n) - 1);
    if (dtype == BANDATTN_F32) return _mm512_maskz_loadu_ps(lanes, p);
    if (dtype == BANDATTN_F16) return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(lanes, p));
    if (dtype == BANDATTN_BF16) return vec_of_bf16(_mm256_maskz_loadu_epi16(lanes, p));
    return vec_splat(NAN);
}

typedef __m128i vec_codes;

INLINE vec_codes vec_load_codes(const void *p) { return _mm_loadu_si128(p); }
INLINE vec_codes vec_load_some_codes(const void *p, int n) {
    return _mm_maskz_loadu_epi8((__mmask16)((1U << n) - 1), p);
}

INLINE vec vec_splat_f16(uint16_t h) { return _mm512_cvtph_ps(_mm256_set1_epi16((short)h)); }
INLINE vec vec_of_i8(vec_codes c) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(c)); }
INLINE vec vec_of_e5m2(vec_codes c) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(c), 8));
}

/* As in vec_avx2.h. */
INLINE vec vec_of_e4m3(vec_codes c) {
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(c), 7);
    const __m256i carried = _mm256_add_epi16(moved, _mm256_set1_epi16(0x80));
    const __m256i h = _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
    return _mm512_cvtph_ps(h);
}

/* The 16 values are a table in one register, and the permutation reads 4 bits of each index. */
INLINE vec vec_of_nibbles(vec_codes c, bool high, vec scale) {
    static const float values[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    const __m512i both = _mm512_cvtepu8_epi32(c);
    return _mm512_permutexvar_ps(high ? _mm512_srli_epi32(both, 4) : both,
                                 vec_mul(vec_load(values), scale));
}

INLINE vec vec_of_entries(vec_codes c, bool high, const int8_t *table) {
    const __m512i both = _mm512_cvtepu8_epi32(c);
    return _mm512_permutexvar_ps(high ? _mm512_srli_epi32(both, 4) : both,
                                 vec_of_i8(vec_load_codes(table)));
}

INLINE vec vec_where_bits(uint32_t bits, vec x) {
    return _mm512_mask_blend_ps((__mmask16)bits, vec_splat(0), x);
}

INLINE void vec_store_f16(void *p, vec v) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_bf16(void *p, vec v) {
    v = _mm512_mask_blend_ps(_mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q), v, vec_splat(NAN));
    const __m512i bits = _mm512_castps_si512(v);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i half = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
    const __m512i h = _mm512_srli_epi32(_mm512_add_epi32(bits, half), 16);
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16(h));
}

#endif
