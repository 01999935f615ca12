/* The gradients of the definition. With the probabilities P, dropout's factors F, and
 * dP = F (dO . v), the gradient of a score is dS = P (dP - sum P dP + dLSE). */
#include <stdlib.h>

#include "reference/reference.h"
#include "reference/row.h"

static void add_to(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3, double x) {
    if (t->dtype) *(double *)ba_at(t, i0, i1, i2, i3) += x;
}

static double element(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    return t->dtype ? ba_load_real(ba_at(t, i0, i1, i2, i3), t->dtype) : 0;
}

/* `x` and `dp` have room for the sequence's slots. */
static void differentiate(const ba_problem *p, const ba_gradients *g, const ba_sequence *seq,
                          int64_t i, int64_t h, double *x, double *dp) {
    const int64_t b = seq->index, token = seq->q_first + i, hk = h / p->group;
    const int64_t n = seq->kv_len - seq->kv_origin;
    const double sink = ba_sink_logit(&p->sinks, h);
    double top = sink, z = 0;
    for (int64_t s = 0; s < n; s++)
        top = fmax(top, x[s] = score(p, seq, i, h, seq->kv_origin + s));
    for (int64_t s = 0; s < n; s++)
        z += exp(x[s] - top);
    softmax(x, n, sink);

    double delta = -element(&g->d_lse, b, h, token, 0);
    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue; /* a hidden slot may hold NaN */
        const double factor = dropout_factor(p, seq, i, h, seq->kv_origin + s);
        dp[s] = 0;
        for (int d = 0; d < p->v_dim; d++) {
            const double d_out = factor * element(&g->d_out, b, token, h, d);
            dp[s] += d_out * element(&p->v, b, seq->kv_first + s, hk, d);
            add_to(&g->d_v, b, seq->kv_first + s, hk, d, x[s] * d_out);
        }
        delta += x[s] * dp[s];
    }
    if (sink != -INFINITY)
        add_to(&g->d_sinks, h, 0, 0, 0, -delta * exp(sink - top) / (z + exp(sink - top)));

    for (int64_t s = 0; s < n; s++) {
        if (x[s] == 0) continue;
        const double d_score = x[s] * (dp[s] - delta);
        const double t =
            p->softcap > 0 ? tanh(scaled_dot(p, seq, i, h, seq->kv_origin + s) / p->softcap) : 0;
        const double d_dot = d_score * (1 - t * t) * p->scale;
        add_to(&g->d_mask, b, h, token, s, d_score);
        for (int d = 0; d < p->dim; d++) {
            add_to(&g->d_q, b, token, h, d, d_dot * element(&p->k, b, seq->kv_first + s, hk, d));
            add_to(&g->d_k, b, seq->kv_first + s, hk, d, d_dot * element(&p->q, b, token, h, d));
        }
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
        for (int64_t row = 0; row < seq.q_size * p->heads && goes_on(p, &stopped); row++)
            differentiate(p, g, &seq, row / p->heads, row % p->heads, x, x + keys);
    }
    free(x);
    return stopped ? BANDATTN_INTERRUPTED : BANDATTN_OK;
}
