/* The inputs of com.microsoft MultiHeadAttention. Q, K and V come projected, but without their
 * bias. */
#include "operators/kernels.h"
#include "operators/multi_head.h"
#include "operators/present.h"

enum { Q, K, V, QKV_BIAS, KEY_MASK, BIAS, PAST_K, PAST_V, PAST_LENGTH, INPUTS };
enum { OUTPUT, PRESENT_K, PRESENT_V };

typedef struct kernel {
    node_kernel base;
    multi_head_attributes attributes;
    bool has_present;
} kernel;

/* K and V may also lie heads first, as the cached keys of cross-attention do. */
static OrtStatus *read_qkv(const value *in, int64_t heads, bandattn_tensor *qkv) {
    const value *q = &in[Q], *k = &in[K], *v = &in[V];
    if (q->rank != 3 || q->shape[2] % heads)
        return invalid("query must have rank 3, with " I64 " heads on its last axis", heads);
    if (k->rank != v->rank || (k->rank != 3 && k->rank != 4))
        return invalid("key and value must both have rank 3, or both rank 4");
    const int64_t batch = q->shape[0], keys = k->shape[k->rank - 2], dim = q->shape[2] / heads;
    qkv[Q] = heads_in(q, 0, heads, dim);
    for (int n = K; n <= V; n++) {
        const char *name = n == K ? "key" : "value";
        if (k->rank == 3) {
            const int64_t own_dim = n == K ? dim : v->shape[2] / heads;
            TRY(check_shape(name, &in[n], "batch, keys, heads times head size", 3,
                            (int64_t[]){batch, keys, heads * own_dim}));
            qkv[n] = heads_in(&in[n], 0, heads, own_dim);
        } else {
            const int64_t shape[] = {batch, heads, keys, n == K ? dim : v->shape[3]};
            TRY(check_shape(name, &in[n], "batch, heads, keys, head size", 4, shape));
            qkv[n] = heads_first(in[n].data, qkv[Q].dtype, shape);
        }
    }
    return NULL;
}

typedef struct bias_job {
    const value *x;
    const float *bias;
    float *sums;
} bias_job;

static void add_bias_to_rows(const void *job, int64_t begin, int64_t end) {
    const bias_job *j = job;
    const int64_t width = j->x->shape[2];
    for (int64_t at = begin * width; at < end * width; at += width) {
        float *sums = j->sums + at;
        if (j->x->type == TYPE(FLOAT))
            for (int64_t e = 0; e < width; e++)
                sums[e] = ((const float *)j->x->data)[at + e] + j->bias[e];
        else
            for (int64_t e = 0; e < width; e++)
                sums[e] = number_at(j->x->data, j->x->type, at + e) + j->bias[e];
    }
}

/* The sums are f32. Keys and values that lie heads first have their bias already. */
static OrtStatus *add_biases(node_run *run, const value *in, bandattn_tensor *qkv) {
    const int64_t count = qkv[Q].shape[2] * (2 * qkv[Q].shape[3] + qkv[V].shape[3]);
    TRY(check_shape("bias", &in[QKV_BIAS], "channels of query, key and value", 1, &count));
    float *bias;
    TRY(allocate(run, count, sizeof *bias, &bias));
    for (int64_t e = 0; e < count; e++)
        bias[e] = number_at(in[QKV_BIAS].data, in[QKV_BIAS].type, e);
    for (int n = Q; n <= V && in[n].rank == 3; bias += in[n++].shape[2]) {
        bias_job job = {&in[n], bias, NULL};
        TRY(allocate(run, element_count(in[n].shape, 3), sizeof(float), &job.sums));
        TRY(for_rows(run, element_count(in[n].shape, 2), in[n].shape[2] * (int64_t)sizeof(float),
                     add_bias_to_rows, &job));
        qkv[n].data = job.sums;
        qkv[n].dtype = BANDATTN_F32;
    }
    return NULL;
}

/* With past_sequence_length, the past is a buffer of fixed size that also takes the new tokens. */
static OrtStatus *read_past_length(const value *in, int64_t tokens, int64_t *past, int64_t *slots) {
    *past = in[PAST_K].rank == 4 ? in[PAST_K].shape[2] : 0;
    *slots = *past + tokens;
    if (!in[PAST_K].given || !in[PAST_LENGTH].given) return NULL;
    *slots = *past;
    *past = in[PAST_LENGTH].bytes == sizeof(int32_t) ? *(const int32_t *)in[PAST_LENGTH].data : -1;
    if (*past < 0 || *past + tokens > *slots)
        return invalid("past_sequence_length must be one number, and leave room for " I64
                       " tokens in " I64 " slots",
                       tokens, *slots);
    return NULL;
}

/* Replaces the call's keys and values with those of the present. */
static OrtStatus *update_cache(node_run *run, const value *in, multi_head_call *call) {
    bandattn_append_args write = {sizeof write, .k = call->k, .v = call->v};
    const int32_t dtype = dtype_of(in[Q].type);
    const int64_t tokens = call->k.shape[1];
    int64_t slots;
    TRY(read_past_length(in, tokens, &call->past, &slots));
    for (int n = 0; n < 2; n++) {
        const value *given = &in[PAST_K + n];
        bandattn_tensor past = {0}, *present = n ? &write.v_cache : &write.k_cache;
        int64_t shape[] = {call->q.shape[0], call->q.shape[2], 0, (n ? call->v : call->k).shape[3]};
        if (in[PAST_K].given || in[PAST_V].given) {
            shape[2] = in[PAST_LENGTH].given ? slots : call->past;
            run->is_unsafe = given->rank == 4 && given->shape[3] != shape[3];
            TRY(check_shape(n ? "past_value" : "past_key", given, "batch, heads, past, head size",
                            4, shape));
            past = heads_first(given->data, dtype, shape);
        }
        shape[2] = slots;
        TRY(make_present(run, PRESENT_K + (size_t)n, dtype, shape, present));
        if (present->data != past.data) TRY(fill_present(run, &past, NULL, NULL, present));
    }
    write.at = bandattn_all(call->past);
    call->k = slice(write.k_cache, 1, 0, call->past + tokens);
    call->v = slice(write.v_cache, 1, 0, call->past + tokens);
    if (!write.v.shape[3]) write.v = write.v_cache = (bandattn_tensor){0};
    return CALL(run, bandattn_append, &write);
}

static OrtStatus *attend(node_run *run, const void *own) {
    const kernel *k = own;
    value in[INPUTS];
    bandattn_tensor qkv[3] = {{0}};
    TRY(get_inputs(run->context, INPUTS, in));
    TRY(read_qkv(in, k->attributes.heads, qkv));
    if (in[QKV_BIAS].given) TRY(add_biases(run, in, qkv));
    multi_head_call call = {qkv[Q], qkv[K], qkv[V], 0, in[KEY_MASK], in[BIAS]};
    if (k->has_present || in[PAST_K].given || in[PAST_V].given) TRY(update_cache(run, in, &call));
    return attend_multi_head(run, &k->attributes, &call);
}

OrtStatus *create_multi_head(const OrtKernelInfo *info, node_kernel **result) {
    const kernel k = {{.function = attend},
                      read_multi_head_attributes(info),
                      has_output(info, PRESENT_K) || has_output(info, PRESENT_V)};
    return copy_kernel_to_heap(&k, sizeof k, result);
}
