#include "support/accuracy.h"

#include <stdlib.h>

static double rounded(double x, int32_t dtype) {
    double room;
    ba_store_real(&room, dtype, x);
    return ba_load_real(&room, dtype);
}

static double roundoff(int32_t dtype) {
    return dtype == BF16 ? 0x1p-8 : dtype == F16 ? 0x1p-11 : 0x1p-24;
}

/* An element of a tensor that broadcasts from the right. */
static double broadcast_at(const bandattn_tensor *t, int rank, const int64_t *index) {
    int64_t n = 0;
    for (int axis = 0; axis < t->rank; axis++)
        n = n * t->shape[axis] + (t->shape[axis] == 1 ? 0 : index[rank - t->rank + axis]);
    return get(t, n);
}

typedef struct judge {
    const call *c;
    int32_t type; /* of plain attention */
    int64_t sq, sk, heads, kv_heads, dim, v_dim;
    const float *q, *k, *v;         /* contiguous, and rounded to `type` */
    const double *out, *lse, *odds; /* the reference's results and scores */
    double plain_out, plain_lse;    /* plain attention's largest errors */
    double *out_slack, *lse_slack;
} judge;

static const float *operand(const bandattn_tensor *t, int32_t type) {
    const bandattn_tensor narrow = copy_of(t, type, PLAIN);
    return copy_of(&narrow, F32, PLAIN).data;
}

/* Plain attention's score. `terms` gets the size of what was summed for it. */
static float plain_score(const judge *j, int64_t b, int64_t i, int64_t h, int64_t slot,
                         double *terms) {
    const bandattn_args *a = &j->c->args;
    const bandattn_band *band = &j->c->band;
    const float *q = j->q + ((b * j->sq + i) * j->heads + h) * j->dim;
    const float *k =
        j->k + ((b * j->sk + slot) * j->kv_heads + h * j->kv_heads / j->heads) * j->dim;
    const double scale = a->scale.given ? a->scale.value : 1 / sqrt((double)j->dim);
    float dot = 0, size = 0;
    for (int d = 0; d < j->dim; d++) {
        dot += q[d] * k[d];
        size += fabsf(q[d] * k[d]);
    }
    double score = rounded(rounded(dot, j->type) * scale, j->type), bias = 0, alibi = 0;
    if (a->softcap > 0) score = rounded(a->softcap * tanh(score / a->softcap), j->type);
    if (a->mask.dtype && a->mask.dtype != BOOL)
        bias = broadcast_at(&a->mask, 4, (int64_t[]){b, h, i, slot});
    if (a->alibi_slopes.dtype) {
        const int64_t origin = per_seq_value(&band->kv_origin, b, 0);
        const int64_t newest =
            per_seq_value(&band->kv_len, b, origin + j->sk) - per_seq_value(&band->q_len, b, j->sq);
        const int64_t p = i + per_seq_value(&band->q_offset, b,
                                            band->align == BANDATTN_BOTTOM_RIGHT ? newest : 0);
        alibi =
            broadcast_at(&a->alibi_slopes, 2, (int64_t[]){b, h}) * (double)llabs(p - origin - slot);
    }
    *terms = fabs(scale) * size + fabs(bias) + fabs(alibi);
    return (float)rounded(score + bias - alibi, j->type);
}

