/* The Attention operator of opsets 23 to 25, as calls of the public API. */
#include <math.h>

#include "common/doubts.h"
#include "operators/attention_inputs.h"
#include "operators/kernels.h"
#include "operators/present.h"

enum { Y, PRESENT_K, PRESENT_V, SCORES, OUTPUTS };

typedef struct kernel {
    node_kernel base;
    attributes attributes;
    bool wanted[OUTPUTS];
} kernel;

/* One run of a node. */
typedef struct run {
    const kernel *kernel;
    node_run *node;
    inputs in;
    bandattn_args args;
    bandattn_band band;
} run;

/* ---- Keys and values ---- */

/* Returns in `all` the past tokens followed by the current ones. They are written to the present
 * output if the node has one, and else, if there is a past, to a temporary copy. */
static OrtStatus *concat_past(run *r, size_t output, const bandattn_tensor *past,
                              const bandattn_tensor *current, bandattn_tensor *all) {
    const int64_t shape[] = {current->shape[0], current->shape[2], r->in.total, current->shape[3]};
    *all = *current;
    if (!r->kernel->wanted[output] && !r->in.past) return NULL;
    TRY(make_present(r->node, output, current->dtype, shape, all));
    return fill_present(r->node, past, NULL, current, all);
}

/* ---- The mask and the band ---- */

static bool in_float64(const run *r) {
    return r->in.q.dtype == BANDATTN_F64 || r->in.v.dtype == BANDATTN_F64 ||
           r->kernel->attributes.softmax_precision == TYPE(DOUBLE);
}

/* A mask of a type that the kernels do not read is added like any other, from a copy in f32. */
static OrtStatus *set_mask(run *r) {
    const value *mask = &r->in.mask;
    const int32_t dtype = dtype_of(mask->type);
    r->args.mask = bandattn_tensor_of(mask->data, dtype, (int32_t)mask->rank, mask->shape);
    if (dtype == BANDATTN_BOOL || dtype == BANDATTN_F32 || dtype == BANDATTN_F16 ||
        dtype == BANDATTN_BF16 || (dtype == BANDATTN_F64 && in_float64(r)))
        return NULL;
    const int64_t count = element_count(mask->shape, mask->rank);
    TRY(allocate(r->node, count, sizeof(float), &r->args.mask.data));
    r->args.mask.dtype = BANDATTN_F32;
    for (int64_t n = 0; n < count; n++)
        ((float *)r->args.mask.data)[n] = number_at(mask->data, mask->type, n);
    return NULL;
}

/* Keys past the end of the mask are hidden. Opset 23 has no such rule, and broadcasts a last axis
 * of 1. */
static int64_t mask_length(const run *r) {
    const value *mask = &r->in.mask;
    const int64_t last = mask->rank ? mask->shape[mask->rank - 1] : r->in.total;
    return last == 1 && r->kernel->attributes.opset == 23 ? r->in.total : last;
}

/* The operator aligns queries in three ways. With past_key they follow the past. With
 * nonpad_kv_seqlen they align bottom-right. With neither they align top-left, even in decode. */
static OrtStatus *set_query_offsets(run *r, int64_t keys) {
    r->band.q_offset = bandattn_all(r->in.past);
    if (!r->in.lengths.dtype) return NULL;
    const int64_t batch = r->in.lengths.shape[0], *lengths = r->in.lengths.data;
    int64_t *own;
    TRY(allocate(r->node, 2 * batch, sizeof *own, &own));
    for (int64_t b = 0; b < batch; b++) {
        own[b] = lengths[b] - r->in.q.shape[1];
        own[batch + b] = lengths[b] < keys ? lengths[b] : keys;
    }
    r->band.q_offset = (bandattn_per_seq){.each = bandattn_tensor1(own, BANDATTN_I64, batch)};
    r->band.kv_len.each = bandattn_tensor1(own + batch, BANDATTN_I64, batch);
    return NULL;
}

static OrtStatus *describe_call(run *r) {
    const attributes *a = &r->kernel->attributes;
    r->args = (bandattn_args){sizeof r->args, .q = r->in.q, .band = &r->band, .scale = a->scale,
                              .softcap = a->softcap > 0 ? a->softcap : 0};
    r->band = (bandattn_band){sizeof r->band, .causal = a->causal != 0};
    if (a->left >= 0) r->band.left = bandattn_int_of(a->left);
    if (a->right >= 0 && !a->causal) r->band.right = bandattn_int_of(a->right);
    TRY(concat_past(r, PRESENT_K, &r->in.past_k, &r->in.k, &r->args.k));
    TRY(concat_past(r, PRESENT_V, &r->in.past_v, &r->in.v, &r->args.v));
    if (r->in.mask.given) TRY(set_mask(r));
    r->args.k.shape[1] = r->args.v.shape[1] = mask_length(r);
    return set_query_offsets(r, r->args.k.shape[1]);
}

