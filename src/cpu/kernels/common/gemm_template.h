/* Template: the GEMM micro-kernel of the transposed layout. It broadcasts the elements of A, and
 * loads whole vectors of a strip from B.
 *
 * The including file names a table of gemm.h as GEMM_TABLE, and after the include defines
 * multiply_add. */
#ifndef BA_CPU_GEMM_TEMPLATE_H
#define BA_CPU_GEMM_TEMPLATE_H

#include "cpu/kernels/common/gemm.h"

/* c + a * b, where a 32-bit lane of a and of b is one f32, or a pair of bf16 to be dotted. */
INLINE vec multiply_add(vec a, vec b, vec c);

/* C = A B, or C = diag(rescale) C + A B. B and C are matrices of a strip. */
typedef struct gemm_args {
    float *c;
    const float *a, *b;
    ptrdiff_t a_line, a_depth; /* words between A's elements along each axis */
    int lines, depth;
    const float *rescale;
    prefetcher *ahead;
} gemm_args;

INLINE void micro_kernel(const gemm_args *p, int line, const int lines, const int vecs) {
    const float *a = p->a + line * p->a_line, *b = p->b;
    const ptrdiff_t width = (ptrdiff_t)vecs * VEC;
    vec acc[STRIP_ACCUMULATORS];
    UNROLL
    for (int i = 0; i < lines * vecs; i++)
        acc[i] = vec_splat(0);

    prefetch_some(p->ahead);
#pragma GCC unroll 4
    for (const float *end = b + p->depth * width; b != end; a += p->a_depth, b += width) {
        vec rows[STRIP_VECS];
        UNROLL
        for (ptrdiff_t v = 0; v < vecs; v++)
            rows[v] = vec_load(b + v * VEC);
        UNROLL
        for (int i = 0; i < lines; i++) {
            const vec x = vec_splat(a[i * p->a_line]);
            UNROLL
            for (int v = 0; v < vecs; v++)
                acc[i * vecs + v] = multiply_add(x, rows[v], acc[i * vecs + v]);
        }
    }

    float *c = p->c + line * width;
    UNROLL
    for (ptrdiff_t v = 0; v < vecs; v++) {
        const vec rescale = p->rescale ? vec_load(p->rescale + v * VEC) : vec_splat(0);
        UNROLL
        for (ptrdiff_t at = v; at < (ptrdiff_t)lines * vecs; at += vecs)
            vec_store(c + at * VEC,
                      p->rescale ? vec_fma(vec_load(c + at * VEC), rescale, acc[at]) : acc[at]);
    }
}

/* A narrow strip takes more lines at once, to keep enough accumulators in flight. */
INLINE void multiply_vecs(const gemm_args *p, const int vecs) {
    const int most = min_int(STRIP_ACCUMULATORS / vecs, 8);
    int line = 0, left = p->lines;
    /* Two lines would not hide the latency, so 8 go as 4 + 4, and not as 6 + 2. */
    for (; left >= most && (left != 8 || most != 6); line += most, left -= most)
        micro_kernel(p, line, most, vecs);
    for (; most > 4 && left >= 4; line += 4, left -= 4)
        micro_kernel(p, line, min_int(4, most), vecs);
    UNROLL
    for (int lines = 1; lines < min_int(most, 4); lines++)
        if (left == lines) micro_kernel(p, line, lines, vecs);
}

INLINE void gemm_nn(float *c, const float *a, ptrdiff_t stride, int lines, int words,
                    const float *b, bool adds, prefetcher *ahead, const int vecs) {
    float ones[STRIP_ROWS];
    for (int i = 0; i < vecs * VEC; i++)
        ones[i] = 1;
    for (int d = 0; d < words; d += BA_DEPTH) {
        const gemm_args p = {.c = c,
                             .a = a + d,
                             .b = b + (ptrdiff_t)d * vecs * VEC,
                             .a_line = stride,
                             .a_depth = 1,
                             .lines = lines,
                             .depth = min_int(BA_DEPTH, words - d),
                             .rescale = d || adds ? ones : NULL,
                             .ahead = ahead};
        multiply_vecs(&p, vecs);
    }
}

INLINE void gemm_tn(float *out, const float *rescale, const float *v, ptrdiff_t v_stride, int v_dim,
                    const float *weights, int depth, prefetcher *ahead, const int vecs) {
    const gemm_args p = {.c = out,
                         .a = v,
                         .b = weights,
                         .a_line = 1,
                         .a_depth = v_stride,
                         .lines = v_dim,
                         .depth = depth,
                         .rescale = rescale,
                         .ahead = ahead};
    multiply_vecs(&p, vecs);
}

/* Each width has functions of its own. Together they make the compiler spill accumulators. */
#define DEFINE_PRODUCTS(n)                                                                      \
    static void with_variant(gemm_nn, vecs##n)(float *c, const float *a, ptrdiff_t stride,      \
                                               int lines, int words, const float *b, bool adds, \
                                               prefetcher *ahead) {                             \
        if ((n) <= STRIP_VECS) gemm_nn(c, a, stride, lines, words, b, adds, ahead, n);          \
    }                                                                                           \
    static __attribute__((nonnull)) void with_variant(gemm_tn, vecs##n)(                        \
        float *out, const float *rescale, const float *v, ptrdiff_t v_stride, int v_dim,        \
        const float *weights, int depth, prefetcher *ahead) {                                   \
        if ((n) <= STRIP_VECS)                                                                  \
            gemm_tn(out, rescale, v, v_stride, v_dim, weights, depth, ahead, n);                \
    }
#define LIST_PRODUCTS(n) [n] = {with_variant(gemm_nn, vecs##n), with_variant(gemm_tn, vecs##n)},
#define EACH_WIDTH(X) X(1) X(2) X(3) X(4)

EACH_WIDTH(DEFINE_PRODUCTS)
const gemm_products GEMM_TABLE[] = {EACH_WIDTH(LIST_PRODUCTS)};

#endif
