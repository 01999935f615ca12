/* Where kernels read and write the caller's tensors: any type, any stride, and never a byte past
 * the end of a row. cache_rows.h adds the quantised formats. */
#ifndef BA_CPU_ROWS_H
#define BA_CPU_ROWS_H

#include "cpu/kernels/kernel.h"
#include "cpu/kernels/simd/vec.h"

#ifdef VEC_LOADS_PARTS
enum { LOADS_TAILS = true };
#else
enum { LOADS_TAILS = false };
#endif

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int round_up(int a, int b) { return (a + b - 1) / b * b; }

typedef struct index_range {
    int begin, end;
} index_range;

/* Rounds a range of keys outwards, for instructions that take several keys at once. The multiples
 * count from the start of the block, so the same keys are summed together in every call. */
INLINE index_range round_out(index_range keys, int multiple) {
    return (index_range){keys.begin / multiple * multiple, round_up(keys.end, multiple)};
}

INLINE char *row_at(const ba_rows *rows, int i, int e) {
    return rows->at[i] + (rows->offset + e * rows->stride);
}

/* The same for dense rows of a type that is a constant. */
INLINE const char *dense_row_at(const ba_rows *rows, int i, int e, int32_t dtype) {
    return rows->at[i] + (rows->offset + (ptrdiff_t)e * ba_dtype_size(dtype));
}

INLINE bool rows_are_dense(const ba_rows *rows) {
    return rows->stride == ba_dtype_size(rows->dtype);
}

INLINE vec vec_load_as(const void *p, int32_t dtype) {
    switch (dtype) {
    case BANDATTN_F32: return vec_load(p);
    case BANDATTN_F16: return vec_load_f16(p);
    case BANDATTN_BF16: return vec_load_bf16(p);
    case BANDATTN_BOOL: return vec_load_bool(p);
    default: return vec_splat(NAN);
    }
}

INLINE void vec_store_as(void *p, int32_t dtype, vec v) {
    switch (dtype) {
    case BANDATTN_F32: vec_store(p, v); break;
    case BANDATTN_F16: vec_store_f16(p, v); break;
    case BANDATTN_BF16: vec_store_bf16(p, v); break;
    default: break;
    }
}

static __attribute__((noinline, cold, unused)) void
with_isa(gather)(float *to, const char *from, ptrdiff_t stride, int32_t dtype, int n) {
    for (int e = 0; e < VEC; e++)
        to[e] = e < n ? (float)ba_load_real(from + e * stride, dtype) : 0;
}

/* Loads the next n elements, at most VEC, and fills the other lanes with zeros. */
INLINE vec load_elements(const char *p, ptrdiff_t stride, int32_t dtype, int n) {
    const bool dense = stride == ba_dtype_size(dtype);
    if (dense && n >= VEC) return vec_load_as(p, dtype);
#ifdef VEC_LOADS_PARTS
    if (dense && dtype != BANDATTN_BOOL) return vec_load_part(p, dtype, n);
#endif
    float lanes[VEC];
    with_isa(gather)(lanes, p, stride, dtype, n);
    return vec_load(lanes);
}

INLINE vec row_load(const ba_rows *rows, int i, int e, int n) {
    return load_elements(row_at(rows, i, e), rows->stride, rows->dtype, n);
}

/* Two vectors, in whichever order of lanes is cheapest for the type. */
INLINE void vec_load_pair(const char *p, int32_t dtype, vec *x) {
#ifdef VEC_MIXES_BF16
    if (dtype == BANDATTN_BF16) {
        vec_load_mixed_bf16(p, x);
        return;
    }
#endif
    x[0] = vec_load_as(p, dtype);
    x[1] = vec_load_as(p + (ptrdiff_t)VEC * ba_dtype_size(dtype), dtype);
}

