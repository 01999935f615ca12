/* put_left and put_right of backward_template.h for AMX and AVX512-BF16, whose operands are pairs
 * of bf16 along the summed axis. */
#ifndef BA_CPU_BACKWARD_PAIRS_H
#define BA_CPU_BACKWARD_PAIRS_H

#include "cpu/kernels/simd/pairs_avx512.h"

_Static_assert(PER_WORD == 2 && CELL_LINES == 2 && CELL_VECS == 2, "cells are 2 x 2 vectors");

INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth,
                     vec cell[CELL_LINES][CELL_VECS]) {
    UNROLL
    for (int i = 0; i < CELL_LINES; i++)
        vec_store(at + (line + i) * stride + depth / 2,
                  _mm512_castsi512_ps(__extension__(__m512i)
                                          _mm512_cvtne2ps_pbh(cell[i][1], cell[i][0])));
}

INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane,
                      vec cell[CELL_LINES][CELL_VECS]) {
    UNROLL
    for (ptrdiff_t v = 0; v < CELL_VECS; v++)
        vec_store(at + depth / 2 * width + lane + v * VEC,
                  interleave_lines(cell[0][v], cell[1][v]));
}

#endif
