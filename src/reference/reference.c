/* Tests each key against the rules as the header states them. It shares no range arithmetic with
 * the band, so that each checks the other. */
#include "reference/reference.h"

#include <stdlib.h>

#include "core/kv.h"

static bool sees(const ba_band *band, const ba_sequence *seq, int64_t i, int64_t j) {
    const int64_t p = seq->q_offset + i;
    if (i >= seq->q_len || j < seq->kv_start || j >= seq->kv_len) return false;
    if (j > p + band->right) return false;
    if (j < p - band->left && j >= seq->kv_start + band->sink_tokens) return false;
    if (band->chunk && ba_floor_div(j - seq->kv_start, band->chunk) !=
                           ba_floor_div(p - seq->kv_start, band->chunk))
        return false;
    return !band->key_range.dtype || (j >= ba_index_at(&band->key_range, seq->index, i, 0) &&
                                      j < ba_index_at(&band->key_range, seq->index, i, 1));
}

/* Channel d of the key or value at position j, for query head h. */
static double cached(const ba_problem *p, const ba_view *cache, const char *token, int64_t h,
                     int d) {
    return ba_load_real(token + h / p->group * cache->stride[2] + d * cache->stride[3],
                        cache->dtype);
}

/* The score of query (i, h) for the key at position j: -inf if it is hidden. */
static double score(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h, int64_t j) {
    if (!sees(&p->band, seq, i, j)) return -INFINITY;
    double bias = 0;
    if (p->mask.dtype)
        bias = ba_load_real(ba_at(&p->mask, seq->index, h, i, j - seq->kv_origin), p->mask.dtype);
    if (bias == -INFINITY) return -INFINITY;
    if (p->slopes.dtype)
        bias -= ba_real_at(&p->slopes, seq->index, h) * fabs((double)(seq->q_offset + i - j));

    const char *key = ba_kv_at(&p->k, seq, j);
    double dot = 0;
    for (int d = 0; d < p->dim; d++)
        dot += ba_load_real(ba_at(&p->q, seq->index, i, h, d), p->q.dtype) *
               cached(p, &p->k, key, h, d);
    const double scaled = p->scale * dot;
    return (p->softcap > 0 ? p->softcap * tanh(scaled / p->softcap) : scaled) + bias;
}

/* Turns n scores into probabilities in place and returns the LSE. */
static double softmax(double *x, int64_t n, double sink) {
    double top = sink;
    for (int64_t s = 0; s < n; s++)
        if (x[s] > top) top = x[s];
    if (top == -INFINITY) top = 0;
    double z = exp(sink - top);
    for (int64_t s = 0; s < n; s++)
        z += x[s] == -INFINITY ? 0 : exp(x[s] - top);
    for (int64_t s = 0; s < n; s++)
        x[s] = x[s] == -INFINITY ? 0 : exp(x[s] - top) / z;
    return top + log(z);
}

static void attend(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h, double *x) {
    const double lse = softmax(x, p->kv_size, ba_sink_logit(p, h));
    double sum[BA_MAX_DIM] = {0};
    for (int64_t s = 0; s < p->kv_size; s++) {
        if (x[s] == 0) continue; /* a hidden slot may hold NaN */
        const char *value = ba_kv_at(&p->v, seq, seq->kv_origin + s);
        for (int d = 0; d < p->v_dim; d++)
            sum[d] += x[s] * cached(p, &p->v, value, h, d);
    }
    for (int d = 0; d < p->v_dim; d++)
        ba_store_real(ba_at(&p->out, seq->index, i, h, d), p->out.dtype, sum[d]);
    if (p->lse.dtype) ba_store_real(ba_at(&p->lse, seq->index, h, i, 0), p->lse.dtype, lse);
}

/* Scores every row, then writes the output or, if `weights` is given, the row itself. */
static bool each_row(const ba_problem *p, int32_t kind, const ba_view *weights) {
    double *x = malloc(sizeof *x * (size_t)(p->kv_size + 1));
    if (!x) return false;
    for (int64_t b = 0; b < p->batch; b++) {
        const ba_sequence seq = ba_sequence_at(p, b);
        for (int64_t row = 0; row < p->q_size * p->heads; row++) {
            const int64_t i = row / p->heads, h = row % p->heads;
            for (int64_t s = 0; s < p->kv_size; s++)
                x[s] = score(p, &seq, i, h, seq.kv_origin + s);
            if (!weights) {
                attend(p, &seq, i, h, x);
                continue;
            }
            if (kind == BANDATTN_PROBABILITIES) softmax(x, p->kv_size, ba_sink_logit(p, h));
            for (int64_t s = 0; s < p->kv_size; s++)
                ba_store_real(ba_at(weights, b, h, i, s), weights->dtype, x[s]);
        }
    }
    free(x);
    return true;
}

bool ba_reference_attention(const ba_problem *p) { return each_row(p, 0, NULL); }

bool ba_reference_weights(const ba_problem *p, int32_t kind, const ba_view *weights) {
    return each_row(p, kind, weights);
}
