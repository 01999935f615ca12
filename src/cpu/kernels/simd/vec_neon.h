/* NEON on AArch64: 32 registers of 4 lanes. */
#ifndef BA_CPU_VEC_NEON_H
#define BA_CPU_VEC_NEON_H

#include <arm_neon.h>

#define VEC_ISA neon
#define VEC 4
#ifndef STRIP_VECS
#define STRIP_VECS 4
#endif
#define STRIP_ACCUMULATORS 20
#define DECODE_ACCUMULATORS 16

typedef float32x4_t vec;

INLINE vec vec_splat(float x) { return vdupq_n_f32(x); }
INLINE vec vec_load(const void *p) { return vld1q_f32(p); }
INLINE void vec_store(void *p, vec v) { vst1q_f32(p, v); }

INLINE vec vec_add(vec a, vec b) { return vaddq_f32(a, b); }
INLINE vec vec_sub(vec a, vec b) { return vsubq_f32(a, b); }
INLINE vec vec_mul(vec a, vec b) { return vmulq_f32(a, b); }
INLINE vec vec_div(vec a, vec b) { return vdivq_f32(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_abs(vec x) { return vabsq_f32(x); }
INLINE float vec_reduce_add(vec v) { return vaddvq_f32(v); }
INLINE float vec_reduce_max(vec v) { return vmaxvq_f32(v); }

INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vec_min(vec a, vec b) { return vminq_f32(a, b); }

INLINE vec vec_if_less(vec a, vec b, vec x, vec y) { return vbslq_f32(vcltq_f32(a, b), x, y); }

INLINE vec vec_xor(vec a, vec b) {
    return vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)));
}

INLINE void vec_multiply_wide(vec x, uint32_t by, vec *high, vec *low) {
    const uint32x4_t words = vreinterpretq_u32_f32(x);
    const vec first = vreinterpretq_f32_u64(vmull_n_u32(vget_low_u32(words), by));
    const vec second = vreinterpretq_f32_u64(vmull_high_n_u32(words, by));
    *high = vuzp2q_f32(first, second);
    *low = vuzp1q_f32(first, second);
}

INLINE vec vec_shift_to_exponent(vec x) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

INLINE void vec_sum4(float *to, vec a, vec b, vec c, vec d) {
    vec_store(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

INLINE vec vec_low_halves(vec a, vec b) {
    return vreinterpretq_f32_f64(vzip1q_f64(vreinterpretq_f64_f32(a), vreinterpretq_f64_f32(b)));
}

INLINE vec vec_high_halves(vec a, vec b) {
    return vreinterpretq_f32_f64(vzip2q_f64(vreinterpretq_f64_f32(a), vreinterpretq_f64_f32(b)));
}

INLINE void vec_transpose(vec *v) {
    const vec a = vtrn1q_f32(v[0], v[1]), b = vtrn2q_f32(v[0], v[1]);
    const vec c = vtrn1q_f32(v[2], v[3]), d = vtrn2q_f32(v[2], v[3]);
    v[0] = vec_low_halves(a, c);
    v[1] = vec_low_halves(b, d);
    v[2] = vec_high_halves(a, c);
    v[3] = vec_high_halves(b, d);
}

INLINE vec vec_load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE vec vec_load_bf16(const void *p) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p), 16));
}

INLINE vec vec_load_bool(const void *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    const uint32x4_t own_byte = {0xff, 0xff00, 0xff0000, 0xff000000};
    return vbslq_f32(vtstq_u32(vdupq_n_u32(bytes), own_byte), vec_splat(0), vec_splat(-INFINITY));
}

typedef int16x4_t vec_codes; /* with their signs extended */

INLINE vec_codes vec_load_codes(const void *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}

INLINE vec vec_of_f16(int16x4_t h) { return vcvt_f32_f16(vreinterpret_f16_s16(h)); }
INLINE vec vec_splat_f16(uint16_t h) { return vec_of_f16(vdup_n_s16((int16_t)h)); }
INLINE vec vec_of_i8(vec_codes c) { return vcvtq_f32_s32(vmovl_s16(c)); }
INLINE vec vec_of_e5m2(vec_codes c) { return vec_of_f16(vshl_n_s16(c, 8)); }

/* As in vec_avx2.h. */
INLINE vec vec_of_e4m3(vec_codes c) {
    const int16x4_t moved = vshl_n_s16(c, 7), carried = vadd_s16(moved, vdup_n_s16(0x80));
    return vec_of_f16(veor_s16(moved, vand_s16(carried, vdup_n_s16(0x4000))));
}

INLINE vec vec_of_nibbles(vec_codes c, bool high, vec scale) {
    const int16x4_t nibbles = vand_s16(vshl_s16(c, vdup_n_s16(high ? -4 : 0)), vdup_n_s16(15));
    return vec_mul(vcvtq_f32_s32(vsubl_s16(nibbles, vdup_n_s16(8))), scale);
}

INLINE vec vec_of_entries(vec_codes c, bool high, const int8_t *table) {
    const int16x4_t nibbles = vand_s16(vshl_s16(c, vdup_n_s16(high ? -4 : 0)), vdup_n_s16(15));
    const int8x8_t entries =
        vqtbl1_s8(vld1q_s8(table), vreinterpret_u8_s16(vshl_n_s16(nibbles, 8)));
    return vec_of_i8(vshr_n_s16(vreinterpret_s16_s8(entries), 8));
}

INLINE vec vec_where_bits(uint32_t bits, vec x) {
    const uint32x4_t own = {1, 2, 4, 8};
    return vbslq_f32(vtstq_u32(vdupq_n_u32(bits), own), x, vec_splat(0));
}

INLINE void vec_store_f16(void *p, vec v) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

INLINE void vec_store_bf16(void *p, vec v) {
    const uint32x4_t bits = vreinterpretq_u32_f32(vbslq_f32(vceqq_f32(v, v), v, vec_splat(NAN)));
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    vst1_u16(p, vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff))));
}

#endif
