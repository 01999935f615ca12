/* One row to and from f32, for the calls that work row by row. */
#include "cpu/kernels/common/cache_rows.h"

static void with_isa(widen)(const ba_view *t, const char *row, int n, float *to) {
    const ptrdiff_t stride = t->stride[3];
    const int32_t dtype = t->dtype;
    for (int e = 0; e < n; e += VEC)
        vec_store(to + e, load_elements(row + e * stride, stride, dtype, n - e));
}

static void with_isa(narrow)(const ba_view *t, char *row, int n, const float *from) {
    const ba_rows rows = {.at = &row, .stride = t->stride[3], .dtype = t->dtype};
    for (int e = 0; e < n; e += VEC)
        row_store(&rows, 0, e, n - e, vec_load(from + e));
}

static void with_isa(dequantize)(const ba_rows *cache, int begin, int end, int n, float *panel,
                                 ptrdiff_t stride) {
    with_vec(ba_pack_cache_rows)(cache, begin, end, 0, n, panel, stride);
}

const ba_converter table_for_isa(ba_convert) = {with_isa(widen), with_isa(narrow),
                                                with_isa(dequantize)};
