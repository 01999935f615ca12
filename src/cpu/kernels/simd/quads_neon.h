/* quads.h with NEON's dot product of signed bytes. A factor is 256 times a high digit plus a low
 * one, and each digit has its own sum. */
#ifndef BA_CPU_QUADS_NEON_H
#define BA_CPU_QUADS_NEON_H

#include "cpu/kernels/simd/vec.h"

enum { FACTOR_PEAK = 127 * 256 + 126, QUAD_ROWS = 6 };

typedef int8x16x2_t block_codes;

INLINE block_codes load_bytes(const void *p) { return vld1q_s8_x2(p); }

INLINE block_codes load_nibbles(const void *p) {
    const uint8x16_t both = vld1q_u8(p);
    return (block_codes){{vreinterpretq_s8_u8(vandq_u8(both, vdupq_n_u8(15))),
                          vreinterpretq_s8_u8(vshrq_n_u8(both, 4))}};
}

INLINE block_codes with_fifth_bits(block_codes x, uint32_t bits) {
    const uint8x16_t own_bit = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    const uint8x16_t first_two = vcombine_u8(vdup_n_u8(0), vdup_n_u8(1));
    UNROLL
    for (int half = 0; half < 2; half++) {
        const uint8x16_t spread = vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(bits)),
                                             vaddq_u8(first_two, vdupq_n_u8((uint8_t)(2 * half))));
        x.val[half] = vorrq_s8(
            x.val[half], vandq_s8(vreinterpretq_s8_u8(vtstq_u8(spread, own_bit)), vdupq_n_s8(16)));
    }
    return x;
}

INLINE block_codes minus(block_codes x, int n) {
    const int8x16_t offset = vdupq_n_s8((int8_t)n);
    return (block_codes){{vsubq_s8(x.val[0], offset), vsubq_s8(x.val[1], offset)}};
}

INLINE block_codes looked_up(block_codes x, const int8_t *table) {
    const int8x16_t values = vld1q_s8(table);
    return (block_codes){{vqtbl1q_s8(values, vreinterpretq_u8_s8(x.val[0])),
                          vqtbl1q_s8(values, vreinterpretq_u8_s8(x.val[1]))}};
}

INLINE void quads_by_key(const block_codes *x, float *to, ptrdiff_t stride) {
    UNROLL
    for (ptrdiff_t half = 0; half < 2; half++) {
        vec v[VEC];
        UNROLL
        for (int i = 0; i < VEC; i++)
            v[i] = vreinterpretq_f32_s8(x[i].val[half]);
        vec_transpose(v);
        UNROLL
        for (ptrdiff_t i = 0; i < VEC; i++)
            vec_store(to + (4 * half + i) * stride, v[i]);
    }
}

INLINE void quads_by_channel(const block_codes *x, vec *to) {
    UNROLL
    for (ptrdiff_t half = 0; half < 2; half++) {
        const int8x16x2_t first = vzipq_s8(x[0].val[half], x[1].val[half]);
        const int8x16x2_t second = vzipq_s8(x[2].val[half], x[3].val[half]);
        UNROLL
        for (ptrdiff_t i = 0; i < 2; i++) {
            const int16x8x2_t all =
                vzipq_s16(vreinterpretq_s16_s8(first.val[i]), vreinterpretq_s16_s8(second.val[i]));
            to[4 * half + 2 * i] = vreinterpretq_f32_s16(all.val[0]);
            to[4 * half + 2 * i + 1] = vreinterpretq_f32_s16(all.val[1]);
        }
    }
}

/* The low digit is the low byte taken as signed, so the high one is that of the factor plus 128. */
INLINE void store_factors(float *to, vec x) {
    const int16x4_t factors = vmovn_s32(vcvtnq_s32_f32(x));
    const int16x8_t both = vcombine_s16(vrshr_n_s16(factors, 8), factors);
    vst1_s8((int8_t *)to, vmovn_s16(both));
}

typedef int8x16_t quads;

typedef struct lane_sums {
    int32x4_t high, low;
} lane_sums;

INLINE quads load_quads(const float *p) { return vld1q_s8((const int8_t *)p); }
INLINE lane_sums no_sums(void) { return (lane_sums){vdupq_n_s32(0), vdupq_n_s32(0)}; }
INLINE vec floats_of(lane_sums s) {
    return vcvtq_f32_s32(vaddq_s32(vshlq_n_s32(s.high, 8), s.low));
}

INLINE lane_sums add_products(lane_sums s, quads x, const float *factors) {
    const int8x8_t digits = vld1_s8((const int8_t *)factors);
    return (lane_sums){vdotq_lane_s32(s.high, x, digits, 0), vdotq_lane_s32(s.low, x, digits, 1)};
}

INLINE vec in_order_of_keys(vec x) { return x; }
INLINE float largest_magnitude(vec x) { return vec_reduce_max(x); }
INLINE vec max_of_magnitudes(vec a, vec b) { return vec_max(a, b); }

#endif