static void judge_row(judge *j, int64_t b, int64_t i, int64_t h, float *scores) {
    const int64_t row = (b * j->heads + h) * j->sq + i;
    const int64_t first = ((b * j->sq + i) * j->heads + h) * j->v_dim;
    const double *exact = j->odds + row * j->sk, lse = j->lse[row];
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
    j->lse_slack[row] = 0;
    memset(j->out_slack + first, 0, sizeof(double) * (size_t)j->v_dim);
    if (!seen) return;

    float z = expf(sink - top), sum[BA_MAX_DIM] = {0};
    for (int64_t s = 0; s < j->sk; s++)
        z += expf(scores[s] - top);
    for (int64_t s = 0; s < j->sk; s++) {
        if (exact[s] == -INFINITY) continue;
        const float *v =
            j->v + ((b * j->sk + s) * j->kv_heads + h * j->kv_heads / j->heads) * j->v_dim;
        const float weight = (float)rounded(expf(scores[s] - top) / z, j->type);
        const double exact_weight = exp(exact[s] - lse);
        for (int d = 0; d < j->v_dim; d++) {
            sum[d] += weight * v[d];
            j->out_slack[first + d] += exact_weight * fabsf(v[d]);
        }
    }

    /* Scores are summed in f32, but their operands are rounded if they came in a wider type. */
    const bool narrowed = j->c->args.q.dtype != j->type || j->c->args.k.dtype != j->type;
    const double slack = 2 * roundoff(j->type) + 2 * roundoff(F32) +
                         2 * roundoff(narrowed ? j->type : F32) * score_terms;
    for (int d = 0; d < j->v_dim; d++) {
        j->out_slack[first + d] *= slack;
        j->plain_out = fmax(j->plain_out, fabs(rounded(sum[d], j->type) - j->out[first + d]));
    }
    j->lse_slack[row] = slack;
    j->plain_lse = fmax(j->plain_lse, fabs(top + logf(z) - lse));
}

/* Where there is no slack, the row saw no key and the result must be exact. */
static void compare(const char *name, const bandattn_tensor *got, const double *wanted,
                    const double *slack, double plain) {
    const double tiny = got->dtype == F16 ? 0x1p-25 : 0x1p-120;
    for (int64_t n = 0, count = count_of(got); n < count; n++) {
        const double x = get(got, n);
        const double allowed = 2 * plain + slack[n] + roundoff(got->dtype) * fabs(wanted[n]) + tiny;
        const bool right =
            slack[n] > 0 ? fabs(x - wanted[n]) <= allowed : x == rounded(wanted[n], got->dtype);
        if (!CHECK(right, "%s[%" PRId64 "] is %.9g, not %.9g within %.3g", name, n, x, wanted[n],
                   allowed))
            return;
    }
    CHECK(surroundings_untouched(got), "bytes around %s were written", name);
}

void check_against_reference(call *c) {
    attend(c);
    const bandattn_args *a = &c->args;
    const bool all_bf16 = a->q.dtype == BF16 && a->k.dtype == BF16 && a->v.dtype == BF16;
    const bool may_round = a->compute ? a->compute == BF16 : all_bf16;
    judge j = {.c = c,
               .type = may_round && test_rounds_to_bf16 ? BF16 : F32,
               .sq = a->q.shape[1],
               .sk = a->k.shape[1],
               .heads = a->q.shape[2],
               .kv_heads = a->k.shape[2],
               .dim = a->q.shape[3],
               .v_dim = a->v.shape[3]};
    const int64_t batch = a->q.shape[0];

    call exact = *c;
    exact.args.out = new_tensor(F64, PLAIN, 4, a->out.shape);
    exact.args.lse = TENSOR(F64, PLAIN, batch, j.heads, j.sq);
    const bandattn_tensor scores = TENSOR(F64, PLAIN, batch, j.heads, j.sq, j.sk);
    if (!CHECK(!bandattn_reference(args_of(&exact), NULL) &&
                   !bandattn_weights(args_of(&exact), BANDATTN_SCORES, &scores, NULL),
               "the reference refused the call"))
        return;
    j.out = exact.args.out.data;
    j.lse = exact.args.lse.data;
    j.odds = scores.data;
    j.q = operand(&a->q, j.type);
    j.k = operand(&a->k, j.type);
    j.v = operand(&a->v, j.type);
    j.out_slack = new_tensor(F64, PLAIN, 4, a->out.shape).data;
    j.lse_slack = TENSOR(F64, PLAIN, batch, j.heads, j.sq).data;

    float *row = TENSOR(F32, PLAIN, j.sk).data;
    for (int64_t n = 0; n < batch * j.sq * j.heads; n++)
        judge_row(&j, n / j.heads / j.sq, n / j.heads % j.sq, n % j.heads, row);
    compare("out", &a->out, j.out, j.out_slack, j.plain_out);
    if (a->lse.dtype) compare("lse", &a->lse, j.lse, j.lse_slack, j.plain_lse);
}
