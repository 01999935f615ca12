/* Tests each key against the rules as the header states them. It shares no range arithmetic with
 * the band, so that each checks the other. */
#include "reference/reference.h"

#include <stdlib.h>

static bool sees(const ba_band *band, const ba_sequence *seq, int64_t i, int64_t j) {
    const int64_t p = seq->q_offset + i, token = seq->q_first + i;
    if (i >= seq->q_len || j < seq->kv_start || j >= seq->kv_len) return false;
    if (j > p + band->right) return false;
    if (j < p - band->left && j >= seq->kv_start + band->sink_tokens) return false;
    if (band->chunk && ba_floor_div(j - seq->kv_start, band->chunk) !=
                           ba_floor_div(p - seq->kv_start, band->chunk))
        return false;
    return !band->key_range.dtype || (j >= ba_index_at(&band->key_range, seq->index, token, 0) &&
                                      j < ba_index_at(&band->key_range, seq->index, token, 1));
}

/* The key or value at position j, for query head h. */
static const char *cached(const ba_problem *p, const ba_view *t, const ba_sequence *seq, int64_t h,
                          int64_t j) {
    const int64_t slot = p->cache.ring ? j % seq->kv_size : j - seq->kv_origin;
    if (!p->cache.table.dtype) return ba_at(t, seq->index, seq->kv_first + slot, h / p->group, 0);
    const int64_t page = ba_index_at(&p->cache.table, seq->index, slot / p->cache.page_size, 0);
    return ba_at(t, page, slot % p->cache.page_size, h / p->group, 0);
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

    const char *key = cached(p, &p->k, seq, h, j);
    double dot = 0;
    for (int d = 0; d < p->dim; d++)
        dot += ba_load_real(ba_at(&p->q, seq->index, seq->q_first + i, h, d), p->q.dtype) *
               ba_load_real(key + d * p->k.stride[3], p->k.dtype);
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

/* `x` has room for the sequence's slots. */
static void attend(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h, double *x) {
    const int64_t first = ba_oldest_key(&p->cache, seq), n = seq->kv_len - first;
    for (int64_t s = 0; s < n; s++)
        x[s] = score(p, seq, i, h, first + s);
    const double lse = softmax(x, n, ba_sink_logit(&p->sinks, h));

    double sum[BA_MAX_DIM] = {0};
    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue; /* a hidden slot may hold NaN */
        const char *value = cached(p, &p->v, seq, h, first + s);
        for (int d = 0; d < p->v_dim; d++)
            sum[d] += x[s] * ba_load_real(value + d * p->v.stride[3], p->v.dtype);
    }
    const int64_t token = seq->q_first + i;
    for (int d = 0; d < p->v_dim; d++)
        ba_store_real(ba_at(&p->out, seq->index, token, h, d), p->out.dtype, sum[d]);
    if (p->lse.dtype) ba_store_real(ba_at(&p->lse, seq->index, h, token, 0), p->lse.dtype, lse);
}

static void weigh(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h, int32_t kind,
                  double *x, int64_t n) {
    for (int64_t s = 0; s < n; s++)
        x[s] = score(p, seq, i, h, seq->kv_origin + s);
    if (kind == BANDATTN_PROBABILITIES) softmax(x, n, ba_sink_logit(&p->sinks, h));
    for (int64_t s = 0; s < n; s++)
        ba_store_real(ba_at(&p->out, seq->index, h, seq->q_first + i, s), p->out.dtype, x[s]);
}

enum { ATTENTION = -1 }; /* beside the kinds of weights */

static bool each_row(const ba_problem *p, int32_t kind, int64_t keys) {
    double *x = malloc(sizeof *x * (size_t)(keys + 1));
    if (!x) return false;
    for (int64_t b = 0; b < ba_sequence_count(p); b++) {
        const ba_sequence seq = ba_sequence_at(p, b);
        for (int64_t row = 0; row < seq.q_size * p->heads; row++) {
            if (kind == ATTENTION)
                attend(p, &seq, row / p->heads, row % p->heads, x);
            else
                weigh(p, &seq, row / p->heads, row % p->heads, kind, x, keys);
        }
    }
    free(x);
    return true;
}

bool ba_reference_attention(const ba_problem *p) {
    return each_row(p, ATTENTION, p->cache.slots.size);
}

bool ba_reference_weights(const ba_problem *p, int32_t kind, int64_t keys) {
    return each_row(p, kind, keys);
}
