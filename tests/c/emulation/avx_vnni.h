/* A software version of AVX-VNNI over the real AVX2, which the emulated build includes first. */
#ifndef EMULATED_AVX_VNNI_H
#define EMULATED_AVX_VNNI_H

#include <immintrin.h>

#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32(c, a, b) _mm256_add_epi32(c, _mm256_madd_epi16(a, b))

#endif
