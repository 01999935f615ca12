/* Operands for Arm's BFMMLA, which multiplies two fragments of 2 lines by 4 numbers along the
 * summed axis. They are packed in panels of 8 lines: four fragments for each 4 numbers of depth. */
#ifndef BA_CPU_FRAGMENTS_NEON_H
#define BA_CPU_FRAGMENTS_NEON_H

#include "cpu/kernels/common/dropout_mask.h"

enum { LINES = 8, FRAGMENTS = LINES / 2 };
_Static_assert((int)STRIP_ROWS == LINES, "a strip must be one panel wide");

typedef bfloat16x8_t fragment;

INLINE fragment fragment_of(vec first, vec second) {
    return vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second);
}

/* Four vectors along the depth become two fragments, in which their lanes are the lines. */
INLINE void store_transposed(fragment *to, vec *v) {
    vec_transpose(v);
    to[0] = fragment_of(v[0], v[1]);
    to[1] = fragment_of(v[2], v[3]);
}

/* Eight lines of a strip: C = A B, or C = diag(rescale) C + A B. */
INLINE void micro_kernel(float *c, const fragment *a, const fragment *b, ptrdiff_t depth,
                         const vec *rescale) {
    vec acc[FRAGMENTS][FRAGMENTS];
    UNROLL
    for (int i = 0; i < FRAGMENTS * FRAGMENTS; i++)
        acc[i / FRAGMENTS][i % FRAGMENTS] = vec_splat(0);
    for (const fragment *end = a + depth; a != end; a += FRAGMENTS, b += FRAGMENTS) {
        UNROLL
        for (int i = 0; i < FRAGMENTS * FRAGMENTS; i++)
            acc[i / FRAGMENTS][i % FRAGMENTS] =
                vbfmmlaq_f32(acc[i / FRAGMENTS][i % FRAGMENTS], a[i / FRAGMENTS], b[i % FRAGMENTS]);
    }
    /* An accumulator holds two rows of one line, and then of the next. */
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)LINES * STRIP_VECS; i++) {
        const vec *pair = &acc[i / STRIP_VECS / 2][i % STRIP_VECS * 2];
        const vec x = i / STRIP_VECS % 2 ? vec_high_halves(pair[0], pair[1])
                                         : vec_low_halves(pair[0], pair[1]);
        vec_store(c + i * VEC,
                  rescale ? vec_fma(vec_load(c + i * VEC), rescale[i % STRIP_VECS], x) : x);
    }
}

#endif
