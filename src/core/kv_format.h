/* How a row of a cache in any format of format_table.h is sized, addressed, widened and written.
 *
 * A row is a sequence of blocks, and most formats have one channel in a block. The view of a
 * checked cache has its format's id as its `dtype`. An id that is not in the table has no size,
 * loads as NaN, and stores nothing. */
#ifndef BA_CORE_KV_FORMAT_H
#define BA_CORE_KV_FORMAT_H

#include "core/ggml_blocks.h"
#include "core/view.h"

/* The two functions of a format whose block is one element. */
#define BA_ELEMENT_FORMAT(name, type, decode, encode)                             \
    BA_INLINE float ba_load_##name(const char *block, int64_t stride, int e) {    \
        return decode(*(const type *)(block + e * stride));                       \
    }                                                                             \
    BA_INLINE void ba_store_##name(char *block, int64_t stride, const float *x) { \
        (void)stride;                                                             \
        *(type *)block = (type)encode(*x);                                        \
    }

BA_ELEMENT_FORMAT(f32, float, (float), (float))
BA_ELEMENT_FORMAT(f16, uint16_t, ba_from_f16, ba_to_f16)
BA_ELEMENT_FORMAT(bf16, uint16_t, ba_from_bf16, ba_to_bf16)
BA_ELEMENT_FORMAT(i8, int8_t, (float), ba_to_i8)
BA_ELEMENT_FORMAT(e4m3, uint8_t, ba_from_e4m3, ba_to_e4m3)
BA_ELEMENT_FORMAT(e5m2, uint8_t, ba_from_e5m2, ba_to_e5m2)

typedef struct ba_kv_format {
    int32_t tensor_type; /* 0 for an unknown format */
    int channels, bytes; /* of a block */
    float largest_code;
} ba_kv_format;

BA_INLINE ba_kv_format ba_format_of(int32_t id) {
#define BA_ELEMENT_CASE(name, its_id, ...)                    \
    case its_id: {                                            \
        const ba_kv_format format = {its_id, 1, __VA_ARGS__}; \
        return format;                                        \
    }
#define BA_BLOCK_CASE(name, its_id, ...)                                           \
    case its_id: {                                                                 \
        const ba_kv_format format = {BANDATTN_U8, BA_BLOCK_CHANNELS, __VA_ARGS__}; \
        return format;                                                             \
    }
    switch (id) {
        BA_ELEMENT_FORMATS(BA_ELEMENT_CASE)
        BA_BLOCK_FORMATS(BA_BLOCK_CASE)
    default: {
        const ba_kv_format unknown = {0, 1, 0, 0};
        return unknown;
    }
    }
#undef BA_ELEMENT_CASE
#undef BA_BLOCK_CASE
}

BA_INLINE bool ba_takes_scale(int32_t id) { return ba_format_of(id).largest_code != 0; }
BA_INLINE bool ba_has_blocks(int32_t id) { return ba_format_of(id).channels > 1; }
BA_INLINE bool ba_is_quantized(int32_t id) { return ba_takes_scale(id) || ba_has_blocks(id); }

/* The scale that maps a row's largest magnitude to the format's largest code. If `scale_type` has
 * no normal number so small, the scale is rounded up, since else the row would be clipped or lost.
 * If it has none so large, the scale is its largest, and the codes saturate. */
BA_INLINE float ba_row_scale(int32_t id, int32_t scale_type, float largest) {
    const float scale = largest / ba_format_of(id).largest_code;
    if (largest == 0 || !(largest <= FLT_MAX)) return scale;
    if (scale_type != BANDATTN_F16) return fmaxf(scale, FLT_MIN); /* kernels flush a subnormal */
    if (scale >= 0x1p-14f) return fminf(scale, BA_F16_MAX);
    return fmaxf(ceilf(scale * 0x1p24f), 1) * 0x1p-24f;
}

/* The bytes of so many channels in whole blocks, if the elements lie together. */
BA_INLINE int ba_row_bytes(int32_t id, int channels) {
    const ba_kv_format format = ba_format_of(id);
    return (format.channels == 1 ? channels : channels / BA_BLOCK_CHANNELS) * format.bytes;
}

/* From the start of a row to the block that has channel e. `stride` is between elements. */
BA_INLINE int64_t ba_block_offset(int32_t id, int64_t stride, int e) {
    return (ba_has_blocks(id) ? ba_row_bytes(id, e) : e) * stride;
}

/* Channel e of a row, before any scale. */
BA_INLINE float ba_load_channel(int32_t id, const char *row, int64_t stride, int e) {
#define BA_CASE(name, its_id, ...)                                              \
    case its_id:                                                                \
        return ba_load_##name(row + ba_block_offset(its_id, stride, e), stride, \
                              e % ba_format_of(its_id).channels);
    switch (id) {
        BA_KV_FORMATS(BA_CASE)
    default: return NAN;
    }
#undef BA_CASE
}

/* Encodes a row, which has already been divided by any scale. */
BA_INLINE void ba_store_channels(int32_t id, char *row, int64_t stride, int count, const float *x) {
#define BA_CASE(name, its_id, ...)                                                    \
    case its_id:                                                                      \
        for (int e = 0; e + ba_format_of(its_id).channels <= count;                   \
             e += ba_format_of(its_id).channels)                                      \
            ba_store_##name(row + ba_block_offset(its_id, stride, e), stride, x + e); \
        break;
    switch (id) {
        BA_KV_FORMATS(BA_CASE)
    default: break;
    }
#undef BA_CASE
}

#endif
