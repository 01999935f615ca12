/* Applies the scales of an int8 or fp8 cache to the scores and weights, and not to K and V.
 *
 * That takes a multiplication for each row and key, where the other way takes one for each channel
 * of a key. It needs a scale that all channels share. It also rounds differently from the prefill
 * kernel, so only tiles that may have their own order of sums do it. */
#ifndef BA_CPU_DECODE_TOKEN_SCALES_H
#define BA_CPU_DECODE_TOKEN_SCALES_H

#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/decode/row_softmax.h"

INLINE bool defers_scales(const ba_tile *tile, const ba_rows *cache) {
    return cache->scale.at && !cache->scale.stride && !tile->invariant &&
           tile->head_rows < BA_FEW_ROWS;
}

INLINE void gather_scales(const ba_step *step, const ba_rows *cache, float *to,
                          const int32_t dtype) {
    char *const *at = cache->scale.at;
    const ptrdiff_t offset = cache->scale.offset;
#pragma GCC unroll 4
    for (int j = step->begin, end = step->end; j < end; j++)
        to[j] = (float)ba_load_real(at[j] + offset, dtype);
}

/* Multiplies each row of a [row][key] matrix by its keys' scales, and by 0 outside the step. */
static __attribute__((noinline)) void
with_isa(apply_token_scales)(const ba_tile *tile, const ba_step *step, const ba_rows *cache,
                             index_range keys, float *matrix) {
    const vec unit = vec_splat(code_unit(cache->dtype));
    float scales[BLOCK_KEYS] = {0};
    for (int head = 0; head < tile->heads; head++) {
        const ba_rows own = rows_of_head(cache, head);
        WITH_FLOAT_TYPE(own.scale.dtype, gather_scales, step, &own, scales);
        for (int j = keys.begin; j < keys.end; j += VEC) {
            const vec factor = vec_mul(vec_load(scales + j), unit);
            for (ptrdiff_t row = 0; row < tile->head_rows; row++)
                vec_store(matrix + row * BLOCK_KEYS + j,
                          vec_mul(vec_load(matrix + row * BLOCK_KEYS + j), factor));
        }
        matrix += (ptrdiff_t)tile->head_rows * BLOCK_KEYS;
    }
}

#endif
