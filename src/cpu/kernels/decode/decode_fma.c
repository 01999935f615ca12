/* The decode kernel on FMA units. */
#define PER_WORD 1
/* Each of these costs 19 functions in each instruction set. Any other format is widened into a
 * panel first, so add one here only where a benchmark shows the gain. */
#define DIRECT_TYPES(X) BA_ELEMENT_FORMATS(X) X(q8_0, BANDATTN_Q8_0, ) X(q4_0, BANDATTN_Q4_0, )
#include "cpu/kernels/decode/decode_template.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return vec_fma(a, b, c); }

INLINE vec load_words(const ba_rows *rows, int row, int e, int n, vec factor) {
    return vec_mul(cache_load(rows, row, e, n), factor);
}

INLINE void pack_words(const ba_rows *rows, int keys, int e, int n, float *panel,
                       ptrdiff_t stride) {
    with_vec(ba_pack_cache_rows)(rows, 0, keys, e, n, panel, stride);
}

INLINE int32_t direct_type(const ba_rows *rows) {
    switch (rows->dtype) {
        DIRECT_TYPES(BA_CASE_OF)
        return dense_format(rows);
    default: return 0;
    }
}

INLINE vec load_key(const ba_rows *k, int key, int e, int n, int32_t type) {
    return load_dense(k, key, e, n, type);
}

INLINE void load_values(const ba_rows *v, int key, int e, vec *x, int32_t type) {
    if (ba_is_quantized(type))
        load_dense_pair(v, key, e, type, x);
    else
        vec_load_pair(dense_row_at(v, key, e, type), type, x);
}

INLINE void order_channels(vec *x, int32_t v_dtype) { vec_pair_order(x, v_dtype); }

INLINE void pack_weights(float *weights, index_range keys) {
    (void)weights;
    (void)keys;
}

const ba_kernel table_for_isa(ba_decode) = {DECODE_KERNEL};
