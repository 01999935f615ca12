/* The rotary position embedding. */
#include "cpu/rowwise/parallel_rows.h"
#include "cpu/rowwise/rowwise.h"

/* Pair m is x[m * stride] and y[m * stride]. */
static inline void rotate(float *restrict x, float *restrict y, ptrdiff_t stride, const float *cos,
                          const float *sin, int pairs) {
    for (int m = 0; m < pairs; m++) {
        const float a = x[m * stride], b = y[m * stride];
        x[m * stride] = a * cos[m] - b * sin[m];
        y[m * stride] = a * sin[m] + b * cos[m];
    }
}

/* A table of angles as a view whose last axis is the pair. */
static void load_angles(const ba_converter *convert, const ba_view *table, int64_t position,
                        int pairs, float *to) {
    const ba_view row = {.dtype = table->dtype, .stride = {0, 0, 0, table->stride[1]}};
    convert->widen(&row, ba_at(table, position, 0, 0, 0), pairs, to);
}

/* A position of -1 copies the token. */
static void rotate_token(const ba_rotary *p, const ba_converter *convert, int64_t b, int64_t token,
                         int64_t position) {
    float cos[BA_MAX_DIM / 2], sin[BA_MAX_DIM / 2], row[BA_MAX_DIM];
    const int pairs = position < 0 ? 0 : p->pairs;
    if (pairs) {
        load_angles(convert, &p->cos, position, pairs, cos);
        load_angles(convert, &p->sin, position, pairs, sin);
    }
    for (int64_t h = 0; h < p->added.heads; h++) {
        convert->widen(&p->x, ba_at(&p->x, b, token, h, 0), p->dim, row);
        if (p->interleaved)
            rotate(row, row + 1, 2, cos, sin, pairs);
        else
            rotate(row, row + pairs, 1, cos, sin, pairs);
        convert->narrow(&p->out, ba_at(&p->out, b, token, h, 0), p->dim, row);
    }
}

static void rotate_tokens(const void *problem, const ba_converter *convert, ba_range items) {
    const ba_rotary *p = problem;
    const ba_tokens *tokens = &p->added.tokens;
    for (int64_t n = items.lo, b = 0; n < items.hi; n++) {
        const int64_t token = n % tokens->size;
        if (!tokens->starts.dtype) b = n / tokens->size;
        while (b < p->added.batch && token >= ba_tokens_of(tokens, b).hi)
            b++;
        rotate_token(p, convert, b, token,
                     b < p->added.batch
                         ? ba_per_seq_at(&p->added.at, b, 0) + token - ba_tokens_of(tokens, b).lo
                         : -1);
    }
}

void ba_cpu_rotary(const ba_rotary *p, ba_features allowed, const ba_threads *threads) {
    const int64_t tokens = ba_token_count(&p->added);
    ba_parallel_rows(rotate_tokens, p, tokens, (double)tokens * (double)p->added.heads * p->dim,
                     allowed, threads);
}
