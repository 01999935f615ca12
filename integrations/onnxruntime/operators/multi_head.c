#include "operators/multi_head.h"

#include <float.h>

#include "common/masks.h"

multi_head_attributes read_multi_head_attributes(const OrtKernelInfo *info) {
    return (multi_head_attributes){
        int_attribute(info, "num_heads", 0), int_attribute(info, "unidirectional", 0) == 1,
        float_attribute(info, "scale", 0), float_attribute(info, "mask_filter_value", -10000)};
}

/* A mask of rank 1 starts with each sequence's end. With 3 B + 2 numbers, the rest are running sums
 * that only GPU kernels read. */
static OrtStatus *flags_from_bounds(node_run *run, const value *x, int64_t batch, int64_t keys,
                                    int32_t **flags) {
    const int64_t count = x->shape[0];
    if (count != batch && count != 3 * batch + 2)
        return invalid("the key mask has " I64 " elements: with rank 1 and a batch of B = " I64
                       " it must have B or 3 B + 2",
                       count, batch);
    TRY(allocate(run, batch * keys, sizeof **flags, flags));
    const int32_t *bounds = (const int32_t *)x->data;
    for (int64_t b = 0; b < batch; b++)
        for (int64_t j = 0; j < keys; j++)
            (*flags)[b * keys + j] = j < bounds[b];
    return NULL;
}

static OrtStatus *read_key_mask(node_run *run, const multi_head_call *c, view *mask) {
    const value *x = &c->key_mask;
    const int64_t batch = c->q.shape[0], queries = c->q.shape[1], keys = c->k.shape[1];
    int32_t *flags = (int32_t *)x->data;
    if (x->rank == 1)
        TRY(flags_from_bounds(run, x, batch, keys, &flags));
    else if (x->rank == 2)
        TRY(check_shape("the key mask", x, "batch, keys", 2, (int64_t[]){batch, keys}));
    else
        TRY(check_shape("the key mask", x, "batch, queries, keys", 3,
                        (int64_t[]){batch, queries, keys}));
    *mask = contiguous(flags, TYPE(INT32), (dims){4, {batch, 1, x->rank == 3 ? queries : 1, keys}});
    return NULL;
}

static OrtStatus *read_bias(const multi_head_call *c, view *bias) {
    const value *x = &c->bias;
    int64_t shape[] = {c->q.shape[0], c->q.shape[2], c->q.shape[1], c->k.shape[1]};
    for (size_t axis = 0; axis < 2 && x->rank == 4; axis++)
        if (x->shape[axis] == 1) shape[axis] = 1;
    TRY(check_shape("attention_bias", x, "batch or 1, heads or 1, queries, keys", 4, shape));
    return view_of(x, bias);
}

/* The runtime hides the future with the lowest finite number. That is the causal band, unless a
 * mask or a bias may put all of a row's other keys as low. Then it must be part of the dense mask.
 */
static OrtStatus *set_masks(node_run *run, const multi_head_attributes *a, const multi_head_call *c,
                            mask_step *steps, int *count, bool *has_band) {
    const bool causal = a->unidirectional && c->q.shape[1] > 1;
    if (causal && c->k.shape[1] > c->past + c->q.shape[1]) /* the runtime shows it all keys */
        run->doubt = "the last causal query lies before the last key";
    if (c->key_mask.given) {
        steps[*count] = (mask_step){FILL_UNLESS, .number = a->mask_filter};
        TRY(read_key_mask(run, c, &steps[(*count)++].x));
    }
    if (causal && (c->bias.given || (c->key_mask.given && a->mask_filter <= SWAMPS_SCORES)))
        steps[(*count)++] = (mask_step){FILL_FUTURE, -FLT_MAX, .offset = c->past};
    else
        *has_band = causal;
    if (!c->bias.given) return NULL;
    steps[*count] = (mask_step){.action = ADD_BIAS};
    return read_bias(c, &steps[(*count)++].x);
}

OrtStatus *attend_multi_head(node_run *run, const multi_head_attributes *a,
                             const multi_head_call *c) {
    const bandattn_band band = {sizeof band, .causal = 1, .q_offset = bandattn_all(c->past)};
    mask_step steps[3];
    int count = 0;
    bool has_band = false;
    TRY(set_masks(run, a, c, steps, &count, &has_band));
    bandattn_args args = {sizeof args, .q = c->q, .k = c->k, .v = c->v,
                          .band = has_band ? &band : NULL};
    if (a->scale != 0) args.scale = bandattn_real_of(a->scale);
    const int64_t v_dim = c->v.shape[3];
    value y;
    TRY(make_output(run->context, 0, (int64_t[]){c->q.shape[0], c->q.shape[1], a->heads * v_dim}, 3,
                    &y));
    if (!v_dim) return NULL; /* the runtime would divide by it */
    args.out = heads_in(&y, 0, a->heads, v_dim);
    return attend_masked(run, &args, steps, count, false);
}
