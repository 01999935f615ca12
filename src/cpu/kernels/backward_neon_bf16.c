/* The backward pass with BFMMLA. Every strip is one run of 8 lines wide. */
#include "cpu/kernels/blocks_neon.h"

enum { BLOCK_KEYS = 128, GROUP_ROWS = 128, TILE_ROWS = 512 };
enum { PER_WORD = 2, CELL_LINES = VEC, CELL_VECS = 2, KEY_STEP = LINES };

INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth, vec cell[VEC][2]) {
    block *to = (block *)(at + (line - line % LINES) * stride) + depth + line % LINES / 2;
    UNROLL
    for (ptrdiff_t v = 0; v < CELL_VECS; v++) {
        to[v * VEC] = block_of(cell[0][v], cell[1][v]);
        to[v * VEC + 1] = block_of(cell[2][v], cell[3][v]);
    }
}

INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane, vec cell[VEC][2]) {
    (void)width;
    UNROLL
    for (int v = 0; v < CELL_VECS; v++) {
        vec lines[VEC] = {cell[0][v], cell[1][v], cell[2][v], cell[3][v]};
        store_transposed((block *)at + depth + (lane + v * VEC) / 2, lines);
    }
}

static __attribute__((noinline)) void multiply_ranges(float *c, const float *left, ptrdiff_t stride,
                                                      key_span lines, const float *right,
                                                      key_span depth, ptrdiff_t width, bool adds,
                                                      prefetcher *ahead) {
    const vec ones[STRIP_VECS] = {vec_splat(1), vec_splat(1)};
    for (ptrdiff_t line = lines.first; line < lines.last; line += LINES) {
        prefetch_turn(ahead);
        multiply(c + line * width, (const block *)(left + line * stride) + depth.first,
                 (const block *)right + depth.first, depth.last - depth.first, adds ? ones : NULL);
    }
}

#include "cpu/kernels/backward_step.h"

const ba_backward_kernel ba_backward_neon_bf16 = {BACKWARD_KERNEL};
