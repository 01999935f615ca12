/* The gradients of the definition. With the probabilities P, dropout's factors F, and
 * dP = F (dO . v), the gradient of a score is dS = P (dP - sum P dP + dLSE). */
#include <stdlib.h>

#include "reference/reference.h"
#include "reference/row.h"

static void add_to(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3, double x) {
    if (t->dtype) *(double *)ba_at(t, i0, i1, i2, i3) += x;
}

/* Adds factor * x to a row. */
static void add_row(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int n, double factor,
                    const double *x) {
    for (int d = 0; t->dtype && d < n; d++)
        *(double *)ba_at(t, i0, i1, i2, d) += factor * x[d];
}

/* `x` and `dp` have room for the sequence's slots. */
static void differentiate(const ba_query *query, const ba_gradients *g, double *x, double *dp) {
    const ba_problem *p = query->p;
    const ba_sequence *seq = query->seq;
    const int64_t b = seq->index, token = seq->q_first + query->i, h = query->h, hk = h / p->group;
    const int64_t n = seq->kv_len - seq->kv_origin;
    const double sink = ba_sink_logit(&p->sinks, h);
    double top = sink, z = 0;
    for (int64_t s = 0; s < n; s++)
        top = fmax(top, x[s] = ba_score(query, seq->kv_origin + s));
    for (int64_t s = 0; s < n; s++)
        z += exp(x[s] - top);
    ba_softmax(x, n, sink);

    double d_out[BA_MAX_DIM], cached[BA_MAX_DIM], d_lse;
    ba_read_row(&g->d_out, b, token, h, p->v_dim, d_out);
    ba_read_row(&g->d_lse, b, h, token, 1, &d_lse);
    double delta = -d_lse;
    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue; /* a hidden slot may hold NaN */
        const double factor = ba_dropout_factor(query, seq->kv_origin + s);
        ba_read_value(query, seq->kv_origin + s, cached);
        double dot = 0;
        for (int d = 0; d < p->v_dim; d++)
            dot += d_out[d] * cached[d];
        dp[s] = factor * dot;
        add_row(&g->d_v, b, seq->kv_first + s, hk, p->v_dim, x[s] * factor, d_out);
        delta += x[s] * dp[s];
    }
    if (sink != -INFINITY)
        add_to(&g->d_sinks, h, 0, 0, 0, -delta * exp(sink - top) / (z + exp(sink - top)));

    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue;
        const double d_score = x[s] * (dp[s] - delta);
        const double t =
            p->softcap > 0 ? tanh(ba_scaled_dot(query, seq->kv_origin + s) / p->softcap) : 0;
        const double d_dot = d_score * (1 - t * t) * p->scale;
        add_to(&g->d_mask, b, h, token, s, d_score);
        ba_read_key(query, seq->kv_origin + s, cached);
        add_row(&g->d_q, b, token, h, p->dim, d_dot, cached);
        add_row(&g->d_k, b, seq->kv_first + s, hk, p->dim, d_dot, query->channels);
    }
}

static void clear(const ba_view *t, int64_t b, int64_t first, int64_t tokens, int64_t heads,
                  int dim) {
    for (int64_t n = 0; t->dtype && n < tokens * heads * dim; n++)
        *(double *)ba_at(t, b, first + n / dim / heads, n / dim % heads, n % dim) = 0;
}

bandattn_status ba_reference_backward(const ba_problem *p, const ba_gradients *g) {
    const int64_t keys = p->cache.slots.size + 1;
    double *x = malloc(2 * sizeof *x * (size_t)keys);
    if (!x) return BANDATTN_NO_MEMORY;
    bool stopped = false;
    for (int64_t h = 0; g->d_sinks.dtype && h < p->heads; h++)
        *(double *)ba_at(&g->d_sinks, h, 0, 0, 0) = 0;
    for (int64_t n = 0; n < ba_mask_rows(p, g) * p->mask_keys; n++)
        *(double *)(ba_mask_row(p, g, n / p->mask_keys) + n % p->mask_keys * g->d_mask.stride[3]) =
            0;

    for (int64_t b = 0; b < ba_backward_sequence_count(p); b++) {
        const ba_sequence seq = ba_backward_sequence(p, b);
        clear(&g->d_q, seq.index, seq.q_first, seq.q_size, p->heads, p->dim);
        clear(&g->d_k, seq.index, seq.kv_first, seq.kv_size, p->kv_heads, p->dim);
        clear(&g->d_v, seq.index, seq.kv_first, seq.kv_size, p->kv_heads, p->v_dim);
        for (int64_t row = 0; row < seq.q_size * p->heads && goes_on(p, &stopped); row++) {
            ba_query query;
            ba_read_query(p, &seq, row / p->heads, row % p->heads, &query);
            differentiate(&query, g, x, x + keys);
        }
    }
    free(x);
    return stopped ? BANDATTN_INTERRUPTED : BANDATTN_OK;
}
