/* Software versions of the AVX-512 and AMX intrinsics that the kernels use, after the operation
 * that Intel documents for each. This directory comes first on the include path of the emulated
 * build, so the kernels compile unchanged and run on any CPU. */
#ifndef EMULATED_IMMINTRIN_H
#define EMULATED_IMMINTRIN_H

#include "core/dtype.h"

#define SOFT static inline __attribute__((unused))
#define LANES(n) for (int i = 0; i < (n); i++)

typedef union {
    float f[16];
    uint32_t w[16];
    uint16_t h[32];
    uint8_t b[64];
} __m512;
typedef __m512 __m512i, __m512bh;
typedef union {
    uint32_t w[8];
    uint16_t h[16];
    uint8_t b[32];
} __m256i;
typedef struct {
    float f[4];
} __m128;
typedef struct {
    uint8_t b[16];
} __m128i;
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;
typedef uint64_t __mmask64;

enum { _CMP_UNORD_Q = 3, _CMP_LT_OQ = 17 };
enum { _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

/* Defines an intrinsic by the value of lane i of its result. */
#define BY_LANE(type, member, signature, value)                                 \
    SOFT type signature {                                                       \
        type r;                                                                 \
        LANES((int)(sizeof r.member / sizeof *r.member)) r.member[i] = (value); \
        return r;                                                               \
    }
#define FLOATS(signature, value) BY_LANE(__m512, f, signature, value)
#define WORDS(signature, value) BY_LANE(__m512, w, signature, value)
#define HALVES(signature, value) BY_LANE(__m512, h, signature, value)
#define BIT(mask) ((mask) >> i & 1)

#define _mm512_castps_si512(a) (a)
#define _mm512_castsi512_ps(a) (a)
BY_LANE(__m128, f, _mm512_castps512_ps128(__m512 a), a.f[i])

FLOATS(_mm512_set1_ps(float x), x)
WORDS(_mm512_set1_epi32(int x), (uint32_t)x)
WORDS(_mm512_set4_epi32(int d, int c, int b, int a), (uint32_t)((const int[]){a, b, c, d}[i % 4]))
WORDS(_mm512_setzero_si512(void), 0)
BY_LANE(__m128i, b, _mm_setzero_si128(void), 0)

SOFT __m512 _mm512_loadu_ps(const void *p) {
    __m512 r;
    memcpy(&r, p, sizeof r);
    return r;
}
BY_LANE(__m256i, b, _mm256_loadu_si256(const void *p), ((const uint8_t *)p)[i])
BY_LANE(__m128i, b, _mm_loadu_si128(const void *p), ((const uint8_t *)p)[i])
FLOATS(_mm512_maskz_loadu_ps(__mmask16 k, const void *p), BIT(k) ? ((const float *)p)[i] : 0)
HALVES(_mm512_maskz_loadu_epi16(__mmask32 k, const void *p), BIT(k) ? ((const uint16_t *)p)[i] : 0)
BY_LANE(__m256i, h, _mm256_maskz_loadu_epi16(__mmask16 k, const void *p),
        BIT(k) ? ((const uint16_t *)p)[i] : 0)
BY_LANE(__m128i, b, _mm_maskz_loadu_epi8(__mmask16 k, const void *p),
        BIT(k) ? ((const uint8_t *)p)[i] : 0)
SOFT void _mm512_storeu_ps(void *p, __m512 a) { memcpy(p, &a, sizeof a); }
SOFT void _mm256_storeu_si256(void *p, __m256i a) { memcpy(p, &a, sizeof a); }
SOFT void _mm_storeu_ps(void *p, __m128 a) { memcpy(p, &a, sizeof a); }

FLOATS(_mm512_add_ps(__m512 a, __m512 b), a.f[i] + b.f[i])
FLOATS(_mm512_sub_ps(__m512 a, __m512 b), a.f[i] - b.f[i])
FLOATS(_mm512_mul_ps(__m512 a, __m512 b), a.f[i] * b.f[i])
FLOATS(_mm512_div_ps(__m512 a, __m512 b), a.f[i] / b.f[i])
FLOATS(_mm512_sqrt_ps(__m512 a), sqrtf(a.f[i]))
FLOATS(_mm512_fmadd_ps(__m512 a, __m512 b, __m512 c), fmaf(a.f[i], b.f[i], c.f[i]))
FLOATS(_mm512_max_ps(__m512 a, __m512 b), a.f[i] > b.f[i] ? a.f[i] : b.f[i])
FLOATS(_mm512_min_ps(__m512 a, __m512 b), a.f[i] < b.f[i] ? a.f[i] : b.f[i])
WORDS(_mm512_abs_ps(__m512 a), a.w[i] & 0x7fffffff)

/* In f64 the product is exact, and is rounded once. */
SOFT double power_of_two(float n) {
    const uint64_t bits = (uint64_t)(1023 + (int)(n < -400 ? -400 : n < 400 ? n : 400)) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}
FLOATS(_mm512_scalef_ps(__m512 a, __m512 b),
       isnan(b.f[i]) ? NAN : (float)(a.f[i] * power_of_two(floorf(b.f[i]))))

/* Only rounding down, with no fraction bits kept. */
FLOATS(_mm512_reduce_ps(__m512 a, int mode), (mode & ~_MM_FROUND_NO_EXC) != _MM_FROUND_TO_NEG_INF
                                                 ? NAN
                                             : isinf(a.f[i]) ? 0
                                                             : a.f[i] - floorf(a.f[i]))

SOFT float _mm512_reduce_add_ps(__m512 a) {
    for (int n = 8; n; n /= 2)
        LANES(n) a.f[i] += a.f[i + n];
    return a.f[0];
}

SOFT float _mm512_reduce_max_ps(__m512 a) {
    LANES(16) a.f[0] = a.f[0] > a.f[i] ? a.f[0] : a.f[i];
    return a.f[0];
}

WORDS(_mm512_add_epi32(__m512i a, __m512i b), a.w[i] + b.w[i])
WORDS(_mm512_max_epi32(__m512i a, __m512i b), (int32_t)a.w[i] > (int32_t)b.w[i] ? a.w[i] : b.w[i])
#define SIGNED_PRODUCT(shift) \
    (uint32_t)(((int32_t)(a.w[i] << (shift)) >> 16) * ((int32_t)(b.w[i] << (shift)) >> 16))
WORDS(_mm512_dpwssd_epi32(__m512i c, __m512i a, __m512i b),
      c.w[i] + SIGNED_PRODUCT(16) + SIGNED_PRODUCT(0))
WORDS(_mm512_and_si512(__m512i a, __m512i b), a.w[i] & b.w[i])
WORDS(_mm512_xor_ps(__m512 a, __m512 b), a.w[i] ^ b.w[i])
WORDS(_mm512_mul_epu32(__m512i a, __m512i b),
      (uint32_t)((uint64_t)a.w[i & ~1] * b.w[i & ~1] >> i % 2 * 32))
WORDS(_mm512_moveldup_ps(__m512 a), a.w[i & ~1])
WORDS(_mm512_movehdup_ps(__m512 a), a.w[i | 1])
WORDS(_mm512_slli_epi32(__m512i a, int n), a.w[i] << n)
WORDS(_mm512_srli_epi32(__m512i a, int n), a.w[i] >> n)

SOFT __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int how) {
    unsigned k = 0;
    LANES(16)
    k |= (unsigned)(how == _CMP_LT_OQ ? a.f[i] < b.f[i] : isunordered(a.f[i], b.f[i])) << i;
    return (__mmask16)k;
}

