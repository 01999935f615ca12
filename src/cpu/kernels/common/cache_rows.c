#include "cpu/kernels/common/cache_rows.h"

__attribute__((noinline)) vec with_vec(ba_load_quantized)(const ba_rows *rows, int i, int e,
                                                          int n) {
    const char *row = rows->at[i] + rows->offset;
    vec x;
    if (n < VEC || !rows_are_dense(rows)) {
        float lanes[VEC] = {0};
        for (int lane = 0; lane < min_int(n, VEC); lane++)
            lanes[lane] =
                ba_load_channel(rows->dtype, row, rows->stride, e + lane) / code_unit(rows->dtype);
        x = vec_load(lanes);
    } else {
        const size_t in_block = ba_has_blocks(rows->dtype) ? (size_t)e % BA_BLOCK_CHANNELS : 0;
        x = vec_load_block(row + ba_row_bytes(rows->dtype, e), in_block, VEC, rows->dtype);
    }
    if (!rows->scale.at) return x;
    const char *scales = rows->scale.at[i] + (rows->scale.offset + e * rows->scale.stride);
    const vec scale = rows->scale.stride
                          ? load_elements(scales, rows->scale.stride, rows->scale.dtype, n)
                          : vec_splat((float)ba_load_real(scales, rows->scale.dtype));
    return times_scale(x, scale, rows->dtype);
}

INLINE void pack_dense_rows(const ba_rows *given, int begin, int end, int e0, int n, float *panel,
                            ptrdiff_t stride, const int32_t format) {
    const ba_rows rows = *given;
    for (int i = begin; i < end; i++) {
        float *to = panel + i * stride;
        int e = 0;
        for (; e + 2 * VEC <= n; e += 2 * VEC) {
            vec x[2];
            load_dense_pair(&rows, i, e0 + e, format, x);
            vec_store(to + e, x[0]);
            vec_store(to + e + VEC, x[1]);
        }
        for (; e < n && (LOADS_TAILS || e + VEC <= n); e += VEC)
            vec_store(to + e, load_dense(&rows, i, e0 + e, n - e, format));
        if (e < n) vec_store(to + e, cache_load(given, i, e0 + e, n - e));
    }
}

void with_vec(ba_pack_cache_rows)(const ba_rows *rows, int begin, int end, int e0, int n,
                                  float *panel, ptrdiff_t stride) {
#define PACK_CASE(name, id, ...) \
    case id: pack_dense_rows(rows, begin, end, e0, n, panel, stride, id); return;
    switch (dense_format(rows)) {
        BA_KV_FORMATS(PACK_CASE)
    default: break;
    }
    for (int i = begin; i < end; i++)
        for (int e = 0; e < n; e += VEC)
            vec_store(panel + i * stride + e, cache_load(rows, i, e0 + e, n - e));
}
