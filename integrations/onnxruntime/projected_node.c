/* com.microsoft Attention, in f32: one projection to Q, K and V, and then attention. */
#include "kernels.h"
#include "multi_head.h"
#include "present.h"
#include "projection.h"

enum { INPUT, WEIGHTS, QKV_BIAS, KEY_MASK, PAST, BIAS, INPUTS };
enum { OUTPUT, PRESENT };

typedef struct kernel {
    node_kernel base;
    multi_head_attributes attributes;
    int64_t widths[3];        /* of Q, K and V; all 0 if they are equal */
    int64_t weights_shape[2]; /* if they are a constant, and so kept transposed in the base */
} kernel;

/* The runtime then frees its own copy. */
static OrtStatus *keep_weights(OrtKernelImpl *base, const OrtValue *tensor, int index,
                               OrtAllocator *allocator, OrtSharedPrePackedWeightCache *shared,
                               bool *is_kept) {
    (void)allocator, (void)shared;
    *is_kept = false;
    if (index != WEIGHTS) return NULL;
    value weights;
    TRY(describe(tensor, &weights));
    if (weights.rank != 2 || !weights.bytes) return NULL;
    float *memory = malloc(weights.bytes);
    if (!memory) return out_of_memory();
    kernel *k = (kernel *)base;
    k->base.weights = transpose_weights(&weights, memory).data;
    memcpy(k->weights_shape, weights.shape, sizeof k->weights_shape);
    *is_kept = true;
    return NULL;
}

/* For the runtime's own kernel, which needs the weights as they were. */
static OrtStatus *restore_input(node_run *run, const void *own, size_t index, value *input) {
    const kernel *k = own;
    if (index != WEIGHTS || !k->base.weights) return get_input(run->context, index, input);
    const int64_t *shape = k->weights_shape, count = element_count(shape, 2);
    *input = (value){true, TYPE(FLOAT), 2, (size_t)count * sizeof(float), shape, NULL};
    TRY(allocate(run, count, sizeof(float), &input->data));
    transpose_weights(&(value){.shape = (int64_t[]){shape[1], shape[0]}, .data = k->base.weights},
                      (float *)input->data);
    return NULL;
}

static OrtStatus *read_weights(node_run *run, const kernel *k, matrix *weights) {
    *weights = (matrix){k->base.weights, k->weights_shape[1], k->weights_shape[0]};
    if (weights->data) return NULL;
    value given;
    float *memory;
    TRY(get_input(run->context, WEIGHTS, &given));
    if (given.rank != 2) return invalid("weights must have rank 2");
    TRY(allocate(run, element_count(given.shape, 2), sizeof(float), &memory));
    *weights = transpose_weights(&given, memory);
    return NULL;
}

static OrtStatus *make_qkv(node_run *run, const kernel *k, const value *in, multi_head_call *call) {
    const value *x = &in[INPUT];
    matrix weights;
    TRY(read_weights(run, k, &weights));
    if (x->rank != 3 || weights.columns != x->shape[2])
        return invalid("input must have rank 3, and weights a row for each of its channels");
    const int64_t heads = k->attributes.heads, width = weights.rows, *given = k->widths;
    const int64_t dim = (given[0] ? given[0] : width / 3) / heads;
    const int64_t v_dim = given[0] ? given[2] / heads : dim;
    if (heads * (2 * dim + v_dim) != width)
        return invalid("weights has " I64 " columns, which are not Q, K and V of " I64 " heads",
                       width, heads);
    TRY(check_shape("bias", &in[QKV_BIAS], "columns of weights", 1, &width));
    const int64_t shape[] = {x->shape[0], x->shape[1], width};
    value qkv = {.type = TYPE(FLOAT), .rank = 3, .shape = shape};
    TRY(allocate(run, element_count(shape, 3), sizeof(float), &qkv.data));
    call->q = heads_in(&qkv, 0, heads, dim);
    call->k = heads_in(&qkv, heads * dim, heads, dim);
    call->v = heads_in(&qkv, 2 * heads * dim, heads, v_dim);
    const matrix tokens = {(float *)x->data, x->shape[0] * x->shape[1], x->shape[2]};
    return project(run, k->base.gemm, tokens, weights, (const float *)in[QKV_BIAS].data,
                   (float *)qkv.data);
}

/* The past and the present hold K and then V, as two halves of their batch. */
static OrtStatus *update_cache(node_run *run, const value *past, multi_head_call *call) {
    const int64_t *k = call->k.shape, batch = k[0];
    call->past = past->rank == 5 ? past->shape[3] : 0;
    const int64_t past_shape[] = {2, batch, k[2], call->past, k[3]};
    const int64_t shape[] = {2, batch, k[2], call->past + k[1], k[3]};
    if (past->given)
        TRY(check_shape("past", past, "2, batch, heads, past, head size", 5, past_shape));
    value present;
    TRY(make_output(run->context, PRESENT, shape, 5, &present));
    if (!present.given)
        return past->given ? invalid("past is given: the node needs its present output") : NULL;
    if (call->v.shape[3] != k[3]) return invalid("with a present, K and V must have one head size");
    for (int n = 0; n < 2; n++) {
        bandattn_tensor *current = n ? &call->v : &call->k;
        const bandattn_tensor from =
            slice(heads_first(past->data, BANDATTN_F32, past_shape + 1), 0, n * batch, batch);
        const bandattn_tensor to =
            slice(heads_first(present.data, BANDATTN_F32, shape + 1), 0, n * batch, batch);
        TRY(fill_present(run, &from, NULL, current, &to));
        *current = to;
    }
    return NULL;
}

/* The runtime takes a mask with one key for a placeholder, unless it fits the call. */
static bool is_placeholder(const value *mask, int64_t batch, int64_t keys) {
    return mask->rank == 2 && mask->shape[1] == 1 &&
           (mask->shape[0] == batch ? keys != 1 : mask->shape[0] == 1);
}

static OrtStatus *attend(node_run *run, const void *own) {
    const kernel *k = own;
    value in[INPUTS] = {0};
    for (size_t n = 0; n < INPUTS; n++)
        if (n != WEIGHTS) TRY(get_input(run->context, n, &in[n]));
    multi_head_call call = {.bias = in[BIAS]};
    TRY(make_qkv(run, k, in, &call));
    TRY(update_cache(run, &in[PAST], &call));
    if (!is_placeholder(&in[KEY_MASK], call.q.shape[0], call.k.shape[1]))
        call.key_mask = in[KEY_MASK];
    return attend_multi_head(run, &k->attributes, &call);
}

OrtStatus *create_projected(const OrtKernelInfo *info, node_kernel **result) {
    kernel k = {{.impl.PrePackWeight = keep_weights,
                 .function = attend,
                 .fallback.read_input = restore_input},
                .attributes = read_multi_head_attributes(info)};
    size_t count = COUNT(k.widths);
    succeeded(ort->KernelInfoGetAttributeArray_int64(info, "qkv_hidden_sizes", k.widths, &count));
    return copy_kernel_to_heap(&k, sizeof k, result);
}
