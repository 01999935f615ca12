/* The backward kernel on AMX. A strip is two tile registers (TMMs) wide, and a product takes two
 * TMMs of lines at a time, so that four accumulators need one load for each multiply. */
#define STRIP_VECS 2
/* Deep products spread the cost of loading and storing C: 128 keys for dQ, 256 rows for dK, dV. */
#define BLOCK_KEYS 128
#define PANEL_ROWS 256
#define TILE_ROWS 512
#define KEY_MULTIPLE 32
#define PER_WORD 2
#define CELL_LINES 2
#define CELL_VECS 2
#include "cpu/kernels/backward/backward_template.h"

#include "cpu/kernels/backward/backward_pairs.h"
#include "cpu/kernels/simd/tiles_amx.h"

static __attribute__((noinline)) void with_isa(gemm)(float *c, const float *left, ptrdiff_t stride,
                                                     index_range lines, const float *right,
                                                     index_range depth, ptrdiff_t width, bool adds,
                                                     prefetcher *ahead) {
    const ptrdiff_t left_bytes = 4 * stride, bytes = 4 * width;
    __asm__ volatile("" ::: "memory"); /* GCC's tile loads do not say that they read memory */
    for (ptrdiff_t line = lines.begin; line < lines.end; line += PAIR) {
        float *upper = c + line * width, *lower = upper + VEC * width;
        prefetch_some(ahead);
        if (adds) {
            _tile_loadd(0, upper, bytes);
            _tile_loadd(1, upper + VEC, bytes);
            _tile_loadd(2, lower, bytes);
            _tile_loadd(3, lower + VEC, bytes);
        } else {
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
        }
        for (ptrdiff_t word = depth.begin / 2; word < depth.end / 2; word += VEC) {
            const float *a = left + line * stride + word, *b = right + word * width;
            /* The left streams from L2; the hint keeps it from pushing the right out of L1. */
            _tile_stream_loadd(4, a, left_bytes);
            _tile_loadd(6, b, bytes);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, b + VEC, bytes);
            _tile_dpbf16ps(1, 4, 7);
            _tile_stream_loadd(5, a + VEC * stride, left_bytes);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, upper, bytes);
        _tile_stored(1, upper + VEC, bytes);
        _tile_stored(2, lower, bytes);
        _tile_stored(3, lower + VEC, bytes);
    }
}

const ba_backward_kernel ba_backward_amx = {BACKWARD_KERNEL, .enter = with_isa(configure_tiles),
                                            .leave = with_isa(release_tiles)};
