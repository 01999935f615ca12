#include "support/accuracy.h"

#include "support/plain.h"

typedef struct bounds {
    double plain_out, plain_lse; /* plain attention's largest errors */
    double *out_slack, *lse_slack;
} bounds;

static void judge_row(const judge *j, bounds *allowed, int64_t b, int64_t i, int64_t h,
                      float *scores) {
    const int64_t row = (b * j->heads + h) * j->sq + i;
    const int64_t first = ((b * j->sq + i) * j->heads + h) * j->v_dim;
    const double *exact = j->scores + row * j->sk, lse = j->lse[row];
    const float sink = j->c->args.sinks.dtype ? (float)get(&j->c->args.sinks, h) : -INFINITY;
    float top = sink;
    double score_terms = 0;
    bool seen = false;
    for (int64_t s = 0; s < j->sk; s++) {
        double terms = 0;
        scores[s] = exact[s] == -INFINITY ? -INFINITY : plain_score(j, b, i, h, s, &terms);
        if (exact[s] == -INFINITY) continue;
        seen = true;
        score_terms += exp(exact[s] - lse) * terms;
        top = fmaxf(top, scores[s]);
    }
    allowed->lse_slack[row] = 0;
    memset(allowed->out_slack + first, 0, sizeof(double) * (size_t)j->v_dim);
    if (!seen) return;

    float z = expf(sink - top), sum[BA_MAX_DIM] = {0};
    for (int64_t s = 0; s < j->sk; s++)
        z += expf(scores[s] - top);
    for (int64_t s = 0; s < j->sk; s++) {
        if (exact[s] == -INFINITY) continue;
        const float *v =
            j->v + ((b * j->sk + s) * j->kv_heads + h * j->kv_heads / j->heads) * j->v_dim;
        const double factor = dropout_factor(j, row * j->sk + s);
        const float weight =
            (float)rounded(rounded(expf(scores[s] - top) / z, j->type) * factor, j->type);
        const double exact_weight = exp(exact[s] - lse) * factor;
        for (int d = 0; d < j->v_dim; d++) {
            sum[d] += weight * v[d];
            allowed->out_slack[first + d] += exact_weight * fabsf(v[d]);
        }
    }

    /* Scores are summed in f32, but their operands are rounded if they came in a wider type. */

    const double slack = 2 * roundoff(j->type) + 2 * roundoff(F32) +
                         2 * roundoff(j->narrowed ? j->type : F32) * score_terms;
    for (int d = 0; d < j->v_dim; d++) {
        allowed->out_slack[first + d] *= slack;
        allowed->plain_out =
            fmax(allowed->plain_out, fabs(rounded(sum[d], j->type) - j->out[first + d]));
    }
    allowed->lse_slack[row] = slack;
    allowed->plain_lse = fmax(allowed->plain_lse, fabs(top + logf(z) - lse));
}

void check_against_reference(call *c) {
    attend(c);
    const bandattn_args *a = &c->args;
    const judge j = judge_of(c);
    bounds allowed = {.out_slack = new_tensor(F64, PLAIN, 4, a->out.shape).data,
                      .lse_slack = TENSOR(F64, PLAIN, j.batch, j.heads, j.sq).data};
    float *row = TENSOR(F32, PLAIN, j.sk).data;
    for (int64_t n = 0; n < j.batch * j.sq * j.heads; n++)
        judge_row(&j, &allowed, n / j.heads / j.sq, n / j.heads % j.sq, n % j.heads, row);
    compare("out", &a->out, j.out, allowed.out_slack, 2 * allowed.plain_out);
    if (a->lse.dtype) compare("lse", &a->lse, j.lse, allowed.lse_slack, 2 * allowed.plain_lse);
}
