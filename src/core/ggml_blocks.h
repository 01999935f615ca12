/* ggml's block formats, one block at a time. bandattn.h states their layout.
 *
 * The quantisers give the bytes of ggml's reference ones, so their order of operations is fixed,
 * and they need subnormals. Users store these bytes: they must never change. ggml leaves one case
 * undefined, a product that is not finite. Here its code is 0, and a NaN also becomes the scale.
 * Where a finite block's scale overflows f16, ggml's bytes stand for NaN, and ours saturate. */
#ifndef BA_CORE_GGML_BLOCKS_H
#define BA_CORE_GGML_BLOCKS_H

#include "core/codes.h"

/* Offsets in a block. Its f16 scale comes first, and in q4_1 and q5_1 then an f16 minimum. */
enum { BA_AFTER_SCALE = 2, BA_AFTER_MINIMUM = 4, BA_FIFTH_BITS_BYTES = 4 };

#define BA_IQ4_NL_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* The bytes of a block lie `stride` apart. */
BA_INLINE float ba_block_scale(const char *block, int64_t stride) {
    return ba_from_f16((uint16_t)((uint8_t)block[0] | (uint8_t)block[stride] << 8));
}

BA_INLINE float ba_load_q8_0(const char *block, int64_t stride, int e) {
    const int8_t *code = (const int8_t *)block + (BA_AFTER_SCALE + e) * stride;
    return (float)*code * ba_block_scale(block, stride);
}

/* Code e of a format with 4 or 5 bits, whose codes start at byte `first`. */
BA_INLINE int ba_small_code(const char *block, int64_t stride, int first, int bits, int e) {
    const int fifth = bits == 5 ? (uint8_t)block[(first + e / 8) * stride] >> e % 8 & 1 : 0;
    const uint8_t both =
        (uint8_t)block[(first + (bits == 5 ? BA_FIFTH_BITS_BYTES : 0) + e % 16) * stride];
    return (e < 16 ? both & 15 : both >> 4) | fifth << 4;
}

BA_INLINE float ba_load_centred(const char *block, int64_t stride, int bits, int e) {
    const int code = ba_small_code(block, stride, BA_AFTER_SCALE, bits, e);
    return (float)(code - (1 << (bits - 1))) * ba_block_scale(block, stride);
}

BA_INLINE float ba_load_above_minimum(const char *block, int64_t stride, int bits, int e) {
    const int code = ba_small_code(block, stride, BA_AFTER_MINIMUM, bits, e);
    return (float)code * ba_block_scale(block, stride) +
           ba_block_scale(block + BA_AFTER_SCALE * stride, stride);
}

BA_INLINE float ba_iq4_nl_value(int code) {
    const int8_t values[] = {BA_IQ4_NL_VALUES};
    return values[code];
}

BA_INLINE float ba_load_iq4_nl(const char *block, int64_t stride, int e) {
    return ba_iq4_nl_value(ba_small_code(block, stride, BA_AFTER_SCALE, 4, e)) *
           ba_block_scale(block, stride);
}

/* Stores x as an f16, and returns it before its rounding. */
BA_INLINE float ba_store_saturated(char *to, int64_t stride, float x) {
    if (fabsf(x) >= 65520 && fabsf(x) <= FLT_MAX) x = copysignf(BA_F16_MAX, x);
    const uint16_t half = ba_to_f16(x);
    to[0] = (char)(half & 0xff);
    to[stride] = (char)(half >> 8);
    return x;
}

/* Returns the factor from numbers to codes, which comes from the scale before it is rounded. */
BA_INLINE float ba_store_block_scale(char *block, int64_t stride, float scale) {
    scale = ba_store_saturated(block, stride, scale);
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
        block[(BA_AFTER_SCALE + e) * stride] =
            (char)ba_truncated(code + copysignf(0x1.fffffep-2f, code), -127, 127);
    }
}

BA_INLINE void ba_store_small_codes(char *block, int64_t stride, int first, int bits,
                                    const uint8_t *codes) {
    for (int byte = 0; bits == 5 && byte < BA_FIFTH_BITS_BYTES; byte++, first++) {
        int fifths = 0;
        for (int bit = 0; bit < 8; bit++)
            fifths |= codes[8 * byte + bit] >> 4 << bit;
        block[first * stride] = (char)fifths;
    }
    for (int e = 0; e < 16; e++)
        block[(first + e) * stride] = (char)((codes[e] & 15) | codes[e + 16] << 4);
}

