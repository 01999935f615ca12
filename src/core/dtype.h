/* Number formats, one element at a time. Rounding is to nearest, ties to even.
 *
 * The API refuses unknown types. Should one get here, it is never taken for a known one: it has no
 * size, it loads as NaN or as the index -1, and nothing is stored. */
#ifndef BA_CORE_DTYPE_H
#define BA_CORE_DTYPE_H

#include <math.h>
#include <string.h>

#include "core/base.h"
#include "core/format_table.h"

#define BA_CASE_OF(name, id, ...) case id:

BA_INLINE int ba_dtype_size(int32_t dtype) {
    switch (dtype) {
    case BANDATTN_BOOL:
    case BANDATTN_I8:
    case BANDATTN_U8:
    case BANDATTN_F8_E4M3:
    case BANDATTN_F8_E5M2:
        BA_BLOCK_FORMATS(BA_CASE_OF) /* the elements of their tensors are bytes */
        return 1;
    case BANDATTN_F16:
    case BANDATTN_BF16: return 2;
    case BANDATTN_F32:
    case BANDATTN_I32: return 4;
    case BANDATTN_F64:
    case BANDATTN_I64: return 8;
    default: return 0;
    }
}

BA_INLINE float ba_float_of_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

BA_INLINE uint32_t ba_bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

BA_INLINE float ba_from_bf16(uint16_t h) { return ba_float_of_bits((uint32_t)h << 16); }

BA_INLINE uint16_t ba_to_bf16(float x) {
    const uint32_t bits = ba_bits_of_float(x);
    /* Rounding could carry a NaN to infinity. Both are computed, or hipcc would branch. */
    const uint32_t quiet = bits | 0x400000, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((x != x ? quiet : rounded) >> 16);
}

/* Neither f16 conversion forms an f32 subnormal, so both are exact when those are flushed. */
BA_INLINE float ba_from_f16(uint16_t h) {
    const uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7fffU;
    if (rest < 0x400) return ba_float_of_bits(sign | ba_bits_of_float((float)rest * 0x1p-24f));
    const uint32_t rebias = rest < 0x7c00 ? 127 - 15 : 255 - 31;
    return ba_float_of_bits(sign | ((rest << 13) + (rebias << 23)));
}

BA_INLINE uint16_t ba_to_f16(float x) {
    const uint32_t sign = ba_bits_of_float(x) >> 16 & 0x8000;
    const float size = fabsf(x);
    if (x != x) return (uint16_t)(sign | 0x7e00);
    if (size >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    /* Next to 0.5 an f32 has the spacing of f16 subnormals, so the addition does the rounding. */
    if (size < 0x1p-14f) return (uint16_t)(sign | (ba_bits_of_float(size + 0.5f) & 0x7ff));
    const uint32_t bits = ba_bits_of_float(size) - ((uint32_t)(127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

/* A bool loads as the bias that it stands for: 0 keeps a key and -inf hides it. */
BA_INLINE double ba_load_real(const void *p, int32_t dtype) {
    switch (dtype) {
    case BANDATTN_F32: return *(const float *)p;
    case BANDATTN_F16: return ba_from_f16(*(const uint16_t *)p);
    case BANDATTN_BF16: return ba_from_bf16(*(const uint16_t *)p);
    case BANDATTN_BOOL: return *(const uint8_t *)p ? 0.0 : -INFINITY;
    case BANDATTN_F64: return *(const double *)p;
    default: return NAN;
    }
}

BA_INLINE void ba_store_real(void *p, int32_t dtype, double x) {
    switch (dtype) {
    case BANDATTN_F32: *(float *)p = (float)x; break;
    case BANDATTN_F16: *(uint16_t *)p = ba_to_f16((float)x); break;
    case BANDATTN_BF16: *(uint16_t *)p = ba_to_bf16((float)x); break;
    case BANDATTN_F64: *(double *)p = x; break;
    default: break;
    }
}

BA_INLINE int64_t ba_load_index(const void *p, int32_t dtype) {
    switch (dtype) {
    case BANDATTN_I32: return *(const int32_t *)p;
    case BANDATTN_I64: return *(const int64_t *)p;
    default: return -1;
    }
}

BA_INLINE void ba_store_index(void *p, int32_t dtype, int64_t index) {
    if (dtype == BANDATTN_I32) *(int32_t *)p = (int32_t)index;
    if (dtype == BANDATTN_I64) *(int64_t *)p = index;
}

#endif
