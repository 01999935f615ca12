/* The softmax of the AMX prefill kernel, in pieces that fit between the TMM multiplies. */
#ifndef BA_CPU_AMX_SOFTMAX_H
#define BA_CPU_AMX_SOFTMAX_H

#include "cpu/kernels/prefill/amx_panels.h"

enum { PASS_ROWS = 2 * SIDE, STRIP_WORDS = BLOCK_KEYS * SIDE };

/* Two strips on their way through a block. */
typedef struct pass {
    int row;
    index_range keys; /* rounded out to PAIR */
    float *lines;     /* for each strip STRIP_WORDS: S^T, which becomes P^T in place */
    vec rescale[2];
} pass;

INLINE column column_of(const pass *p, int strip) {
    return (column){p->row + strip * SIDE, 0, SIDE};
}

/* The scores of a pass that have yet to become weights. */
typedef struct exponentials {
    const float *scores, *end; /* of the first strip; NULL if there is nothing to do */
    float *weights;
    vec row_max[2], sum[2], to_log2;
} exponentials;

/* Updates the running maximum over the `visible` keys. With dropout it does the whole softmax. */
INLINE exponentials begin_softmax(const ba_tile *tile, const ba_step *step, pass *p,
                                  index_range visible, const float *const *bias) {
    exponentials x = {.to_log2 = vec_splat(tile->scoring.to_log2)};
    UNROLL
    for (int strip = 0; strip < 2; strip++) {
        const column c = column_of(p, strip);
        float *scores = p->lines + (ptrdiff_t)strip * STRIP_WORDS;
        if (step->dropout.params) {
            p->rescale[strip] =
                with_isa(softmax_column)(tile, step, c, visible, p->keys, bias[strip], scores);
            continue;
        }
        x.row_max[strip] =
            update_row_max(tile, step, c, visible, bias[strip], scores, &p->rescale[strip]);
        fill_padding(c, visible, p->keys, scores, -INFINITY);
        x.scores = p->lines + (ptrdiff_t)p->keys.begin * SIDE;
        x.end = p->lines + (ptrdiff_t)p->keys.end * SIDE;
        x.weights = p->lines + (ptrdiff_t)p->keys.begin / 2 * SIDE;
    }
    return x;
}

INLINE void take_pair_of_keys(exponentials *x) {
    UNROLL
    for (ptrdiff_t strip = 0; strip < 2; strip++) {
        const float *from = x->scores + strip * STRIP_WORDS;
        const vec even = weight_of(vec_load(from), x->row_max[strip], x->to_log2);
        const vec odd = weight_of(vec_load(from + SIDE), x->row_max[strip], x->to_log2);
        x->sum[strip] = vec_add(x->sum[strip], vec_add(even, odd));
        vec_store(x->weights + strip * STRIP_WORDS, interleave_weights(even, odd));
    }
    x->scores += PAIR;
    x->weights += SIDE;
}

INLINE void take_some_exponentials(exponentials *x) {
    if (__builtin_expect(x->scores != x->end, 1)) take_pair_of_keys(x);
}

INLINE void end_softmax(const ba_step *step, const pass *p, exponentials *x) {
    if (!x->scores) return;
    while (x->scores != x->end)
        take_pair_of_keys(x);
    UNROLL
    for (int strip = 0; strip < 2; strip++)
        update_row_sum(step, column_of(p, strip), p->rescale[strip], x->sum[strip]);
}

#endif
