/* The two products of the transposed layout, on a strip of any width. */
#ifndef BA_CPU_GEMM_H
#define BA_CPU_GEMM_H

#include "cpu/kernels/common/strip.h"

_Static_assert(STRIP_VECS <= 4, "EACH_WIDTH in gemm_template.h lacks this width");

typedef struct gemm_products {
    /* C = A B or C += A B, where A's lines lie `stride` apart and have `words` each: S^T = K Q^T.
     */
    void (*nn)(float *c, const float *a, ptrdiff_t stride, int lines, int words, const float *b,
               bool adds, prefetcher *ahead);
    /* O^T = diag(rescale) O^T + V^T P^T, over `depth` lines of V and of the weights. */
    void (*tn)(float *out, const float *rescale, const float *v, ptrdiff_t v_stride, int v_dim,
               const float *weights, int depth, prefetcher *ahead);
} gemm_products;

/* By the vectors in a line of the strip. A word of A and of B is one f32, or a pair of bf16. */
extern const gemm_products with_vec(ba_gemm_f32)[], with_vec(ba_gemm_bf16)[];

INLINE const gemm_products *gemm_f32(ptrdiff_t width) {
    return &with_vec(ba_gemm_f32)[width / VEC];
}
INLINE const gemm_products *gemm_bf16(ptrdiff_t width) {
    return &with_vec(ba_gemm_bf16)[width / VEC];
}

INLINE int gemm_prefetch_calls(int keys, int words, int v_dim) {
    return (keys * ((words + BA_DEPTH - 1) / BA_DEPTH) + v_dim) / 7 + 1; /* a low estimate */
}

#endif
