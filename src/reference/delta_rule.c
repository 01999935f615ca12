/* The gated delta rule by the definition. */
#include <stdlib.h>

#include "reference/reference.h"
#include "reference/row.h"

static void read_unit_row(const ba_delta_rule *p, const ba_view *t, int64_t b, int64_t token,
                          int64_t h, double *to) {
    ba_read_row(t, b, token, ba_key_head_of(p, h), p->dim, to);
    double squares = BA_NORM_EPSILON;
    for (int i = 0; i < p->dim; i++)
        squares += to[i] * to[i];
    for (int i = 0; p->normalize && i < p->dim; i++)
        to[i] /= sqrt(squares);
}

/* Each channel of the value has its own column of the state. */
static void step(const ba_delta_rule *p, int64_t b, int64_t token, int64_t h, double *state) {
    double q[BA_MAX_DIM], k[BA_MAX_DIM], v[BA_MAX_DIM], decay[BA_MAX_DIM], beta;
    read_unit_row(p, &p->q, b, token, h, q);
    read_unit_row(p, &p->k, b, token, h, k);
    ba_read_row(&p->v, b, token, h, p->v_dim, v);
    ba_read_row(&p->gate, b, token, h, p->dim, decay);
    ba_read_row(&p->beta, b, token, h, 1, &beta);
    for (int i = 0; i < p->dim; i++)
        decay[i] = exp(decay[i]);
    for (ptrdiff_t j = 0; j < p->v_dim; j++) {
        double *column = state + j * p->dim, predicted = 0, out = 0;
        for (int i = 0; i < p->dim; i++) {
            column[i] *= decay[i];
            predicted += column[i] * k[i];
        }
        for (int i = 0; i < p->dim; i++) {
            column[i] += k[i] * beta * (v[j] - predicted);
            out += column[i] * q[i];
        }
        ba_store_real(ba_at(&p->out, b, token, h, j), p->out.dtype, p->scale * out);
    }
}

static void write_state(const ba_delta_rule *p, const ba_view *t, int64_t entry, int64_t h,
                        const double *state) {
    for (int n = 0; t->dtype && n < p->dim * p->v_dim; n++)
        ba_store_real(ba_at(t, entry, h, n % p->dim, n / p->dim), t->dtype, state[n]);
}

static bool run_head(const ba_delta_rule *p, int64_t b, int64_t h, double *state) {
    for (int n = 0; n < p->dim * p->v_dim; n++)
        state[n] = p->state.dtype ? ba_load_real(ba_at(&p->state, b, h, n % p->dim, n / p->dim),
                                                 p->state.dtype)
                                  : 0;
    const ba_range tokens = ba_tokens_of(&p->tokens, b);
    for (int64_t token = tokens.lo; token < tokens.hi; token++) {
        if (p->should_stop && p->should_stop(p->user)) return false;
        step(p, b, token, h, state);
        const int64_t left = tokens.hi - token - 1;
        if (left && left <= p->earlier)
            write_state(p, &p->earlier_states, (left - 1) * p->batch + b, h, state);
    }
    write_state(p, &p->state_out, b, h, state);
    return true;
}

bandattn_status ba_reference_delta_rule(const ba_delta_rule *p) {
    double *state = calloc((size_t)p->dim * (size_t)p->v_dim, sizeof *state);
    if (!state) return BANDATTN_NO_MEMORY;
    bool goes = true;
    for (int64_t n = 0; goes && n < p->batch * p->heads; n++)
        goes = run_head(p, n / p->heads, n % p->heads, state);
    free(state);
    for (ba_range rest = ba_unused_tokens(p); rest.lo < rest.hi; rest.lo++)
        for (int64_t n = 0; n < p->heads * p->v_dim; n++)
            ba_store_real(ba_at(&p->out, 0, rest.lo, n / p->v_dim, n % p->v_dim), p->out.dtype, 0);
    return goes ? BANDATTN_OK : BANDATTN_INTERRUPTED;
}
