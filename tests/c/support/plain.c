#include "support/plain.h"

#include <stdlib.h>

double rounded(double x, int32_t dtype) {
    double room = 0;
    ba_store_real(&room, dtype, x);
    return ba_load_real(&room, dtype);
}

double roundoff(int32_t dtype) {
    switch (dtype) {
    case BF16: return 0x1p-8;
    case F16: return 0x1p-11;
    case F32: return 0x1p-24;
    case F64: return 0x1p-53;
    default: return NAN;
    }
}

/* The error allowed in a result that underflows. */
static double underflow(int32_t dtype) {
    switch (dtype) {
    case F16: return 0x1p-25;
    case BF16:
    case F32:
    case F64: return 0x1p-120;
    default: return NAN;
    }
}

int64_t broadcast_index(const bandattn_tensor *t, int rank, const int64_t *index) {
    int64_t n = 0;
    for (int axis = 0; axis < t->rank; axis++)
        n = n * t->shape[axis] + (t->shape[axis] == 1 ? 0 : index[rank - t->rank + axis]);
    return n;
}

static double broadcast_at(const bandattn_tensor *t, int rank, const int64_t *index) {
    return get(t, broadcast_index(t, rank, index));
}

const float *operand(const bandattn_tensor *t, int32_t type) {
    const bandattn_tensor narrow = copy_of(t, type, PLAIN);
    return copy_of(&narrow, F32, PLAIN).data;
}

float plain_score(const baseline *base, int64_t b, int64_t i, int64_t h, int64_t slot,
                  double *terms) {
    const bandattn_args *a = &base->c->args;
    const bandattn_band *band = &base->c->band;
    const float *q = base->q + ((b * base->sq + i) * base->heads + h) * base->dim;
    const float *k =
        base->k +
        ((b * base->sk + slot) * base->kv_heads + h * base->kv_heads / base->heads) * base->dim;
    const double scale = base->scale;
    float dot = 0, size = 0;
    for (int d = 0; d < base->dim; d++) {
        dot += q[d] * k[d];
        size += fabsf(q[d] * k[d]);
    }
    double score = rounded(rounded(dot, base->type) * scale, base->type), bias = 0, alibi = 0;
    if (a->softcap > 0) score = rounded(a->softcap * tanh(score / a->softcap), base->type);
    if (a->mask.dtype && a->mask.dtype != BOOL)
        bias = broadcast_at(&a->mask, 4, (int64_t[]){b, h, i, slot});
    if (a->alibi_slopes.dtype) {
        const int64_t origin = per_seq_value(&band->kv_origin, b, 0);
        const int64_t newest = per_seq_value(&band->kv_len, b, origin + base->sk) -
                               per_seq_value(&band->q_len, b, base->sq);
        const int64_t p = i + per_seq_value(&band->q_offset, b,
                                            band->align == BANDATTN_BOTTOM_RIGHT ? newest : 0);
        alibi =
            broadcast_at(&a->alibi_slopes, 2, (int64_t[]){b, h}) * (double)llabs(p - origin - slot);
    }
    *terms = fabs(scale) * size + fabs(bias) + fabs(alibi);
    return (float)rounded(score + bias - alibi, base->type);
}

double dropout_factor(const baseline *base, int64_t n) {
    return !base->weights ? 1 : base->weights[n] != 0 ? 1 / (1 - base->c->args.dropout) : 0;
}

/* The type that the call may round to. Calls that are too small for int16 are held to f32. */
static int32_t rounded_type(const bandattn_args *a, int32_t compute) {
    if (test_on_gpu || (compute == BF16 && test_rounds_to_bf16)) return compute;
    const int64_t rows = a->q.shape[1] * a->q.shape[2] / ba_max(a->k.shape[2], 1);
    const bool is_large = rows >= 16 && a->q.shape[3] + a->v.shape[3] >= 64;
    return test_uses_int16(compute) && is_large && !a->invariant ? compute : F32;
}

baseline baseline_of(const call *c) {
    const bandattn_args *a = &c->args;
    const bool one_type = a->q.dtype == a->k.dtype && a->q.dtype == a->v.dtype;
    const int32_t compute = a->compute ? a->compute : one_type ? a->q.dtype : F32;
    baseline base = {.c = c,
                     .type = rounded_type(a, compute),
                     .batch = a->q.shape[0],
                     .sq = a->q.shape[1],
                     .sk = a->k.shape[1],
                     .heads = a->q.shape[2],
                     .kv_heads = a->k.shape[2],
                     .dim = a->q.shape[3],
                     .v_dim = a->v.shape[3]};
    base.narrowed = a->q.dtype != base.type || a->k.dtype != base.type;
    base.scale = a->scale.given ? a->scale.value : 1 / sqrt((double)base.dim);
    base.q = operand(&a->q, base.type);
    base.k = operand(&a->k, base.type);
    base.v = operand(&a->v, base.type);

    call exact = *c;
    exact.args.out = new_tensor(F64, PLAIN, 4, a->out.shape);
    exact.args.lse = TENSOR(F64, PLAIN, base.batch, base.heads, base.sq);
    const bandattn_tensor scores = TENSOR(F64, PLAIN, base.batch, base.heads, base.sq, base.sk);
    const bandattn_tensor weights =
        a->dropout > 0 ? new_tensor(F64, PLAIN, 4, scores.shape) : (bandattn_tensor){0};
    CHECK(!bandattn_reference(args_of(&exact), NULL) &&
              !bandattn_weights(args_of(&exact), BANDATTN_SCORES, &scores, NULL) &&
              (!weights.dtype ||
               !bandattn_weights(args_of(&exact), BANDATTN_PROBABILITIES, &weights, NULL)),
          "the reference refused the call");
    base.out = exact.args.out.data;
    base.lse = exact.args.lse.data;
    base.scores = scores.data;
    base.weights = weights.data;
    return base;
}

void compare(const char *name, const bandattn_tensor *got, const double *wanted,
             const double *slack, double shared) {
    const double tiny = underflow(got->dtype);
    for (int64_t n = 0, count = count_of(got); n < count; n++) {
        const double x = get(got, n);
        const double allowed = shared + slack[n] + roundoff(got->dtype) * fabs(wanted[n]) + tiny;
        const bool right =
            slack[n] > 0 ? fabs(x - wanted[n]) <= allowed : x == rounded(wanted[n], got->dtype);
        if (!CHECK(right, "%s[%" PRId64 "] is %.9g, not %.9g within %.3g", name, n, x, wanted[n],
                   allowed))
            return;
    }
    CHECK(surroundings_untouched(got), "bytes around %s were written", name);
}
