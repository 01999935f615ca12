/* Operands as pairs of int16 in 32-bit words, for AVX2, AVX-VNNI and AVX-512 VNNI. Words and their
 * integer sums are held as `vec`. What touches those sums is in assembly, since with intrinsics GCC
 * 12 keeps each in two types and spills them, which costs the whole gain.
 *
 *   multiply_add_words(a, b, c)   c + the dot product of each lane's pair in a with that in b
 *   vec_of_sums(x)                each lane's integer as a float
 *   pair_low_halves(a, b)         bits 0 to 15 of a and of b, as a pair
 *   pair_middles(a, b)            the same of bits 8 to 23
 *   max_of_magnitudes(a, b)       of two absolute values, and NaN if either is
 *   count_less(a, b)              in how many lanes a < b
 */
#ifndef BA_CPU_WORDS_X86_H
#define BA_CPU_WORDS_X86_H

#include "cpu/kernels/simd/vec.h"

#ifdef BA_VEC_AVX512

#define INTEGERS(x) _mm512_castps_si512(x)
#define FLOATS_OF(x) _mm512_castsi512_ps(x)

INLINE vec multiply_add_words(vec a, vec b, vec c) {
#ifdef BA_COMPACT
    return FLOATS_OF(_mm512_dpwssd_epi32(INTEGERS(c), INTEGERS(a), INTEGERS(b)));
#else
    __asm__("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#endif
}

INLINE vec vec_of_sums(vec x) {
#ifdef BA_COMPACT
    return _mm512_cvtepi32_ps(INTEGERS(x));
#else
    __asm__("vcvtdq2ps %1, %0" : "=v"(x) : "v"(x));
    return x;
#endif
}

INLINE vec vec_sqrt(vec x) { return _mm512_sqrt_ps(x); }

INLINE vec pair_low_halves(vec a, vec b) {
    const __m512i low_twice = _mm512_set4_epi32(0x0d0c0d0c, 0x09080908, 0x05040504, 0x01000100);
    return FLOATS_OF(
        _mm512_mask_shuffle_epi8(INTEGERS(a), 0xcccccccccccccccc, INTEGERS(b), low_twice));
}

INLINE vec pair_middles(vec a, vec b) {
    const __m512i middle_twice = _mm512_set4_epi32(0x0e0d0e0d, 0x0a090a09, 0x06050605, 0x02010201);
    return FLOATS_OF(_mm512_mask_shuffle_epi8(_mm512_srli_epi32(INTEGERS(a), 8), 0xcccccccccccccccc,
                                              INTEGERS(b), middle_twice));
}

INLINE vec max_of_magnitudes(vec a, vec b) {
    return FLOATS_OF(_mm512_max_epi32(INTEGERS(a), INTEGERS(b)));
}

INLINE int count_less(vec a, vec b) {
    return __builtin_popcount(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ));
}

#else

#define INTEGERS(x) _mm256_castps_si256(x)
#define FLOATS_OF(x) _mm256_castsi256_ps(x)

INLINE vec multiply_add_words(vec a, vec b, vec c) {
#if defined(BA_VNNI) && defined(BA_COMPACT)
    return FLOATS_OF(_mm256_dpwssd_avx_epi32(INTEGERS(c), INTEGERS(a), INTEGERS(b)));
#elif defined(BA_VNNI)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
#else
    vec products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(c), "=&x"(products) : "x"(a), "x"(b));
    return c;
#endif
}

INLINE vec vec_of_sums(vec x) {
    __asm__("vcvtdq2ps %1, %0" : "=x"(x) : "x"(x));
    return x;
}

INLINE vec vec_sqrt(vec x) { return _mm256_sqrt_ps(x); }

INLINE vec pair_low_halves(vec a, vec b) {
    return FLOATS_OF(_mm256_blend_epi16(INTEGERS(a), _mm256_slli_epi32(INTEGERS(b), 16), 0xaa));
}

INLINE vec pair_middles(vec a, vec b) {
    return FLOATS_OF(_mm256_blend_epi16(_mm256_srli_epi32(INTEGERS(a), 8),
                                        _mm256_slli_epi32(INTEGERS(b), 8), 0xaa));
}

INLINE vec max_of_magnitudes(vec a, vec b) {
    return FLOATS_OF(_mm256_max_epi32(INTEGERS(a), INTEGERS(b)));
}

INLINE int count_less(vec a, vec b) {
    return __builtin_popcount((unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)));
}

#endif

/* The low 16 bits of the result are x * factor, rounded to an int16. */
INLINE vec rounded_product(vec x, vec factor) { return vec_fma(x, factor, vec_splat(0x1.8p23f)); }

#endif
