/* The backward pass on FMA units. */
#include "cpu/kernels/draws.h"

#define multiply_add vec_fma
#include "cpu/kernels/product.h"

enum { BLOCK_KEYS = 128, GROUP_ROWS = DEPTH, TILE_ROWS = 256 };
enum { PER_WORD = 1, CELL_LINES = 1, CELL_VECS = 1, KEY_STEP = 1 };

INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth, vec cell[1][1]) {
    vec_store(at + line * stride + depth, cell[0][0]);
}

INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane, vec cell[1][1]) {
    vec_store(at + depth * width + lane, cell[0][0]);
}

INLINE void multiply_ranges(float *c, const float *left, ptrdiff_t stride, key_span lines,
                            const float *right, key_span depth, ptrdiff_t width, bool adds,
                            prefetcher *ahead) {
    dot_lines(c + lines.first * width, left + lines.first * stride + depth.first, stride,
              lines.last - lines.first, depth.last - depth.first, right + depth.first * width,
              width, adds, ahead);
}

/* The left operand is broadcast, so it can be read either way. */
#define LEFT_TRANSPOSES
INLINE void multiply_transposed(float *c, const float *left, ptrdiff_t stride, key_span lines,
                                const float *right, key_span depth, ptrdiff_t width,
                                prefetcher *ahead) {
    float ones[STRIP_ROWS];
    for (int i = 0; i < STRIP_ROWS; i++)
        ones[i] = 1;
    sum_values(c + lines.first * width, ones, left + depth.first * stride + lines.first, stride,
               lines.last - lines.first, right + depth.first * width, depth.last - depth.first,
               width, ahead);
}

#include "cpu/kernels/backward_step.h"

const ba_backward_kernel BA_FOR_ISA(ba_backward) = {BACKWARD_KERNEL};
