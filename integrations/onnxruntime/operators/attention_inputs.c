#include "operators/attention_inputs.h"

static bool is_float_type(int64_t type) {
    return type == TYPE(FLOAT) || type == TYPE(FLOAT16) || type == TYPE(BFLOAT16) ||
           type == TYPE(DOUBLE);
}

static OrtStatus *check_attributes(const attributes *a) {
    if (a->causal != 0 && a->causal != 1)
        return invalid("is_causal is " I64 ": it must be 0 or 1", a->causal);
    if (a->left < -1 || a->right < -1)
        return invalid("left_window_size is " I64 " and right_window_size is " I64
                       ": each must be at least 0, or -1 for no bound",
                       a->left, a->right);
    if (a->scores_mode < PRODUCTS || a->scores_mode > AFTER_SOFTMAX)
        return invalid("qk_matmul_output_mode is " I64 ": it must be 0 to 3", a->scores_mode);
    if (!is_float_type(a->softmax_precision))
        return invalid("softmax_precision is " I64 ": it must be a float type: 1, 10, 11 or 16",
                       a->softmax_precision);
    return NULL;
}

OrtStatus *read_attributes(const OrtKernelInfo *info, attributes *a) {
    *a = (attributes){.heads = int_attribute(info, "q_num_heads", 0),
                      .kv_heads = int_attribute(info, "kv_num_heads", 0),
                      .causal = int_attribute(info, "is_causal", 0),
                      .left = int_attribute(info, "left_window_size", -1),
                      .right = int_attribute(info, "right_window_size", -1),
                      .scores_mode = int_attribute(info, "qk_matmul_output_mode", PRODUCTS),
                      .softmax_precision = int_attribute(info, "softmax_precision", TYPE(FLOAT))};
    float number;
    if (succeeded(ort->KernelInfoGetAttribute_float(info, "scale", &number)))
        a->scale = bandattn_real_of(number);
    a->softcap = float_attribute(info, "softcap", 0);
    return ort->KernelInfo_GetOperatorSinceVersion(info, &a->opset);
}

/* Q, K or V, in either layout. `heads` is the attribute that `attribute` names. */
static OrtStatus *split_heads(const char *name, const value *x, size_t rank, const char *attribute,
                              int64_t heads, bandattn_tensor *t) {
    if (x->rank != rank || (rank != 3 && rank != 4))
        return invalid("%s has rank %zu: Q, K and V must all have rank 3, or all rank 4", name,
                       x->rank);
    if (rank == 4) {
        if (heads && heads != x->shape[1])
            return invalid("%s is " I64 ", but %s has " I64 " heads", attribute, heads, name,
                           x->shape[1]);
        *t = heads_first(x->data, dtype_of(x->type), x->shape);
        return NULL;
    }
    if (heads < 1 || x->shape[2] % heads)
        return invalid("%s is " I64 ": with rank 3 it must be given, and divide the " I64
                       " on the last axis of %s",
                       attribute, heads, x->shape[2], name);
    *t = bandattn_tensor4(x->data, dtype_of(x->type), x->shape[0], x->shape[1], heads,
                          x->shape[2] / heads);
    return NULL;
}

static OrtStatus *read_past(const char *name, const value *x, const bandattn_tensor *current,
                            int64_t length, bandattn_tensor *t) {
    const int64_t shape[] = {current->shape[0], current->shape[2], length, current->shape[3]};
    TRY(check_shape(name, x, "batch, KV heads, past length, head size", 4, shape));
    *t = heads_first(x->data, current->dtype, shape);
    return NULL;
}

static OrtStatus *read_lengths(const value *x, inputs *in) {
    const int64_t batch = in->q.shape[0], *lengths = (const int64_t *)x->data;
    if (x->bytes != (size_t)batch * sizeof *lengths)
        return invalid("nonpad_kv_seqlen has %zu elements: it needs one for each of " I64
                       " sequences",
                       x->bytes / sizeof *lengths, batch);
    for (int64_t b = 0; b < batch; b++)
        if (lengths[b] < 0 || lengths[b] > in->total)
            return invalid("nonpad_kv_seqlen is " I64 " for sequence " I64
                           ": it must be 0 to the cache's length, " I64,
                           lengths[b], b, in->total);
    in->lengths = bandattn_tensor1(lengths, BANDATTN_I64, batch);
    return NULL;
}

static OrtStatus *check_mask(const inputs *in) {
    const value *mask = &in->mask;
    const int64_t *q = in->q.shape, sizes[] = {q[0], q[2], q[1]};
    if (mask->rank > 4 || (mask->rank && mask->shape[mask->rank - 1] > in->total))
        return invalid("attn_mask must have rank 4 or less, and at most " I64
                       " keys on its last axis",
                       in->total);
    for (size_t axis = 0; axis + 1 < mask->rank; axis++)
        if (mask->shape[axis] != 1 && mask->shape[axis] != sizes[axis + 4 - mask->rank])
            return invalid("attn_mask has " I64 " on axis %zu: it must have 1 or " I64,
                           mask->shape[axis], axis, sizes[axis + 4 - mask->rank]);
    return NULL;
}

OrtStatus *read_inputs(const OrtKernelContext *context, const attributes *a, inputs *in) {
    enum { Q, K, V, MASK, PAST_K, PAST_V, LENGTHS, INPUTS };
    value x[INPUTS];
    TRY(check_attributes(a));
    TRY(get_inputs(context, INPUTS, x));
    *in = (inputs){.rank = x[Q].rank, .mask = x[MASK]};
    if (x[PAST_K].given != x[PAST_V].given)
        return invalid("only one of past_key and past_value is given: give both");
    if (x[PAST_K].given && x[LENGTHS].given)
        return invalid(
            "past_key and nonpad_kv_seqlen are both given: a node has one kind of cache");
    if (a->opset >= 25 && in->rank == 4 && (a->heads || a->kv_heads))
        return invalid("q_num_heads or kv_num_heads is set: from opset 25 on, only with rank 3");

    TRY(split_heads("Q", &x[Q], in->rank, "q_num_heads", a->heads, &in->q));
    TRY(split_heads("K", &x[K], in->rank, "kv_num_heads", a->kv_heads, &in->k));
    TRY(split_heads("V", &x[V], in->rank, "kv_num_heads", a->kv_heads, &in->v));
    if (memcmp(in->k.shape, in->v.shape, 3 * sizeof *in->k.shape) != 0)
        return invalid("K and V differ in their batch size, length or number of heads");
    if (in->q.shape[0] != in->k.shape[0]) return invalid("Q and K differ in their batch size");
    if (in->k.shape[2] < 1 || in->q.shape[2] % in->k.shape[2])
        return invalid("Q has " I64 " heads and K has " I64 ": the second must divide the first",
                       in->q.shape[2], in->k.shape[2]);
    if (x[PAST_K].given) {
        in->past = x[PAST_K].rank == 4 ? x[PAST_K].shape[2] : 0;
        TRY(read_past("past_key", &x[PAST_K], &in->k, in->past, &in->past_k));
        TRY(read_past("past_value", &x[PAST_V], &in->v, in->past, &in->past_v));
    }
    in->total = in->past + in->k.shape[1];
    TRY(check_mask(in));
    return x[LENGTHS].given ? read_lengths(&x[LENGTHS], in) : NULL;
}
