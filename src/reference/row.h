/* One query by the definition. Each key is tested against the rules as the header states them, with
 * none of the band's range arithmetic, so that each checks the other. */
#ifndef BA_REFERENCE_ROW_H
#define BA_REFERENCE_ROW_H

#include "core/problem.h"

static inline bool sees(const ba_band *band, const ba_sequence *seq, int64_t i, int64_t j) {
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

static inline bool is_listed(const ba_key_blocks *k, const ba_sequence *seq, int64_t i, int64_t h,
                             int64_t j) {
    if (!k->entries) return false;
    const ba_view list = ba_list_of(k, seq, i, h);
    for (int64_t n = 0, block = j / k->block_keys; n < k->entries; n++)
        if (ba_index_at(&list, n, 0, 0) == block) return true;
    return false;
}

/* The key or value at position j, for query head h. */
static inline char *cached(const ba_problem *p, const ba_view *t, const ba_sequence *seq, int64_t h,
                           int64_t j) {
    const int64_t slot = p->cache.ring ? j % seq->kv_size : j - seq->kv_origin;
    if (!p->cache.table.dtype) return ba_at(t, seq->index, seq->kv_first + slot, h / p->group, 0);
    const int64_t page = ba_index_at(&p->cache.table, seq->index, slot / p->cache.page_size, 0);
    return ba_at(t, page, slot % p->cache.page_size, h / p->group, 0);
}

/* A key or value, with its scales if it has any. */
typedef struct cached_row {
    const ba_view *t, *scale;
    const char *at, *scale_at;
} cached_row;

static inline cached_row cached_row_of(const ba_problem *p, const ba_view *t, const ba_view *scale,
                                       const ba_sequence *seq, int64_t h, int64_t j) {
    return (cached_row){t, scale, cached(p, t, seq, h, j),
                        scale->dtype ? cached(p, scale, seq, h, j) : NULL};
}

static inline double channel_of(const cached_row *row, int d) {
    const ba_view *t = row->t, *scale = row->scale;
    if (!ba_is_quantized(t->dtype)) return ba_load_real(row->at + d * t->stride[3], t->dtype);
    return ba_load_channel(t->dtype, row->at, t->stride[3], d) *
           (row->scale_at ? ba_load_real(row->scale_at + d * scale->stride[3], scale->dtype) : 1);
}

static inline double scaled_dot(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h,
                                int64_t j) {
    const cached_row key = cached_row_of(p, &p->k, &p->k_scale, seq, h, j);
    double dot = 0;
    for (int d = 0; d < p->dim; d++)
        dot += ba_load_real(ba_at(&p->q, seq->index, seq->q_first + i, h, d), p->q.dtype) *
               channel_of(&key, d);
    return p->scale * dot;
}

/* The score of query (i, h) for the key at position j: -inf if it is hidden. */
static inline double score(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h,
                           int64_t j) {
    if (!sees(&p->band, seq, i, j)) return -INFINITY;
    if (p->key_blocks.given && !is_listed(&p->key_blocks, seq, i, h, j)) return -INFINITY;
    double bias = 0;
    if (p->mask.dtype)
        bias = ba_load_real(ba_at(&p->mask, seq->index, h, seq->q_first + i, j - seq->kv_origin),
                            p->mask.dtype);
    if (bias == -INFINITY) return -INFINITY;
    if (p->mask_scale.dtype) bias *= ba_real_at(&p->mask_scale, h, 0);
    if (p->slopes.dtype)
        bias -= ba_real_at(&p->slopes, seq->index, h) * fabs((double)(seq->q_offset + i - j));

    const double scaled = scaled_dot(p, seq, i, h, j);
    return (p->softcap > 0 ? p->softcap * tanh(scaled / p->softcap) : scaled) + bias;
}

/* What dropout multiplies the weight by. */
static inline double dropout_factor(const ba_problem *p, const ba_sequence *seq, int64_t i,
                                    int64_t h, int64_t j) {
    if (!p->dropout.on) return 1;
    if (p->dropout_mask.dtype)
        return *ba_mask_at(&p->dropout_mask, seq, i, h, j) ? p->dropout.keep_scale : 0;
    uint32_t words[4];
    ba_dropout_words(&p->dropout, (uint32_t)seq->index, (uint32_t)h, (uint32_t)(seq->q_offset + i),
                     (uint32_t)j, words);
    return ba_keeps(&p->dropout, words[ba_word_of_key((uint32_t)j)], (uint32_t)j)
               ? p->dropout.keep_scale
               : 0;
}

/* Turns n scores into probabilities in place and returns the LSE. */
static inline double softmax(double *x, int64_t n, double sink) {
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

static inline bool goes_on(const ba_problem *p, bool *stopped) {
    *stopped = *stopped || (p->should_stop && p->should_stop(p->user));
    return !*stopped;
}

#endif
