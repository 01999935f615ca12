/* Template, which only backward_template.h includes: packs the operands of the five products. Each
 * product is
 *
 *     C (lines x lanes)  +=  left (lines x depth)  right (depth x lanes)
 *
 * where the lanes of C and of the right operand are divided into strips, as in strip.h.
 *
 * Parameters. The kernel's file defines these macros first:
 *
 *   PER_WORD                 the numbers of an operand in 32 bits: 1 for f32, 2 for bf16
 *   CELL_LINES, CELL_VECS    a cell: the lines and vectors of f32 that are packed at once
 *
 * and after the include, the two functions that are declared below. */
#ifndef BA_CPU_BACKWARD_PACKING_TEMPLATE_H
#define BA_CPU_BACKWARD_PACKING_TEMPLATE_H

#include "cpu/kernels/backward_kernel.h"
#include "cpu/kernels/common/strip.h"

/* Packs a cell into a left operand. The cell's vectors run along the depth. */
INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth,
                     vec cell[CELL_LINES][CELL_VECS]);

/* Packs a cell into one strip of a right operand. The cell's lines run along the depth. */
INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane,
                      vec cell[CELL_LINES][CELL_VECS]);

enum { PATCH = CELL_VECS * VEC }; /* operands are padded with zeros to squares of this side */

/* Unrolling gains only where it keeps a patch in registers. */
#if CELL_VECS * CELL_VECS * VEC <= 16
#define UNROLL_PATCH UNROLL
#else
#define UNROLL_PATCH _Pragma("GCC unroll 2")
#endif

INLINE ptrdiff_t padded(int channels) { return round_up(channels, BA_CHANNEL_PAD); }

INLINE ptrdiff_t left_stride(int depth) { return panel_stride(round_up(depth, PATCH) / PER_WORD); }

/* The width of the strip that starts at `lane`. */
INLINE ptrdiff_t strip_width(int lanes, int lane) {
    return min_int(STRIP_ROWS, round_up(lanes, PATCH) - lane);
}

/* A matrix in memory, with room for `depth` numbers along the summed axis. */
typedef struct matrix {
    float *at;
    int depth;
    int lanes; /* 0 for a left operand */
} matrix;

INLINE float *strip_at(matrix m, int lane) { return m.at + (ptrdiff_t)lane * m.depth / PER_WORD; }

/* Pads a patch with zeros, for a tensor of any strides. */
static __attribute__((noinline)) void with_isa(load_edge_patch)(const ba_rows *rows,
                                                                index_range given, int row,
                                                                int channel, int channels,
                                                                vec x[PATCH][CELL_VECS]) {
#pragma GCC unroll 1
    for (int i = 0; i < PATCH; i++) {
        const bool there = row + i >= given.begin && row + i < given.end && rows->at[row + i];
        for (int v = 0, e = channel; v < CELL_VECS; v++, e += VEC)
            x[i][v] =
                there && e < channels ? row_load(rows, row + i, e, channels - e) : vec_splat(0);
    }
}

INLINE void load_patch(const ba_rows *rows, index_range given, int row, int channel, int channels,
                       vec x[PATCH][CELL_VECS], const int32_t dtype) {
    if (!dtype) {
        vec edge[PATCH][CELL_VECS]; /* The address of x itself would keep it out of registers. */
        with_isa(load_edge_patch)(rows, given, row, channel, channels, edge);
        UNROLL_PATCH
        for (int n = 0; n < PATCH * CELL_VECS; n++)
            x[n / CELL_VECS][n % CELL_VECS] = edge[n / CELL_VECS][n % CELL_VECS];
        return;
    }
    UNROLL_PATCH
    for (int i = 0; i < PATCH; i++) {
        UNROLL
        for (int v = 0; v < CELL_VECS; v++)
            x[i][v] = vec_load_as(dense_row_at(rows, row + i, channel + v * VEC, dtype), dtype);
    }
}

INLINE bool has_whole_patch(const ba_rows *rows, index_range given, int row) {
    bool whole = row >= given.begin && row + PATCH <= given.end;
    for (int i = 0; whole && i < PATCH; i++)
        whole = rows->at[row + i];
    return whole;
}

INLINE void transpose_patch(vec x[PATCH][CELL_VECS]) {
    vec squares[CELL_VECS][CELL_VECS][VEC];
    UNROLL_PATCH
    for (int n = 0; n < CELL_VECS * CELL_VECS; n++) {
        vec *square = squares[n % CELL_VECS][n / CELL_VECS];
        UNROLL
        for (int i = 0; i < VEC; i++)
            square[i] = x[n / CELL_VECS * VEC + i][n % CELL_VECS];
        vec_transpose(square);
    }
    UNROLL_PATCH
    for (int i = 0; i < PATCH; i++) {
        UNROLL
        for (int v = 0; v < CELL_VECS; v++)
            x[i][v] = squares[i / VEC][v][i % VEC];
    }
}

INLINE void put_patch(matrix to, int line, int across, vec x[PATCH][CELL_VECS]) {
    const int lane = across % STRIP_ROWS;
    UNROLL_PATCH
    for (int i = 0; i < PATCH; i += CELL_LINES) {
        if (to.lanes)
            put_right(strip_at(to, across - lane), strip_width(to.lanes, across - lane), line + i,
                      lane, x + i);
        else
            put_left(to.at, left_stride(to.depth), line + i, across, x + i);
    }
}

/* Packs the rows of a tensor as the lines of a left operand, or along the depth of a right one.
 * With `transposed` its channels take that place, and are multiplied by `factor`. */
static void with_isa(pack)(matrix to, const ba_rows *from, index_range given, int channels,
                           bool transposed, float factor) {
    const ba_rows rows = *from;
    for (int row = given.begin / PATCH * PATCH; row < given.end; row += PATCH) {
        const int whole =
            has_whole_patch(&rows, given, row) ? dense_channels(&rows, channels, PATCH) : 0;
        for (int channel = 0; channel < channels; channel += PATCH) {
            vec x[PATCH][CELL_VECS];
            const int32_t dtype = channel < whole ? rows.dtype : 0;
            WITH_FLOAT_TYPE(dtype, load_patch, &rows, given, row, channel, channels, x);
            if (!transposed) {
                put_patch(to, row, channel, x);
                continue;
            }
            UNROLL_PATCH
            for (int n = 0; n < PATCH * CELL_VECS; n++)
                x[n / CELL_VECS][n % CELL_VECS] =
                    vec_mul(x[n / CELL_VECS][n % CELL_VECS], vec_splat(factor));
            transpose_patch(x);
            put_patch(to, channel, row, x);
        }
    }
}

#endif
