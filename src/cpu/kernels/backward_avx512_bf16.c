/* The backward pass with VDPBF16PS. */
#include "cpu/kernels/backward_pairs.h"

#define multiply_add multiply_add_pairs
#include "cpu/kernels/product.h"

enum { BLOCK_KEYS = 128, GROUP_ROWS = 128, TILE_ROWS = 512, KEY_STEP = 2 };

INLINE void multiply_ranges(float *c, const float *left, ptrdiff_t stride, key_span lines,
                            const float *right, key_span depth, ptrdiff_t width, bool adds,
                            prefetcher *ahead) {
    dot_lines(c + lines.first * width, left + lines.first * stride + depth.first / 2, stride,
              lines.last - lines.first, (depth.last - depth.first) / 2,
              right + depth.first / 2 * width, width, adds, ahead);
}

#include "cpu/kernels/backward_step.h"

const ba_backward_kernel ba_backward_avx512_bf16 = {BACKWARD_KERNEL};
