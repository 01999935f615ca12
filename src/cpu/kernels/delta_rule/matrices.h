/* Copies a matrix of any type and strides to f32 and back. One whose columns lie together is
 * transposed in registers: a contiguous state is such a matrix, and so is a convolution's output.
 */
#ifndef BA_CPU_MATRICES_H
#define BA_CPU_MATRICES_H

#include "cpu/kernels/common/rows.h"
#include "cpu/kernels/delta_rule/delta_kernel.h"

INLINE char *element_at(const ba_matrix *m, ptrdiff_t row, ptrdiff_t column) {
    return m->at + (row * m->row_stride + column * m->column_stride);
}

INLINE void prefetch_square(const ba_matrix *m, int row, int column) {
    if (row * ba_dtype_size(m->dtype) % 64) return;
    UNROLL
    for (ptrdiff_t i = 0; i < VEC; i++)
        prefetch_line((uintptr_t)element_at(m, row, column) +
                      (uintptr_t)(i * m->column_stride + m->ahead));
}

INLINE bool is_transposed(const ba_matrix *m) {
    const int size = ba_dtype_size(m->dtype);
    return m->row_stride == size && m->column_stride != size && m->rows > 1;
}

INLINE bool is_whole_square(const ba_matrix *m, int row, int column) {
    return m->dtype == BANDATTN_F32 && row + VEC <= m->rows && column + VEC <= m->columns;
}

INLINE void load_transposed(const ba_matrix *m, float *to, ptrdiff_t stride) {
    for (int column = 0; column < m->columns; column += VEC) {
        for (int row = 0; row < m->rows; row += VEC) {
            float square[VEC][VEC];
            const bool is_whole = is_whole_square(m, row, column);
            prefetch_square(m, row, column);
            for (int i = 0; !is_whole && i < VEC; i++)
                vec_store(square[i], column + i < m->columns
                                         ? load_elements(element_at(m, row, column + i),
                                                         m->row_stride, m->dtype, m->rows - row)
                                         : vec_splat(0));
            copy_transposed((char *)(to + row * stride + column), stride * (ptrdiff_t)sizeof *to,
                            is_whole ? element_at(m, row, column) : (char *)square,
                            is_whole ? m->column_stride : (ptrdiff_t)sizeof *square);
        }
    }
}

INLINE void store_transposed(const ba_matrix *m, const float *from, ptrdiff_t stride) {
    for (int column = 0; column < m->columns; column += VEC) {
        for (int row = 0; row < m->rows; row += VEC) {
            float square[VEC][VEC];
            const bool is_whole = is_whole_square(m, row, column);
            prefetch_square(m, row, column);
            copy_transposed(is_whole ? element_at(m, row, column) : (char *)square,
                            is_whole ? m->column_stride : (ptrdiff_t)sizeof *square,
                            (const char *)(from + row * stride + column),
                            stride * (ptrdiff_t)sizeof *from);
            for (int i = 0; !is_whole && i < min_int(VEC, m->columns - column); i++)
                store_elements(element_at(m, row, column + i), m->row_stride, m->dtype,
                               m->rows - row, vec_load(square[i]));
        }
    }
}

INLINE void load_rows(ba_matrix m, float *to, ptrdiff_t stride, const int32_t dense_type) {
    if (dense_type) m.dtype = dense_type, m.column_stride = ba_dtype_size(dense_type);
    for (int row = 0; row < m.rows; row++) {
        for (int column = 0; column < m.columns; column += VEC) {
            vec_store(to + row * stride + column,
                      load_elements(element_at(&m, row, column), m.column_stride, m.dtype,
                                    m.columns - column));
        }
    }
}

INLINE void store_rows(ba_matrix m, const float *from, ptrdiff_t stride, const int32_t dense_type) {
    if (dense_type) m.dtype = dense_type, m.column_stride = ba_dtype_size(dense_type);
    for (int row = 0; row < m.rows; row++) {
        for (int column = 0; column < m.columns; column += VEC) {
            store_elements(element_at(&m, row, column), m.column_stride, m.dtype,
                           m.columns - column, vec_load(from + row * stride + column));
        }
    }
}

/* The C library copies one block faster than vectors do, without reading the lines that it fills.
 */
static void with_isa(load_matrix)(const ba_matrix *given, float *to, ptrdiff_t stride) {
    const ba_matrix m = *given;
    if (ba_is_one_block(&m, stride))
        memcpy(to, m.at, (size_t)(m.rows * m.row_stride));
    else if (ba_has_dense_floats(&m))
        load_rows(m, to, stride, BANDATTN_F32);
    else if (is_transposed(&m))
        load_transposed(&m, to, stride);
    else
        load_rows(m, to, stride, 0);
}

static void with_isa(store_matrix)(const ba_matrix *given, const float *from, ptrdiff_t stride) {
    const ba_matrix m = *given;
    if (ba_is_one_block(&m, stride))
        memcpy(m.at, from, (size_t)(m.rows * m.row_stride));
    else if (ba_has_dense_floats(&m))
        store_rows(m, from, stride, BANDATTN_F32);
    else if (is_transposed(&m))
        store_transposed(&m, from, stride);
    else
        store_rows(m, from, stride, 0);
}

#endif