/* The first of the largest magnitude, with its sign. */
BA_INLINE float ba_signed_peak(const float *x) {
    float peak = 0;
    for (int e = 0; e < BA_BLOCK_CHANNELS; e++)
        if (ba_magnitude_bits(x[e]) > ba_magnitude_bits(peak)) peak = x[e];
    return peak;
}

BA_INLINE void ba_store_centred(char *block, int64_t stride, int bits, const float *x) {
    const float middle = (float)(1 << (bits - 1));
    const float factor = ba_store_block_scale(block, stride, ba_signed_peak(x) / -middle);
    uint8_t codes[BA_BLOCK_CHANNELS];
    for (int e = 0; e < BA_BLOCK_CHANNELS; e++)
        codes[e] = (uint8_t)ba_truncated(x[e] * factor + (middle + 0.5f), 0, 2 * middle - 1);
    ba_store_small_codes(block, stride, BA_AFTER_SCALE, bits, codes);
}

BA_INLINE void ba_store_above_minimum(char *block, int64_t stride, int bits, const float *x) {
    const float top = (float)((1 << bits) - 1);
    float least = x[0], most = x[0];
    for (int e = 1; e < BA_BLOCK_CHANNELS; e++) {
        least = x[e] < least || x[e] != x[e] ? x[e] : least;
        most = x[e] > most ? x[e] : most;
    }
    least = ba_store_saturated(block + BA_AFTER_SCALE * stride, stride, least);
    most = most < least ? least : most; /* the whole block may lie under a saturated minimum */
    const float factor = ba_store_block_scale(block, stride, (most - least) / top);
    uint8_t codes[BA_BLOCK_CHANNELS];
    for (int e = 0; e < BA_BLOCK_CHANNELS; e++)
        codes[e] = (uint8_t)ba_truncated((x[e] - least) * factor + 0.5f, 0, top);
    ba_store_small_codes(block, stride, BA_AFTER_MINIMUM, bits, codes);
}

#define BA_SMALL_FORMAT(name, kind, bits)                                         \
    BA_INLINE float ba_load_##name(const char *block, int64_t stride, int e) {    \
        return ba_load_##kind(block, stride, bits, e);                            \
    }                                                                             \
    BA_INLINE void ba_store_##name(char *block, int64_t stride, const float *x) { \
        ba_store_##kind(block, stride, bits, x);                                  \
    }

BA_SMALL_FORMAT(q4_0, centred, 4)
BA_SMALL_FORMAT(q5_0, centred, 5)
BA_SMALL_FORMAT(q4_1, above_minimum, 4)
BA_SMALL_FORMAT(q5_1, above_minimum, 5)

/* The peak gets the code of -127, and each channel its nearest. The scale is then fitted to those
 * codes by least squares, with each channel weighted by its square. */
BA_INLINE void ba_store_iq4_nl(char *block, int64_t stride, const float *x) {
    const float peak = ba_signed_peak(x);
    uint8_t codes[BA_BLOCK_CHANNELS] = {0};
    const bool is_zero = fabsf(peak) < 1e-15f;
    const float factor = ba_store_block_scale(block, stride, is_zero ? 0 : peak / -127);
    float products = 0, squares = 0;
    for (int e = 0; !is_zero && e < BA_BLOCK_CHANNELS; e++) {
        for (int code = 1; code < 16; code++)
            if (factor * x[e] >= (ba_iq4_nl_value(code - 1) + ba_iq4_nl_value(code)) / 2)
                codes[e] = (uint8_t)code;
        const float value = ba_iq4_nl_value(codes[e]), weighted = x[e] * x[e] * value;
        products += weighted * x[e];
        squares += weighted * value;
    }
    if (fabsf(peak) <= 127 * 65520.0f)
        ba_store_saturated(block, stride, squares > 0 ? products / squares : 0);
    ba_store_small_codes(block, stride, BA_AFTER_SCALE, 4, codes);
}

#endif
