/* Attention and its weights by the definition. */
#include "reference/reference.h"

#include <stdlib.h>

#include "reference/row.h"

/* `x` has room for the sequence's slots. */
static void attend(const ba_query *query, double *x) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    const int64_t first = ba_oldest_key(&p->cache, seq), n = seq->kv_len - first, h = query->h;
    for (int64_t s = 0; s < n; s++)
        x[s] = ba_score(query, first + s);
    const double lse = ba_softmax(x, n, ba_sink_logit(&p->sinks, h));

    double sum[BA_MAX_DIM] = {0}, value[BA_MAX_DIM];
    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue; /* a hidden slot may hold NaN */
        ba_read_value(query, first + s, value);
        const double weight = x[s] * ba_dropout_factor(query, first + s);
        for (int d = 0; d < p->v_dim; d++)
            sum[d] += weight * value[d];
    }
    const int64_t token = seq->q_first + query->i;
    for (int d = 0; d < p->v_dim; d++)
        ba_store_real(ba_at(&p->out, seq->index, token, h, d), p->out.dtype, sum[d]);
    if (p->lse.dtype) ba_store_real(ba_at(&p->lse, seq->index, h, token, 0), p->lse.dtype, lse);
}

static void write_weights(const ba_query *query, int32_t kind, double *x, int64_t n) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    for (int64_t s = 0; s < n; s++)
        x[s] = ba_score(query, seq->kv_origin + s);
    if (kind == BANDATTN_PROBABILITIES) {
        ba_softmax(x, n, ba_sink_logit(&p->sinks, query->h));
        for (int64_t s = 0; s < n; s++)
            x[s] *= ba_dropout_factor(query, seq->kv_origin + s);
    }
    for (int64_t s = 0; s < n; s++)
        ba_store_real(ba_at(&p->out, seq->index, query->h, seq->q_first + query->i, s),
                      p->out.dtype, x[s]);
}

enum { ATTENTION = -1 }; /* beside the kinds of weights */

static bandattn_status each_row(const ba_problem *p, int32_t kind, int64_t keys) {
    double *x = malloc(sizeof *x * (size_t)(keys + 1));
    if (!x) return BANDATTN_NO_MEMORY;
    bool stopped = false;
    for (int64_t b = 0; b < ba_sequence_count(p); b++) {
        const ba_sequence seq = ba_sequence_at(p, b);
        for (int64_t row = 0; row < seq.q_size * p->heads && goes_on(p, &stopped); row++) {
            ba_query query;
            ba_read_query(p, &seq, row / p->heads, row % p->heads, &query);
            if (kind == ATTENTION)
                attend(&query, x);
            else
                write_weights(&query, kind, x, keys);
        }
    }
    free(x);
    return stopped ? BANDATTN_INTERRUPTED : BANDATTN_OK;
}

bandattn_status ba_reference_attention(const ba_problem *p) {
    return each_row(p, ATTENTION, p->cache.slots.size);
}

bandattn_status ba_reference_weights(const ba_problem *p, int32_t kind, int64_t keys) {
    return each_row(p, kind, keys);
}
