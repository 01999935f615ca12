/* The backward pass with BFMMLA. Every strip is one panel of 8 lines wide. */
#define STRIP_VECS 2
#define BLOCK_KEYS 128
#define PANEL_ROWS 128
#define TILE_ROWS 512
#define KEY_MULTIPLE 8
#define PER_WORD 2
#define CELL_LINES 4
#define CELL_VECS 2
#include "cpu/kernels/backward/backward_template.h"
#include "cpu/kernels/simd/fragments_neon.h"

INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth,
                     vec cell[CELL_LINES][CELL_VECS]) {
    fragment *to = (fragment *)(at + (line - line % LINES) * stride) + depth + line % LINES / 2;
    UNROLL
    for (ptrdiff_t v = 0; v < CELL_VECS; v++) {
        to[v * VEC] = fragment_of(cell[0][v], cell[1][v]);
        to[v * VEC + 1] = fragment_of(cell[2][v], cell[3][v]);
    }
}

INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane,
                      vec cell[CELL_LINES][CELL_VECS]) {
    (void)width;
    UNROLL
    for (int v = 0; v < CELL_VECS; v++) {
        vec lines[VEC] = {cell[0][v], cell[1][v], cell[2][v], cell[3][v]};
        store_transposed((fragment *)at + depth + (lane + v * VEC) / 2, lines);
    }
}

static __attribute__((noinline)) void with_isa(gemm)(float *c, const float *left, ptrdiff_t stride,
                                                     index_range lines, const float *right,
                                                     index_range depth, ptrdiff_t width, bool adds,
                                                     prefetcher *ahead) {
    const vec ones[STRIP_VECS] = {vec_splat(1), vec_splat(1)};
    for (ptrdiff_t line = lines.begin; line < lines.end; line += LINES) {
        prefetch_some(ahead);
        micro_kernel(c + line * width, (const fragment *)(left + line * stride) + depth.begin,
                     (const fragment *)right + depth.begin, depth.end - depth.begin,
                     adds ? ones : NULL);
    }
}

const ba_backward_kernel ba_backward_neon_bf16 = {BACKWARD_KERNEL};
