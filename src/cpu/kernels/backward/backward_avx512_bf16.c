/* The backward pass with VDPBF16PS. */
#define BLOCK_KEYS 128
#define PANEL_ROWS 128
#define TILE_ROWS 512
#define KEY_MULTIPLE 2
#define PER_WORD 2
#define CELL_LINES 2
#define CELL_VECS 2
#include "cpu/kernels/backward/backward_template.h"

#include "cpu/kernels/backward/backward_pairs.h"
#include "cpu/kernels/common/gemm.h"

static inline void with_isa(gemm)(float *c, const float *left, ptrdiff_t stride, index_range lines,
                                  const float *right, index_range depth, ptrdiff_t width, bool adds,
                                  prefetcher *ahead) {
    gemm_bf16(width)->nn(c + lines.begin * width, left + lines.begin * stride + depth.begin / 2,
                         stride, lines.end - lines.begin, (depth.end - depth.begin) / 2,
                         right + depth.begin / 2 * width, adds, ahead);
}

const ba_backward_kernel ba_backward_avx512_bf16 = {BACKWARD_KERNEL};
