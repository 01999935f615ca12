/* ggml's block formats, one block at a time. bandattn.h states their layout.
 *
 * The quantisers give the bytes of ggml's reference ones, so their order of operations is fixed,
 * and they need subnormals. Users store these bytes: they must never change. ggml leaves one case
 * undefined, a product that is not finite. Here its code is 0, and a NaN also becomes the scale.
 * Where a finite block's scale overflows f16, ggml's bytes stand for NaN, and ours saturate. */
#ifndef BA_CORE_GGML_BLOCKS_H
#define BA_CORE_GGML_BLOCKS_H

#include "core/codes.h"

/* Where the codes start in a block. In both formats an f16 scale comes first. */
enum { BA_Q8_0_CODES = 2, BA_Q4_0_CODES = 2 };

/* The bytes of a block lie `stride` apart. */
BA_INLINE float ba_block_scale(const char *block, int64_t stride) {
    return ba_from_f16((uint16_t)((uint8_t)block[0] | (uint8_t)block[stride] << 8));
}

BA_INLINE float ba_load_q8_0(const char *block, int64_t stride, int e) {
    const int8_t *code = (const int8_t *)block + (BA_Q8_0_CODES + e) * stride;
    return (float)*code * ba_block_scale(block, stride);
}

BA_INLINE float ba_load_q4_0(const char *block, int64_t stride, int e) {
    const uint8_t both = (uint8_t)block[(BA_Q4_0_CODES + e % 16) * stride];
    return (float)((e < 16 ? both & 15 : both >> 4) - 8) * ba_block_scale(block, stride);
}

/* Returns the factor from numbers to codes, which comes from the scale before it is rounded. */
BA_INLINE float ba_store_block_scale(char *block, int64_t stride, float scale) {
    if (fabsf(scale) >= 65520 && fabsf(scale) <= FLT_MAX) scale = copysignf(BA_F16_MAX, scale);
    const uint16_t half = ba_to_f16(scale);
    block[0] = (char)(half & 0xff);
    block[stride] = (char)(half >> 8);
    return scale != 0 ? 1 / scale : 0;
}

BA_INLINE uint32_t ba_largest_magnitude(const float *x, int count) {
    uint32_t largest = 0;
    for (int e = 0; e < count; e++)
        largest = ba_magnitude_bits(x[e]) > largest ? ba_magnitude_bits(x[e]) : largest;
    return largest;
}

BA_INLINE int ba_truncated(float x, float lowest, float highest) {
    return fabsf(x) <= FLT_MAX ? (int)(x < lowest ? lowest : x > highest ? highest : x) : 0;
}

BA_INLINE void ba_store_q8_0(char *block, int64_t stride, const float *x) {
    const float largest = ba_float_of_bits(ba_largest_magnitude(x, BA_BLOCK_CHANNELS));
    const float factor = ba_store_block_scale(block, stride, largest / 127);
    for (int e = 0; e < BA_BLOCK_CHANNELS; e++) {
        /* Adding the float just under a half rounds as roundf does, without its call. */
        const float code = x[e] * factor;
        block[(BA_Q8_0_CODES + e) * stride] =
            (char)ba_truncated(code + copysignf(0x1.fffffep-2f, code), -127, 127);
    }
}

BA_INLINE int ba_nibble_of(float code) { return ba_truncated(code + 8.5f, 0, 15); }

BA_INLINE void ba_store_q4_0(char *block, int64_t stride, const float *x) {
    float peak = 0; /* the first of the largest magnitude, with its sign */
    for (int e = 0; e < BA_BLOCK_CHANNELS; e++)
        if (ba_magnitude_bits(x[e]) > ba_magnitude_bits(peak)) peak = x[e];
    const float factor = ba_store_block_scale(block, stride, peak / -8);
    for (int e = 0; e < 16; e++)
        block[(BA_Q4_0_CODES + e) * stride] =
            (char)(ba_nibble_of(x[e] * factor) | ba_nibble_of(x[e + 16] * factor) << 4);
}

#endif
