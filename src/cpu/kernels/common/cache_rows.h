/* Loads of keys and values in every format of core/kv_format.h.
 *
 * A quantised row is widened in registers, and each number is its code times its scale, rounded to
 * f32. Rows of int8 or fp8 whose scales have been taken away load as multiples of code_unit. */
#ifndef BA_CPU_CACHE_ROWS_H
#define BA_CPU_CACHE_ROWS_H

#include "cpu/kernels/common/format_loads.h"

/* The format of rows that the next functions can load, or else 0. */
INLINE int32_t dense_format(const ba_rows *rows) {
    const bool dense_scale = rows->scale.dtype == BANDATTN_F32 &&
                             (rows->scale.stride == 0 || rows->scale.stride == sizeof(float));
    return !rows->scale.at || dense_scale ? dense_type(rows) : 0;
}

/* For a dense row and a format that is a constant: the block that has channel e. */
INLINE const char *block_at(const ba_rows *rows, int i, int e, int32_t format) {
    const ba_kv_format f = ba_format_of(format);
    return rows->at[i] + (rows->offset + (ptrdiff_t)((size_t)e / (size_t)f.channels) * f.bytes);
}

INLINE vec times_scale(vec codes, vec scale, int32_t format) {
    return vec_mul(code_unit(format) == 1 ? codes : vec_mul(codes, vec_splat(code_unit(format))),
                   scale);
}

/* Applies the scales of n channels from e on, if the rows have any. */
INLINE vec with_scales(vec codes, const ba_rows *rows, int i, int e, int n, int32_t format) {
    if (!ba_takes_scale(format) || !rows->scale.at) return codes;
    const float *scales = (const float *)(rows->scale.at[i] + rows->scale.offset);
    return times_scale(codes,
                       rows->scale.stride ? load_elements((const char *)(scales + e),
                                                          sizeof *scales, BANDATTN_F32, n)
                                          : vec_splat(*scales),
                       format);
}

/* The next n channels from e on, at most VEC, of rows whose dense_format is the constant `format`.
 * In a block format e is a multiple of VEC. n is under VEC only with VEC_LOADS_PARTS. */
INLINE vec load_dense(const ba_rows *rows, int i, int e, int n, int32_t format) {
    const size_t in_block = (size_t)e % (size_t)ba_format_of(format).channels;
    return with_scales(vec_load_block(block_at(rows, i, e, format), in_block, n, format), rows, i,
                       e, n, format);
}

/* Two whole vectors. In a block format they start at a multiple of their size, and share the work
 * on the block's scale. */
INLINE void load_dense_pair(const ba_rows *rows, int i, int e, int32_t format, vec *x) {
    const char *block = block_at(rows, i, e, format);
    const size_t in_block = ba_has_blocks(format) ? (size_t)e & (BA_BLOCK_CHANNELS - 2 * VEC) : 0;
    UNROLL
    for (int half = 0; half < 2; half++)
        x[half] = with_scales(vec_load_block(block, in_block | (size_t)half * VEC, VEC, format),
                              rows, i, e + half * VEC, VEC, format);
}

/* The same for any quantised rows and any n. Only the codes must be dense for it to be vectorised.
 */
vec with_vec(ba_load_quantized)(const ba_rows *rows, int i, int e, int n);

/* row_load, for keys and values. */
INLINE vec cache_load(const ba_rows *rows, int i, int e, int n) {
    return ba_is_quantized(rows->dtype) ? with_vec(ba_load_quantized)(rows, i, e, n)
                                        : row_load(rows, i, e, n);
}

/* Widens n channels, from any e0 that load_dense_pair takes, of the rows begin <= i < end. They go
 * to the same rows of an f32 panel, padded with zeros to a whole vector. */
void with_vec(ba_pack_cache_rows)(const ba_rows *rows, int begin, int end, int e0, int n,
                                  float *panel, ptrdiff_t stride);

#endif
