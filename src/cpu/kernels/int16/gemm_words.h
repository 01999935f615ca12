/* The GEMM micro-kernel on pairs of int16, in the transposed layout of gemm_template.h. Its
 * epilogue converts the integer sums and applies their scales. */
#ifndef BA_CPU_GEMM_WORDS_H
#define BA_CPU_GEMM_WORDS_H

#include "cpu/kernels/common/strip.h"
#include "cpu/kernels/simd/words_x86.h"

/* What is done with the integer product A B. It is a constant in each micro-kernel, since a branch
 * after the loop makes the compiler spill. */
typedef enum epilogue {
    SET_SCORES, /* C = diag(line_scales) A B diag(scales) */
    ADD_SCORES, /* the same, added to C */
    ADD_OUTPUT  /* C = C diag(rescale) + A B diag(scales) */
} epilogue;

typedef struct word_gemm {
    float *c;
    const float *a, *b;
    ptrdiff_t a_line, a_depth; /* words between A's elements along each axis */
    int lines, depth;
    const float *scales, *line_scales, *rescale;
    prefetcher *ahead;
} word_gemm;

INLINE void store_sums(const word_gemm *p, const vec *acc, int line, const int lines,
                       const int vecs, const epilogue kind) {
    float *c = p->c + (ptrdiff_t)line * vecs * VEC;
    UNROLL
    for (ptrdiff_t v = 0; v < vecs; v++) {
        const vec scale = vec_load(p->scales + v * VEC);
        const vec rescale = kind == ADD_OUTPUT ? vec_load(p->rescale + v * VEC) : scale;
        UNROLL
        for (ptrdiff_t i = 0; i < lines; i++) {
            float *to = c + (i * vecs + v) * VEC;
            vec x = vec_of_sums(acc[i * vecs + v]);
            if (kind != ADD_OUTPUT) x = vec_mul(x, vec_splat(p->line_scales[line + i]));
            vec_store(to, kind == SET_SCORES   ? vec_mul(x, scale)
                          : kind == ADD_SCORES ? vec_fma(x, scale, vec_load(to))
                                               : vec_fma(x, scale, vec_mul(vec_load(to), rescale)));
        }
    }
}

INLINE void word_micro_kernel(const word_gemm *p, int line, const int lines, const int vecs,
                              const epilogue kind) {
    const float *a = p->a + line * p->a_line, *b = p->b;
    const ptrdiff_t width = (ptrdiff_t)vecs * VEC;
    vec acc[STRIP_ACCUMULATORS];
    UNROLL
    for (int i = 0; i < lines * vecs; i++)
        acc[i] = vec_splat(0);

    prefetch_some(p->ahead);
    ptrdiff_t depth = p->depth;
    __asm__("" : "+r"(depth)); /* GCC 12 spills the sums if it knows that the loop runs at all */
#pragma GCC unroll 2
    for (const float *end = b + depth * width; b != end; a += p->a_depth, b += width) {
        vec rows[STRIP_VECS];
        UNROLL
        for (ptrdiff_t v = 0; v < vecs; v++)
            rows[v] = vec_load(b + v * VEC);
        UNROLL
        for (int i = 0; i < lines; i++) {
            const vec x = vec_splat(a[i * p->a_line]);
            UNROLL
            for (int v = 0; v < vecs; v++)
                acc[i * vecs + v] = multiply_add_words(x, rows[v], acc[i * vecs + v]);
        }
    }
    store_sums(p, acc, line, lines, vecs, kind);
}

/* The operands' lines are padded to a multiple of LINE_MULTIPLE, so there are only two sizes. */
enum { LINE_MULTIPLE = 4 };

INLINE void multiply_words(const word_gemm *p, ptrdiff_t width, const epilogue kind) {
    UNROLL
    for (int vecs = 1; vecs <= STRIP_VECS; vecs++) {
        if (width != (ptrdiff_t)vecs * VEC) continue;
        const int most = min_int(STRIP_ACCUMULATORS / vecs, 8);
        const int whole = most == 6 ? p->lines / 12 * 12 : p->lines / most * most;
        int line = 0;
        for (; line < whole; line += most)
            word_micro_kernel(p, line, most, vecs, kind);
        for (; line < p->lines; line += LINE_MULTIPLE)
            word_micro_kernel(p, line, LINE_MULTIPLE, vecs, kind);
    }
}

/* S^T = K Q^T, where K's lines lie `stride` apart and have `words` each. */
static __attribute__((noinline)) void
with_isa(gemm_nn_words)(float *scores, const float *k, ptrdiff_t stride, const float *k_scales,
                        int lines, int words, const float *q, const float *q_scales,
                        ptrdiff_t width, prefetcher *ahead) {
    for (int d = 0; d < words; d += BA_DEPTH) {
        const word_gemm p = {.c = scores,
                             .a = k + d,
                             .b = q + d * width,
                             .a_line = stride,
                             .a_depth = 1,
                             .lines = lines,
                             .depth = min_int(BA_DEPTH, words - d),
                             .scales = q_scales,
                             .line_scales = k_scales,
                             .ahead = ahead};
        if (d)
            multiply_words(&p, width, ADD_SCORES);
        else
            multiply_words(&p, width, SET_SCORES);
    }
}

/* O^T = diag(rescale) O^T + V^T P^T diag(scales), over `depth` pairs of keys. */
static __attribute__((noinline)) void with_isa(gemm_tn_words)(float *out, const float *rescale,
                                                              const float *v, ptrdiff_t stride,
                                                              int lines, const float *weights,
                                                              const float *scales, int depth,
                                                              ptrdiff_t width, prefetcher *ahead) {
    const word_gemm p = {.c = out,
                         .a = v,
                         .b = weights,
                         .a_line = 1,
                         .a_depth = stride,
                         .lines = lines,
                         .depth = depth,
                         .scales = scales,
                         .rescale = rescale,
                         .ahead = ahead};
    multiply_words(&p, width, ADD_OUTPUT);
}

#endif
