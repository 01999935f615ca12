/* The one-byte codes of a quantised cache, to and from f32. Encoding saturates, and needs the
 * thread to round to nearest. */
#ifndef BA_CORE_CODES_H
#define BA_CORE_CODES_H

#include <float.h>

#include "core/dtype.h"

#define BA_F16_MAX 65504.0f
#define BA_E4M3_MAX 448.0f
#define BA_E5M2_MAX 57344.0f

/* Moved into an f16, an e4m3 has the wrong bias, which the factor corrects. */
BA_INLINE float ba_from_e4m3(uint8_t code) {
    if ((code & 0x7f) == 0x7f) return NAN;
    return ba_from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) * 0x1p8f;
}

BA_INLINE float ba_from_e5m2(uint8_t code) { return ba_from_f16((uint16_t)(code << 8)); }

/* Rounds to an integer, ties to even, and returns its low byte. Next to the constant, an f32 has a
 * spacing of 1. */
BA_INLINE uint8_t ba_nearest_byte(float x) { return (uint8_t)ba_bits_of_float(x + 0x1.8p23f); }

BA_INLINE uint8_t ba_to_i8(float x) {
    return x != x ? 0 : ba_nearest_byte(x < -128 ? -128 : x > 127 ? 127 : x);
}

BA_INLINE uint8_t ba_to_fp8(float x, int fraction_bits, int bias, float largest) {
    const uint32_t sign = ba_bits_of_float(x) >> 24 & 0x80;
    if (x != x) return (uint8_t)(sign | 0x7f);
    const float size = fabsf(x) > largest ? largest : fabsf(x);
    const float in_subnormal_steps = size * (float)(1 << (bias - 1 + fraction_bits));
    if (in_subnormal_steps < (float)(1 << fraction_bits))
        return (uint8_t)(sign | ba_nearest_byte(in_subnormal_steps));
    const int dropped = 23 - fraction_bits;
    const uint32_t bits = ba_bits_of_float(size) - ((uint32_t)(127 - bias) << 23);
    return (uint8_t)(sign | (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped);
}

BA_INLINE uint8_t ba_to_e4m3(float x) { return ba_to_fp8(x, 3, 7, BA_E4M3_MAX); }
BA_INLINE uint8_t ba_to_e5m2(float x) { return ba_to_fp8(x, 2, 15, BA_E5M2_MAX); }

/* What is encoded for x under a scale. */
BA_INLINE float ba_unscaled(float x, float scale) { return scale == 0 ? 0 : x / scale; }

/* As integers, these order the magnitudes, with NaN above all. So their maximum keeps a NaN. */
BA_INLINE uint32_t ba_magnitude_bits(float x) { return ba_bits_of_float(x) & 0x7fffffff; }

#endif