/* Takes two vectors into that order, or back out of it. Returns whether that changes them. */
INLINE bool vec_pair_order(vec *x, int32_t dtype) {
#ifdef VEC_MIXES_BF16
    if (dtype == BANDATTN_BF16) {
        vec_mix(x);
        return true;
    }
#endif
    (void)x;
    (void)dtype;
    return false;
}

static __attribute__((noinline, unused)) void
with_isa(scatter)(char *to, const float *from, ptrdiff_t stride, int32_t dtype, int n) {
#pragma GCC unroll 1
    for (int e = 0; e < min_int(n, VEC); e++)
        ba_store_real(to + e * stride, dtype, from[e]);
}

/* Stores the first n lanes, at most VEC. */
INLINE void store_elements(char *p, ptrdiff_t stride, int32_t dtype, int n, vec v) {
    if (n >= VEC && stride == ba_dtype_size(dtype)) {
        vec_store_as(p, dtype, v);
        return;
    }
    float lanes[VEC];
    vec_store(lanes, v);
    with_isa(scatter)(p, lanes, stride, dtype, n);
}

INLINE void row_store(const ba_rows *rows, int i, int e, int n, vec v) {
    store_elements(row_at(rows, i, e), rows->stride, rows->dtype, n, v);
}

/* Copies a square of VEC by VEC floats. The strides count bytes. */
INLINE void copy_transposed(char *to, ptrdiff_t to_stride, const char *from,
                            ptrdiff_t from_stride) {
    vec v[VEC];
    UNROLL
    for (int i = 0; i < VEC; i++)
        v[i] = vec_load(from + i * from_stride);
    vec_transpose(v);
    UNROLL
    for (int i = 0; i < VEC; i++)
        vec_store(to + i * to_stride, v[i]);
}

/* Calls function(..., dtype) with the type as a constant, so that each float type gets its own
 * loop. Any other type arrives as 0, which no loader takes for a float. */
#define WITH_FLOAT_TYPE(dtype, function, ...)                          \
    ((dtype) == BANDATTN_F32    ? function(__VA_ARGS__, BANDATTN_F32)  \
     : (dtype) == BANDATTN_F16  ? function(__VA_ARGS__, BANDATTN_F16)  \
     : (dtype) == BANDATTN_BF16 ? function(__VA_ARGS__, BANDATTN_BF16) \
                                : function(__VA_ARGS__, 0))

INLINE int32_t dense_type(const ba_rows *rows) { return rows_are_dense(rows) ? rows->dtype : 0; }

/* How many of a row's first channels can be loaded or stored `multiple` at a time. */
INLINE int dense_channels(const ba_rows *rows, int channels, int multiple) {
    return rows_are_dense(rows) ? channels / multiple * multiple : 0;
}

/* For a function that WITH_FLOAT_TYPE calls on the dense type: the rows with their type and stride
 * as constants, unless `dtype` is 0. */
INLINE ba_rows with_type(const ba_rows *rows, const int32_t dtype) {
    ba_rows typed = *rows;
    if (dtype) {
        typed.dtype = dtype;
        typed.stride = ba_dtype_size(dtype);
    }
    return typed;
}

#ifndef PREFETCH_LOCALITY
#define PREFETCH_LOCALITY 3 /* to L1 */
#endif

/* Any address will do: a prefetch neither faults nor counts as a read. */
INLINE void prefetch_line(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, PREFETCH_LOCALITY);
}

INLINE void prefetch_bytes(const char *p, int bytes) {
    for (uintptr_t at = (uintptr_t)p & ~(uintptr_t)63; at < (uintptr_t)(p + bytes); at += 64)
        prefetch_line(at);
}

INLINE ba_rows rows_of_head(const ba_rows *rows, int head) {
    ba_rows own = *rows;
    own.offset += head * rows->head_stride;
    own.scale.offset += head * rows->scale.head_stride;
    return own;
}

/* Floats from row to row of a panel: an odd number of cache lines, so that reading down a column
 * uses every set of the cache. */
INLINE ptrdiff_t panel_stride(int n) { return round_up(n, 16) | 16; }

#endif
