/* The backward pass on FMA units. */
#define BLOCK_KEYS 128
#define PANEL_ROWS 128
#define TILE_ROWS 256
#define KEY_MULTIPLE 1
#define PER_WORD 1
#define CELL_LINES 1
#define CELL_VECS 1
#define LEFT_TRANSPOSES
#include "cpu/kernels/backward/backward_template.h"
#include "cpu/kernels/common/gemm.h"

INLINE void put_left(float *at, ptrdiff_t stride, int line, int depth,
                     vec cell[CELL_LINES][CELL_VECS]) {
    vec_store(at + line * stride + depth, cell[0][0]);
}

INLINE void put_right(float *at, ptrdiff_t width, int depth, int lane,
                      vec cell[CELL_LINES][CELL_VECS]) {
    vec_store(at + depth * width + lane, cell[0][0]);
}

static inline void with_isa(gemm)(float *c, const float *left, ptrdiff_t stride, index_range lines,
                                  const float *right, index_range depth, ptrdiff_t width, bool adds,
                                  prefetcher *ahead) {
    gemm_f32(width)->nn(c + lines.begin * width, left + lines.begin * stride + depth.begin, stride,
                        lines.end - lines.begin, depth.end - depth.begin,
                        right + depth.begin * width, adds, ahead);
}

/* The left operand is broadcast, so it can be read either way. */
INLINE void gemm_left_transposed(float *c, const float *left, ptrdiff_t stride, index_range lines,
                                 const float *right, index_range depth, ptrdiff_t width,
                                 prefetcher *ahead) {
    float ones[STRIP_ROWS];
    for (int i = 0; i < STRIP_ROWS; i++)
        ones[i] = 1;
    gemm_f32(width)->tn(c + lines.begin * width, ones, left + depth.begin * stride + lines.begin,
                        stride, lines.end - lines.begin, right + depth.begin * width,
                        depth.end - depth.begin, ahead);
}

const ba_backward_kernel table_for_isa(ba_backward) = {BACKWARD_KERNEL};
