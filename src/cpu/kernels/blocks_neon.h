/* Operands for Arm's BFMMLA, which multiplies two blocks of 2 lines by 4 numbers along the summed
 * axis. They are laid out as runs of 8 lines: for each 4 numbers of depth, four such blocks side by
 * side. */
#ifndef BA_CPU_BLOCKS_NEON_H
#define BA_CPU_BLOCKS_NEON_H

#define STRIP_VECS 2
#include "cpu/kernels/draws.h"

enum { LINES = 8, BLOCKS = LINES / 2 };

typedef bfloat16x8_t block;

INLINE block block_of(vec first, vec second) {
    return vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second);
}

/* Four vectors along the depth become two blocks, in which their lanes are the lines. */
INLINE void store_transposed(block *to, vec *v) {
    vec_transpose(v);
    to[0] = block_of(v[0], v[1]);
    to[1] = block_of(v[2], v[3]);
}

/* Eight lines of a strip: C = A B, or C = diag(decay) C + A B. */
INLINE void multiply(float *c, const block *a, const block *b, ptrdiff_t depth, const vec *decay) {
    vec sum[BLOCKS][BLOCKS];
    UNROLL
    for (int i = 0; i < BLOCKS * BLOCKS; i++)
        sum[i / BLOCKS][i % BLOCKS] = vec_splat(0);
    for (const block *end = a + depth; a != end; a += BLOCKS, b += BLOCKS) {
        UNROLL
        for (int i = 0; i < BLOCKS * BLOCKS; i++)
            sum[i / BLOCKS][i % BLOCKS] =
                vbfmmlaq_f32(sum[i / BLOCKS][i % BLOCKS], a[i / BLOCKS], b[i % BLOCKS]);
    }
    /* A sum holds two rows of one line, and then of the next. */
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)LINES * STRIP_VECS; i++) {
        const vec *pair = &sum[i / STRIP_VECS / 2][i % STRIP_VECS * 2];
        const vec x = i / STRIP_VECS % 2 ? vec_high_halves(pair[0], pair[1])
                                         : vec_low_halves(pair[0], pair[1]);
        vec_store(c + i * VEC,
                  decay ? vec_fma(vec_load(c + i * VEC), decay[i % STRIP_VECS], x) : x);
    }
}

#endif