SOFT __mmask16 _mm_cmpeq_epi8_mask(__m128i a, __m128i b) {
    unsigned k = 0;
    LANES(16) k |= (unsigned)(a.b[i] == b.b[i]) << i;
    return (__mmask16)k;
}

WORDS(_mm512_mask_blend_ps(__mmask16 k, __m512 a, __m512 b), BIT(k) ? b.w[i] : a.w[i])

/* These work within each 128 bits, except the last, which picks among them. */
WORDS(_mm512_unpacklo_ps(__m512 a, __m512 b), (i % 2 ? b : a).w[i / 4 * 4 + i % 4 / 2])
WORDS(_mm512_unpackhi_ps(__m512 a, __m512 b), (i % 2 ? b : a).w[i / 4 * 4 + i % 4 / 2 + 2])
HALVES(_mm512_unpacklo_epi16(__m512i a, __m512i b), (i % 2 ? b : a).h[i / 8 * 8 + i % 8 / 2])
HALVES(_mm512_unpackhi_epi16(__m512i a, __m512i b), (i % 2 ? b : a).h[i / 8 * 8 + i % 8 / 2 + 4])
BY_LANE(__m512, b, _mm512_mask_shuffle_epi8(__m512i kept, __mmask64 k, __m512i a, __m512i index),
        !BIT(k)             ? kept.b[i]
        : index.b[i] & 0x80 ? 0
                            : a.b[i / 16 * 16 + index.b[i] % 16])
WORDS(_mm512_shuffle_ps(__m512 a, __m512 b, int pick),
      (i % 4 < 2 ? a : b).w[i / 4 * 4 + (pick >> i % 4 * 2 & 3)])
WORDS(_mm512_shuffle_f32x4(__m512 a, __m512 b, int pick),
      (i < 8 ? a : b).w[(pick >> i / 4 * 2 & 3) * 4 + i % 4])