/* ---- Results ---- */

static OrtStatus *write_output(run *r) {
    const int64_t *q = r->in.q.shape, v_dim = r->in.v.shape[3];
    const int64_t shape_3d[] = {q[0], q[1], q[2] * v_dim}, shape_4d[] = {q[0], q[2], q[1], v_dim};
    value y;
    TRY(make_output(r->node->context, Y, r->in.rank == 3 ? shape_3d : shape_4d, r->in.rank, &y));
    r->args.out = r->in.rank == 3 ? bandattn_tensor4(y.data, r->in.q.dtype, q[0], q[1], q[2], v_dim)
                                  : heads_first(y.data, r->in.q.dtype, shape_4d);
    /* The runtime gives zeros for a row that is masked with its type's lowest number, and in f16 it
     * rounds away the scores of any row that is masked far down. */
    const row_rules rules = {true, .lowest_lse =
                                       r->in.q.dtype == BANDATTN_F16 ? -0x1p10f : SWAMPS_SCORES};
    TRY(attend_and_doubt(r->node, &r->args, rules, in_float64(r)));
    return doubt_hidden_keys(r->node, &r->args);
}

/* NULL for a type that has none. */
static const void *minus_infinity(int32_t dtype) {
    static const uint16_t f16 = 0xfc00, bf16 = 0xff80;
    static const float f32 = -INFINITY;
    static const double f64 = -INFINITY;
    switch (dtype) {
    case BANDATTN_F16: return &f16;
    case BANDATTN_BF16: return &bf16;
    case BANDATTN_F32: return &f32;
    case BANDATTN_F64: return &f64;
    default: return NULL;
    }
}

/* Gives every element the value of a hidden key: a probability of 0, or a score of -inf. */
static void fill_masked_scores(const value *scores, int32_t dtype, bool probabilities) {
    const void *hidden = probabilities ? &(uint64_t){0} : minus_infinity(dtype);
    const size_t size = element_size(dtype);
    for (size_t at = 0; hidden && size && at < scores->bytes; at += size)
        memcpy(scores->data + at, hidden, size);
}

static OrtStatus *write_scores(const run *r) {
    const int64_t mode = r->kernel->attributes.scores_mode, *q = r->in.q.shape;
    const int64_t shape[] = {q[0], q[2], q[1], r->in.total};
    value scores;
    TRY(make_output(r->node->context, SCORES, shape, 4, &scores));
    bandattn_args args = r->args;
    if (mode < AFTER_MASK) {
        args.band = NULL;
        args.mask = (bandattn_tensor){0};
        args.k.shape[1] = r->in.total;
    }
    if (mode == PRODUCTS) args.softcap = 0;
    TRY(doubt_operand(r->node, &args.q));
    TRY(doubt_operand(r->node, &args.k));
    bandattn_tensor weights = bandattn_tensor_of(scores.data, args.q.dtype, 4, shape);
    weights.shape[3] = args.k.shape[1];
    if (weights.shape[3] < r->in.total)
        fill_masked_scores(&scores, args.q.dtype, mode == AFTER_SOFTMAX);
    const int32_t kind = mode == AFTER_SOFTMAX ? BANDATTN_PROBABILITIES : BANDATTN_SCORES;
    return checked(r->node, bandattn_weights(&args, kind, &weights, &r->node->error));
}

/* Where the runtime's answer depends on its opset or departs from the standard, or else NULL. */
static const char *doubt_of_node(const run *r) {
    const attributes *a = &r->kernel->attributes;
    if ((a->scale.given && a->scale.value <= 0) || !(a->softcap >= 0))
        return "the scale or the softcap is not positive";
    if (a->causal && r->in.q.shape[1] == 1 && r->in.past && r->in.k.shape[1] > 1)
        return "one causal query follows a past, and comes with several keys";
    return NULL;
}

static OrtStatus *attend(node_run *node, const void *own) {
    run r = {.kernel = own, .node = node};
    TRY(read_inputs(node->context, &r.kernel->attributes, &r.in));
    node->doubt = doubt_of_node(&r);
    TRY(describe_call(&r));
    TRY(write_output(&r));
    return r.kernel->wanted[SCORES] ? write_scores(&r) : NULL;
}

OrtStatus *create_attention(const OrtKernelInfo *info, node_kernel **result) {
    kernel k = {.base.function = attend};
    TRY(read_attributes(info, &k.attributes));
    for (size_t n = 0; n < OUTPUTS; n++)
        k.wanted[n] = has_output(info, n);
    return copy_kernel_to_heap(&k, sizeof k, result);
}
