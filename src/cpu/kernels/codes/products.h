/* The integer decode kernel's two products, on one micro-kernel: some rows of 16-bit factors times
 * a slab of quads. A sum has at most 128 terms of under 2^22, so it cannot overflow. */
#ifndef BA_CPU_PRODUCTS_H
#define BA_CPU_PRODUCTS_H

#include "cpu/kernels/codes/unpack.h"

/* A group of a query, as step * factors. */
typedef struct query_group {
    float factors[GROUP / 2];
    float step, sum; /* `sum` is of the channels, for a format's offset */
} query_group;

/* A row's weights times a group's scales, as step * factors. */
typedef struct group_weights {
    float factors[BLOCK_KEYS / 2];
    float step, offset; /* `offset` is what the format's offsets add to each channel */
} group_weights;

INLINE void multiply_quads(const float *slab, const float *factors, ptrdiff_t row_words,
                           ptrdiff_t depth, sweep lines, vec *result, const int rows) {
    lane_sums acc[QUAD_ROWS * 2];
    UNROLL
    for (int i = 0; i < rows * 2; i++)
        acc[i] = no_sums();
    __asm__("" : "+r"(depth)); /* GCC 12 spills the sums if it knows that the loop runs at all */
    for (const float *end = slab + depth * SLAB; slab != end; slab += SLAB, factors += 2) {
        prefetch_sweep(&lines);
        const quads x[] = {load_quads(slab), load_quads(slab + VEC)};
        UNROLL
        for (ptrdiff_t r = 0; r < rows; r++) {
            acc[2 * r] = add_products(acc[2 * r], x[0], factors + r * row_words);
            acc[2 * r + 1] = add_products(acc[2 * r + 1], x[1], factors + r * row_words);
        }
    }
    UNROLL
    for (int i = 0; i < rows * 2; i++)
        result[i] = floats_of(acc[i]);
}

/* Adds one group's part to the scores. */
typedef struct key_pass {
    const float *quads, *scales;
    const query_group *q;
    index_range keys;
    float *scores;
    sweep lines;
} key_pass;

INLINE void add_scores(const key_pass *given, const int rows) {
    key_pass p = *given;
    for (ptrdiff_t j = p.keys.begin; j < p.keys.end;
         j += SLAB, p.lines.at += GROUP / 4 * p.lines.pace) {
        vec dots[QUAD_ROWS * 2];
        multiply_quads(p.quads + j * (GROUP / 4), p.q->factors, sizeof *p.q / sizeof(float),
                       GROUP / 4, p.lines, dots, rows);
        const vec scales[] = {vec_load(p.scales + j), vec_load(p.scales + j + VEC)};
        UNROLL
        for (ptrdiff_t row = 0; row < rows; row++) {
            const vec step = vec_splat(p.q[row].step);
            UNROLL
            for (ptrdiff_t half = 0; half < 2; half++) {
                float *to = p.scores + row * BLOCK_KEYS + j + half * VEC;
                vec_store(to,
                          vec_fma(vec_mul(dots[2 * row + half], step), scales[half], vec_load(to)));
            }
        }
    }
}

/* One group of a slab of V, over the keys, into an accumulator with rows `stride` apart. */
typedef struct value_pass {
    const float *slab, *rescale;
    const group_weights *weights;
    index_range keys;
    float *acc;
    ptrdiff_t stride;
    sweep lines;
} value_pass;

INLINE void add_values(const value_pass *p, const int rows) {
    const ptrdiff_t first = p->keys.begin / 4;
    vec products[QUAD_ROWS * 2];
    multiply_quads(p->slab + first * SLAB, p->weights->factors + first * 2,
                   sizeof *p->weights / sizeof(float), p->keys.end / 4 - first, p->lines, products,
                   rows);
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)rows * 2; i++) {
        const group_weights *w = p->weights + i / 2;
        float *to = p->acc + i / 2 * p->stride + i % 2 * VEC;
        vec_store(to, vec_fma(vec_load(to), vec_splat(p->rescale[i / 2]),
                              vec_fma(products[i], vec_splat(w->step), vec_splat(w->offset))));
    }
}

/* Each count of rows is a function of its own. Inlined into one, they make the compiler spill. */
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define DEFINE_PASSES(count)                                                 \
    static void with_variant(add_scores, rows##count)(const key_pass *p) {   \
        if ((count) <= QUAD_ROWS) add_scores(p, count);                      \
    }                                                                        \
    static void with_variant(add_values, rows##count)(const value_pass *p) { \
        if ((count) <= QUAD_ROWS) add_values(p, count);                      \
    }
#define LIST_PASSES(count) \
    [count] = {with_variant(add_scores, rows##count), with_variant(add_values, rows##count)},
EACH_COUNT(DEFINE_PASSES)

static const struct {
    void (*add_scores)(const key_pass *p);
    void (*add_values)(const value_pass *p);
} passes[] = {EACH_COUNT(LIST_PASSES)};

/* Rows go through the micro-kernel in passes of about the same size. */
INLINE int rows_in_a_pass(int rows) {
    const int count = (rows + QUAD_ROWS - 1) / QUAD_ROWS;
    return (rows + count - 1) / count;
}

#endif
