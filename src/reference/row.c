#include "reference/row.h"

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

static bool sees(const ba_band *band, const ba_sequence *seq, int64_t i, int64_t j) {
    const int64_t p = seq->q_offset + i, token = seq->q_first + i;
    if (i >= seq->q_len || j < seq->kv_start || j >= seq->kv_len) return false;
    if (j > p + band->right) return false;
    if (j < p - band->left && j >= seq->kv_start + band->sink_tokens) return false;
    if (band->chunk &&
        floor_div(j - seq->kv_start, band->chunk) != floor_div(p - seq->kv_start, band->chunk))
        return false;
    return !band->key_range.dtype || (j >= ba_index_at(&band->key_range, seq->index, token, 0) &&
                                      j < ba_index_at(&band->key_range, seq->index, token, 1));
}

static bool is_listed(const ba_key_blocks *k, const ba_sequence *seq, int64_t i, int64_t h,
                      int64_t j) {
    if (!k->entries) return false;
    const ba_view list = ba_list_of(k, seq, i, h);
    for (int64_t n = 0, block = j / k->block_keys; n < k->entries; n++)
        if (ba_index_at(&list, n, 0, 0) == block) return true;
    return false;
}

void ba_read_row(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int n, double *to) {
    const char *row = t->dtype ? ba_at(t, i0, i1, i2, 0) : NULL;
#define READ_CASE(name, id, ...)                               \
    case id:                                                   \
        for (int d = 0; d < n; d++)                            \
            to[d] = ba_load_channel(id, row, t->stride[3], d); \
        break;
    switch (t->dtype) {
        BA_KV_FORMATS(READ_CASE)
    default:
        for (int d = 0; d < n; d++)
            to[d] = row ? ba_load_real(row + d * t->stride[3], t->dtype) : 0;
    }
#undef READ_CASE
}

void ba_read_query(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h,
                   ba_query *to) {
    to->p = p, to->seq = seq, to->i = i, to->h = h;
    ba_read_row(&p->q, seq->index, seq->q_first + i, h, p->dim, to->channels);
}

static void read_cached(const ba_query *query, const ba_view *t, const ba_view *scale, int64_t j,
                        int n, double *to) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    const int64_t slot = p->cache.ring ? j % seq->kv_size : j - seq->kv_origin;
    int64_t page = seq->index, row = seq->kv_first + slot;
    if (p->cache.table.dtype) {
        page = ba_index_at(&p->cache.table, seq->index, slot / p->cache.page_size, 0);
        row = slot % p->cache.page_size;
    }
    ba_read_row(t, page, row, query->h / p->group, n, to);
    if (!scale->dtype) return;
    double scales[BA_MAX_DIM];
    ba_read_row(scale, page, row, query->h / p->group, n, scales);
    for (int d = 0; d < n; d++)
        to[d] *= scales[d];
}

void ba_read_key(const ba_query *query, int64_t j, double *to) {
    read_cached(query, &query->p->k, &query->p->k_scale, j, query->p->dim, to);
}

void ba_read_value(const ba_query *query, int64_t j, double *to) {
    read_cached(query, &query->p->v, &query->p->v_scale, j, query->p->v_dim, to);
}

double ba_mask_bias(const ba_query *query, int64_t j) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    const int64_t i = query->i, h = query->h;
    if (!sees(&p->band, seq, i, j)) return -INFINITY;
    if (p->key_blocks.given && !is_listed(&p->key_blocks, seq, i, h, j)) return -INFINITY;
    if (!p->mask.dtype) return 0;
    return ba_load_real(ba_at(&p->mask, seq->index, h, seq->q_first + i, j - seq->kv_origin),
                        p->mask.dtype);
}

double ba_scaled_dot(const ba_query *query, int64_t j) {
    double key[BA_MAX_DIM], dot = 0;
    ba_read_key(query, j, key);
    for (int d = 0; d < query->p->dim; d++)
        dot += query->channels[d] * key[d];
    return query->p->scale * dot;
}

double ba_score(const ba_query *query, int64_t j) {
    const ba_problem *p = query->p;
    double bias = ba_mask_bias(query, j);
    if (bias == -INFINITY) return -INFINITY;
    if (p->mask_scale.dtype) bias *= ba_real_at(&p->mask_scale, query->h, 0);
    if (p->slopes.dtype)
        bias -= ba_real_at(&p->slopes, query->seq->index, query->h) *
                fabs((double)(query->seq->q_offset + query->i - j));

    const double scaled = ba_scaled_dot(query, j);
    return (p->softcap > 0 ? p->softcap * tanh(scaled / p->softcap) : scaled) + bias;
}

double ba_dropout_factor(const ba_query *query, int64_t j) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    const int64_t i = query->i, h = query->h;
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

double ba_softmax(double *x, int64_t n, double sink) {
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
