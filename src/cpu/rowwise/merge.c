/* Merges partial results over disjoint keys, weighting each by its LSE. */
#include "cpu/rowwise/parallel_rows.h"
#include "cpu/rowwise/rowwise.h"

static double lse_of(const ba_merge *p, int64_t i, int64_t b, int64_t token, int64_t h) {
    const ba_view lse = ba_view_of(&p->lses[i], 3);
    return ba_load_real(ba_at(&lse, b, h, token, 0), lse.dtype);
}

static void merge_row(const ba_merge *p, const ba_converter *convert, int64_t b, int64_t token,
                      int64_t h) {
    const double sink = ba_sink_logit(&p->sinks, h);
    double max = sink;
    for (int64_t i = 0; i < p->count; i++)
        max = fmax(max, lse_of(p, i, b, token, h));

    float acc[BA_MAX_DIM], row[BA_MAX_DIM];
    double z = sink == -INFINITY ? 0 : exp(sink - max);
    memset(acc, 0, sizeof *acc * (size_t)p->dim);
    for (int64_t i = 0; i < p->count; i++) {
        const double lse = lse_of(p, i, b, token, h);
        if (lse == -INFINITY) continue;
        const ba_view out = ba_view_of(&p->outs[i], 4);
        const float weight = (float)exp(lse - max);
        convert->widen(&out, ba_at(&out, b, token, h, 0), p->dim, row);
        for (int e = 0; e < p->dim; e++)
            acc[e] += weight * row[e];
        z += weight;
    }
    const float divisor = z == 0 ? 1 : (float)z;
    for (int e = 0; e < p->dim; e++)
        acc[e] /= divisor;
    convert->narrow(&p->out, ba_at(&p->out, b, token, h, 0), p->dim, acc);
    if (p->lse.dtype) ba_store_real(ba_at(&p->lse, b, h, token, 0), p->lse.dtype, max + log(z));
}

static void merge_tokens(const void *problem, const ba_converter *convert, ba_range items) {
    const ba_merge *p = problem;
    for (int64_t n = items.lo; n < items.hi; n++)
        for (int64_t h = 0; h < p->heads; h++)
            merge_row(p, convert, n / p->tokens, n % p->tokens, h);
}

void ba_cpu_merge(const ba_merge *p, ba_features allowed, const ba_threads *threads) {
    const int64_t tokens = p->batch * p->tokens;
    ba_parallel_rows(merge_tokens, p, tokens,
                     (double)tokens * (double)(p->heads * p->count) * p->dim, allowed, threads);
}