#define SHORTS(signature, value) BY_LANE(__m256i, h, signature, (uint16_t)(value))
SHORTS(_mm256_set1_epi16(short x), x)
SHORTS(_mm256_add_epi16(__m256i a, __m256i b), a.h[i] + b.h[i])
SHORTS(_mm256_and_si256(__m256i a, __m256i b), a.h[i] & b.h[i])
SHORTS(_mm256_xor_si256(__m256i a, __m256i b), a.h[i] ^ b.h[i])
SHORTS(_mm256_slli_epi16(__m256i a, int n), a.h[i] << n)
SHORTS(_mm256_cvtepi8_epi16(__m128i a), (int8_t)a.b[i])

#define BYTES(signature, value) BY_LANE(__m256i, b, signature, (uint8_t)(value))
BYTES(_mm256_set1_epi8(char x), x)
BYTES(_mm256_sub_epi8(__m256i a, __m256i b), a.b[i] - b.b[i])
BYTES(_mm256_mask_add_epi8(__m256i kept, __mmask32 k, __m256i a, __m256i b),
      BIT(k) ? a.b[i] + b.b[i] : kept.b[i])
BYTES(_mm256_broadcastsi128_si256(__m128i a), a.b[i % 16])
BYTES(_mm256_shuffle_epi8(__m256i a, __m256i index),
      index.b[i] & 0x80 ? 0 : a.b[i / 16 * 16 + index.b[i] % 16])
BY_LANE(__m256i, w, _mm256_srlv_epi32(__m256i a, __m256i n), a.w[i] >> n.w[i])
#define _mm256_setr_epi32(...) ((__m256i){.w = {__VA_ARGS__}})
#define _mm512_shuffle_epi8(a, index) \
    _mm512_mask_shuffle_epi8(_mm512_setzero_si512(), ~(__mmask64)0, a, index)
WORDS(_mm512_castsi256_si512(__m256i a), i < 8 ? a.w[i % 8] : 0xdeadbeef)
WORDS(_mm512_inserti64x4(__m512i a, __m256i b, int half), i / 8 == half ? b.w[i % 8] : a.w[i])
WORDS(_mm512_permutex2var_epi32(__m512i a, __m512i index, __m512i b),
      (index.w[i] & 16 ? b : a).w[index.w[i] % 16])
HALVES(_mm512_slli_epi16(__m512i a, int n), (uint16_t)(a.h[i] << n))
HALVES(_mm512_srai_epi16(__m512i a, int n), (uint16_t)((int16_t)a.h[i] >> n))
WORDS(_mm512_cvtps_epi32(__m512 a),
      fabsf(a.f[i]) < 0x1p31f ? (uint32_t)(int32_t)rintf(a.f[i]) : 0x80000000)

SOFT int _mm512_reduce_max_epi32(__m512i a) {
    int32_t most = INT32_MIN;
    LANES(16) most = (int32_t)a.w[i] > most ? (int32_t)a.w[i] : most;
    return most;
}

WORDS(_mm512_cvtepi8_epi32(__m128i a), (uint32_t)(int8_t)a.b[i])
WORDS(_mm512_cvtepu8_epi32(__m128i a), a.b[i])
FLOATS(_mm512_cvtepi32_ps(__m512i a), (float)(int32_t)a.w[i])
WORDS(_mm512_cvtepu16_epi32(__m256i a), a.h[i])
BY_LANE(__m256i, h, _mm512_cvtepi32_epi16(__m512i a), (uint16_t)a.w[i])
FLOATS(_mm512_cvtph_ps(__m256i a), ba_from_f16(a.h[i]))
BY_LANE(__m256i, h, _mm512_cvtps_ph(__m512 a, int mode), mode ? 0xffff : ba_to_f16(a.f[i]))

SOFT float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

/* The second operand fills the low half. */
HALVES(_mm512_cvtne2ps_pbh(__m512 a, __m512 b), ba_to_bf16(flushed(i < 16 ? b.f[i] : a.f[i - 16])))

WORDS(_mm512_permutexvar_ps(__m512i index, __m512 a), a.w[index.w[i] % 16])
HALVES(_mm512_permutexvar_epi16(__m512i index, __m512i a), a.h[index.h[i] % 32])

/* The two bf16 numbers of a lane. Whole words let the compiler vectorise the loops over them. */
#define EVEN(a) ba_float_of_bits((a).w[i] << 16)
#define ODD(a) ba_float_of_bits((a).w[i] & 0xffff0000)

/* The odd product is added first. */
FLOATS(_mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b),
       c.f[i] + ODD(a) * ODD(b) + EVEN(a) * EVEN(b))

/* AMX. Any use of a tile that the hardware would fault on aborts. */
void _tile_loadconfig(const void *given);
void _tile_storeconfig(void *to);
void _tile_release(void);
void _tile_zero(int tile);
void _tile_loadd(int tile, const void *base, long stride);
void _tile_stored(int tile, void *base, long stride);
void _tile_dpbf16ps(int c, int a, int b);
#define _tile_stream_loadd _tile_loadd

#endif
