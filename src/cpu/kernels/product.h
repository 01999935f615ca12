/* The micro-kernel of both products in the transposed layout: one operand is broadcast, and the
 * other is whole vectors of a strip. The including file defines multiply_add(a, b, c), so that a
 * 32-bit word may be one f32 or a pair of bf16. */
#ifndef BA_CPU_PRODUCT_H
#define BA_CPU_PRODUCT_H

#include "cpu/kernels/strip.h"

enum { DEPTH = 128 }; /* words of Q per pass, so that a strip's share stays in L1 */

/* C = A B, or C = diag(decay) C + A B. B and C are matrices of a strip. */
typedef struct product {
    float *c;
    const float *a, *b;
    ptrdiff_t a_line, a_depth; /* words between A's elements along each axis */
    int lines, depth;
    const float *decay;
    prefetcher *ahead;
} product;

INLINE void multiply_lines(const product *p, int line, const int lines, const int vecs) {
    const float *a = p->a + line * p->a_line, *b = p->b;
    const ptrdiff_t width = (ptrdiff_t)vecs * VEC;
    vec sum[STRIP_SUMS];
    UNROLL
    for (int i = 0; i < lines * vecs; i++)
        sum[i] = vec_splat(0);

    prefetch_turn(p->ahead);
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
                sum[i * vecs + v] = multiply_add(x, rows[v], sum[i * vecs + v]);
        }
    }

    float *c = p->c + line * width;
    UNROLL
    for (ptrdiff_t v = 0; v < vecs; v++) {
        const vec decay = p->decay ? vec_load(p->decay + v * VEC) : vec_splat(0);
        UNROLL
        for (ptrdiff_t at = v; at < (ptrdiff_t)lines * vecs; at += vecs)
            vec_store(c + at * VEC,
                      p->decay ? vec_fma(vec_load(c + at * VEC), decay, sum[at]) : sum[at]);
    }
}

/* A narrow strip takes more lines at once, to keep enough sums in flight. */
INLINE void multiply_vecs(const product *p, const int vecs) {
    const int most = min_int(STRIP_SUMS / vecs, 8);
    int line = 0, left = p->lines;
    /* Two lines would not hide the latency, so 8 go as 4 + 4, and not as 6 + 2. */
    for (; left >= most && (left != 8 || most != 6); line += most, left -= most)
        multiply_lines(p, line, most, vecs);
    for (; most > 4 && left >= 4; line += 4, left -= 4)
        multiply_lines(p, line, min_int(4, most), vecs);
    UNROLL
    for (int lines = 1; lines < min_int(most, 4); lines++)
        if (left == lines) multiply_lines(p, line, lines, vecs);
}

INLINE void multiply(const product *p, ptrdiff_t width) {
    UNROLL
    for (int vecs = 1; vecs <= STRIP_VECS; vecs++)
        if (width == (ptrdiff_t)vecs * VEC) multiply_vecs(p, vecs);
}

/* C = A B or C += A B, where A's lines lie `stride` apart and have `words` each: S^T = K Q^T. */
static __attribute__((noinline)) void dot_lines(float *c, const float *a, ptrdiff_t stride,
                                                int lines, int words, const float *b,
                                                ptrdiff_t width, bool adds, prefetcher *ahead) {
    float ones[STRIP_ROWS];
    for (int i = 0; i < STRIP_ROWS; i++)
        ones[i] = 1;
    for (int d = 0; d < words; d += DEPTH) {
        const product p = {.c = c,
                           .a = a + d,
                           .b = b + d * width,
                           .a_line = stride,
                           .a_depth = 1,
                           .lines = lines,
                           .depth = min_int(DEPTH, words - d),
                           .decay = d || adds ? ones : NULL,
                           .ahead = ahead};
        multiply(&p, width);
    }
}

/* O^T = diag(decay) O^T + V^T P^T, over `depth` lines of V and of the weights. */
static __attribute__((noinline, nonnull, unused)) void
sum_values(float *out, const float *decay, const float *v, ptrdiff_t v_stride, int v_dim,
           const float *weights, int depth, ptrdiff_t width, prefetcher *ahead) {
    const product p = {.c = out,
                       .a = v,
                       .b = weights,
                       .a_line = 1,
                       .a_depth = v_stride,
                       .lines = v_dim,
                       .depth = depth,
                       .decay = decay,
                       .ahead = ahead};
    multiply(&p, width);
}

INLINE int product_turns(int keys, int words, int v_dim) {
    return (keys * ((words + DEPTH - 1) / DEPTH) + v_dim) / 7 + 1; /* about, and rather too few */
}

#endif
