/* com.microsoft GroupQueryAttention: rotary embedding, a write to the KV cache, and attention. */
#include "common/doubts.h"
#include "operators/kernels.h"
#include "operators/present.h"

enum {
    Q,
    K,
    V,
    PAST_K,
    PAST_V,
    SEQLENS_K,
    TOTAL,
    COS,
    SIN,
    POSITIONS,
    BIAS,
    SINKS,
    K_SCALE,
    V_SCALE,
    Q_NORM,
    K_NORM,
    QUERY_SEQLENS,
    INPUTS
};
enum { OUTPUT, PRESENT_K, PRESENT_V };

typedef struct kernel {
    node_kernel base;
    int64_t heads, kv_heads, window;
    bool causal, rotary, interleaved, smooth_softmax;
    bool scales_channels[2]; /* of K and V */
    float scale, softcap;
} kernel;

typedef struct run {
    const kernel *kernel;
    node_run *node;
    value in[INPUTS];
    bandattn_tensor q, current[2], past[2]; /* (B, tokens, heads, channels) */
    int64_t batch, tokens, dim, slots;
    bool is_first_prompt;
    /* For each sequence: its first query's position, its queries, its keys after this step, and its
     * keys in the past. */
    int64_t *q_offset, *q_len, *kv_len, *kept;
    bandattn_args args;
} run;

/* ---- Inputs ---- */

static OrtStatus *read_qkv(run *r) {
    const value *q = &r->in[Q], *k = &r->in[K], *v = &r->in[V];
    const int64_t heads = r->kernel->heads, kv_heads = r->kernel->kv_heads;
    const int64_t in_query = k->given ? heads : heads + 2 * kv_heads;
    if (k->given != v->given) return invalid("only one of key and value is given: give both");
    if (q->rank != 3 || q->shape[2] % in_query)
        return invalid("query must have rank 3, with " I64 " heads on its last axis", in_query);
    r->batch = q->shape[0];
    r->tokens = q->shape[1];
    const int64_t dim = r->dim = q->shape[2] / in_query;
    r->q = heads_in(q, 0, heads, dim);
    /* A layer that shares another's cache brings no keys of its own. */
    const bool is_empty = k->rank == 3 && !k->shape[1];
    const int64_t shape[] = {r->batch, is_empty ? 0 : r->tokens, kv_heads * dim};
    for (int n = 0; n < 2; n++) {
        if (k->given)
            TRY(check_shape(n ? "value" : "key", k + n, "batch, tokens, channels", 3, shape));
        r->current[n] = k->given ? heads_in(k + n, 0, kv_heads, dim)
                                 : heads_in(q, (heads + n * kv_heads) * dim, kv_heads, dim);
    }
    return NULL;
}

static OrtStatus *read_past(run *r) {
    const value *past = &r->in[PAST_K];
    if (!past[0].given && !past[1].given) return NULL;
    const int64_t shape[] = {r->batch, r->kernel->kv_heads, past->rank == 4 ? past->shape[2] : 0,
                             r->dim};
    for (int n = 0; n < 2; n++) {
        TRY(check_shape(n ? "past_value" : "past_key", past + n,
                        "batch, KV heads, slots, head size", 4, shape));
        r->past[n] = heads_first(past[n].data, dtype_of(past[n].type), shape);
    }
    return NULL;
}

/* A first prompt starts at position 0 and may be padded on the right. Any other step ends at its
 * sequence's length. */
static OrtStatus *read_sequence(run *r, int64_t b) {
    const int32_t *given_q_len = (const int32_t *)r->in[QUERY_SEQLENS].data;
    const int64_t length = r->kv_len[b] = ((const int32_t *)r->in[SEQLENS_K].data)[b] + 1LL;
    const int64_t q_len = r->q_len[b] = given_q_len ? given_q_len[b] : r->tokens;
    if (length < 1 || length > r->slots)
        return invalid("seqlens_k is " I64 " for sequence " I64 ": it must be 0 to " I64,
                       length - 1, b, r->slots - 1);
    if (q_len < 0 || q_len > r->tokens || (q_len > length && !r->is_first_prompt))
        return invalid("sequence " I64 " has " I64 " new tokens in a step of " I64
                       ", but seqlens_k gives it " I64 " in all",
                       b, q_len, r->tokens, length);
    r->q_offset[b] = r->is_first_prompt ? 0 : length - q_len;
    r->kept[b] = r->current[0].shape[1] ? r->q_offset[b] : length;
    if (r->kept[b] > r->past[0].shape[1])
        return invalid("seqlens_k gives sequence " I64 " a past of " I64
                       " tokens, but past_key has " I64,
                       b, r->kept[b], r->past[0].shape[1]);
    return NULL;
}

static OrtStatus *read_lengths(run *r) {
    const value *total = &r->in[TOTAL], *q_len = &r->in[QUERY_SEQLENS];
    if (total->bytes != sizeof(int32_t) || *(const int32_t *)total->data < 1)
        return invalid("total_sequence_length must be one positive number");
    if (r->in[SEQLENS_K].bytes != (size_t)r->batch * sizeof(int32_t))
        return invalid("seqlens_k needs one element for each of " I64 " sequences", r->batch);
    if (q_len->given) TRY(check_shape("query_seqlens", q_len, "batch", 1, &r->batch));
    const int64_t longest = *(const int32_t *)total->data, past = r->past[0].shape[1];
    r->slots = longest > past ? longest : past;
    r->is_first_prompt = !q_len->given && longest == r->tokens;
    TRY(allocate(r->node, 4 * r->batch, sizeof(int64_t), &r->q_offset));
    r->q_len = r->q_offset + r->batch;
    r->kv_len = r->q_len + r->batch;
    r->kept = r->kv_len + r->batch;
    for (int64_t b = 0; b < r->batch; b++)
        TRY(read_sequence(r, b));
    return NULL;
}

/* ---- Rotary embedding ---- */

/* One for each token. A first prompt reads only the first of position_ids. */
static OrtStatus *list_positions(run *r, int64_t **positions) {
    const value *ids = &r->in[POSITIONS];
    const int64_t *given = (const int64_t *)ids->data;
    r->node->is_unsafe = ids->given && ids->rank < 2;
    if (ids->given && (ids->rank != 2 || ids->shape[0] != r->batch || ids->shape[1] < r->tokens))
        return invalid("position_ids must have shape (batch, tokens) = (" I64 ", " I64 ")",
                       r->batch, r->tokens);
    TRY(allocate(r->node, r->batch * r->tokens, sizeof(int64_t), positions));
    for (int64_t b = 0, n = 0; b < r->batch; b++) {
        for (int64_t i = 0; i < r->tokens; i++, n++) {
            int64_t *position = &(*positions)[n];
            if (i >= r->q_len[b])
                *position = 0;
            else if (!ids->given)
                *position = r->q_offset[b] + i;
            else if (!r->is_first_prompt)
                *position = given[n];
            else if (__builtin_add_overflow(given[0], i, position))
                return invalid("position_ids starts at " I64 ", which is too large", given[0]);
        }
    }
    return NULL;
}

/* Each token goes to the library as a sequence of its own, since it has its own position. */
static OrtStatus *rotate(run *r, const int64_t *positions, bandattn_tensor *x) {
    const value *cos = &r->in[COS], *sin = &r->in[SIN];
    const int64_t *shape = x->shape, tokens = shape[0] * shape[1];
    if (!tokens || !r->dim) return NULL;
    void *memory;
    TRY(allocate(r->node, element_count(shape, 4), element_size(x->dtype), &memory));
    bandattn_rotary_args args = {
        sizeof args,
        r->kernel->interleaved,
        .x =
            {x->data, x->dtype, 4, {tokens, 1, shape[2], shape[3]}, {x->stride[1], 0, shape[3], 1}},
        .out = bandattn_tensor4(memory, x->dtype, tokens, 1, shape[2], shape[3]),
        .cos = bandattn_tensor_of(cos->data, x->dtype, 2, cos->shape),
        .sin = bandattn_tensor_of(sin->data, x->dtype, 2, sin->shape),
        .at.each = bandattn_tensor1(positions, BANDATTN_I64, tokens)};
    *x = bandattn_tensor4(memory, x->dtype, shape[0], shape[1], shape[2], shape[3]);
    return CALL(r->node, bandattn_rotary, &args);
}

static OrtStatus *rotate_q_and_k(run *r) {
    if (r->in[COS].rank != 2 || r->in[SIN].rank != 2)
        return invalid("do_rotary is set: cos_cache and sin_cache must be given, with rank 2");
    int64_t *positions = NULL;
    TRY(list_positions(r, &positions));
    TRY(rotate(r, positions, &r->q));
    return rotate(r, positions, &r->current[0]);
}

/* ---- The cache ---- */

static OrtStatus *read_scale(const run *r, int n, bandattn_tensor *scale) {
    const value *x = &r->in[K_SCALE + n];
    const bool channels = r->kernel->scales_channels[n];
    const int64_t shape[] = {channels ? r->kernel->kv_heads : 1, channels ? r->dim : 1};
    if (x->bytes != (size_t)(shape[0] * shape[1]) * sizeof(float))
        return invalid("%s must have " I64 " elements", n ? "v_scale" : "k_scale",
                       shape[0] * shape[1]);
    *scale = bandattn_tensor_of(x->data, BANDATTN_F32, 2, shape);
    return NULL;
}

/* If the present is bound to the past's memory, only the new tokens are written. */
static OrtStatus *update_cache(run *r) {
    bandattn_args *a = &r->args;
    const int64_t shape[] = {r->batch, r->kernel->kv_heads, r->slots, r->dim};
    for (int n = 0; n < 2; n++) {
        bandattn_tensor *present = n ? &a->v : &a->k;
        const int32_t dtype = r->past[n].dtype ? r->past[n].dtype : r->q.dtype;
        if (element_size(dtype) == 1) TRY(read_scale(r, n, n ? &a->v_scale : &a->k_scale));
        TRY(make_present(r->node, PRESENT_K + (size_t)n, dtype, shape, present));
        if (present->data != r->past[n].data)
            TRY(fill_present(r->node, &r->past[n], r->kept, NULL, present));
    }
    for (int64_t b = 0; r->dim && r->current[0].shape[1] && b < r->batch; b++) {
        const bandattn_append_args write = {
            sizeof write,
            .k_cache = slice(a->k, 0, b, 1),
            .v_cache = slice(a->v, 0, b, 1),
            .k = slice(slice(r->current[0], 0, b, 1), 1, 0, r->q_len[b]),
            .v = slice(slice(r->current[1], 0, b, 1), 1, 0, r->q_len[b]),
            .at = bandattn_all(r->q_offset[b]),
            .k_scale = a->k_scale,
            .v_scale = a->v_scale};
        TRY(CALL(r->node, bandattn_append, &write));
    }
    return NULL;
}

/* ---- Attention ---- */

/* The bias may have more keys than any sequence, and the cache more slots than the bias. */
static OrtStatus *set_bias(run *r) {
    const value *bias = &r->in[BIAS];
    int64_t keys = 0;
    for (int64_t b = 0; b < r->batch; b++)
        keys = r->kv_len[b] > keys ? r->kv_len[b] : keys;
    if (bias->rank != 4 || bias->shape[2] != r->tokens || bias->shape[3] < keys)
        return invalid("attention_bias must have rank 4, with " I64 " queries and " I64 " keys",
                       r->tokens, keys);
    r->args.mask = bandattn_tensor_of(bias->data, dtype_of(bias->type), 4, bias->shape);
    r->args.mask.shape[3] = r->args.k.shape[1] = r->args.v.shape[1] = keys;
    return NULL;
}

static OrtStatus *set_sinks(run *r) {
    static const float zero = 0;
    const value *sinks = &r->in[SINKS];
    const int64_t heads = r->kernel->heads;
    if (sinks->given) {
        TRY(check_shape("head_sink", sinks, "heads", 1, &heads));
        r->args.sinks = bandattn_tensor1(sinks->data, dtype_of(sinks->type), heads);
    } else if (r->kernel->smooth_softmax) {
        r->args.sinks = bandattn_tensor1(&zero, BANDATTN_F32, heads);
        r->args.sinks.stride[0] = 0;
    }
    return NULL;
}

static OrtStatus *write_output(run *r) {
    const kernel *k = r->kernel;
    const bandattn_band band = {sizeof band,
                                k->causal,
                                k->window > 0 ? k->window : 0,
                                .q_offset.each =
                                    bandattn_tensor1(r->q_offset, BANDATTN_I64, r->batch),
                                .q_len.each = bandattn_tensor1(r->q_len, BANDATTN_I64, r->batch),
                                .kv_len.each = bandattn_tensor1(r->kv_len, BANDATTN_I64, r->batch)};
    value y;
    TRY(make_output(r->node->context, OUTPUT, (int64_t[]){r->batch, r->tokens, k->heads * r->dim},
                    3, &y));
    if (!r->dim) return NULL; /* the runtime would divide by it */
    bandattn_args args = r->args;
    args.q = r->q;
    args.out = heads_in(&y, 0, k->heads, r->dim);
    args.band = &band;
    if (k->scale != 0) args.scale = bandattn_real_of(k->scale);
    if (k->softcap > 0) args.softcap = k->softcap;
    /* The runtime's kernels differ on a row that the bias hides. */
    const row_rules rules = {.empty_is_zero = !args.mask.dtype, .lowest_lse = SWAMPS_SCORES};
    TRY(attend_and_doubt(r->node, &args, rules, false));
    return doubt_hidden_keys(r->node, &args);
}

static OrtStatus *attend(node_run *node, const void *own) {
    run r = {.kernel = own, .node = node, .args = BANDATTN_ARGS_INIT};
    TRY(get_inputs(node->context, INPUTS, r.in));
    TRY(read_qkv(&r));
    TRY(read_past(&r));
    TRY(read_lengths(&r));
    TRY(set_sinks(&r));
    if (r.kernel->rotary) TRY(rotate_q_and_k(&r));
    TRY(update_cache(&r));
    if (r.in[BIAS].given) TRY(set_bias(&r));
    return write_output(&r);
}

static bool is_per_channel(const OrtKernelInfo *info, const char *name) {
    char text[16];
    size_t size = sizeof text;
    return succeeded(ort->KernelInfoGetAttribute_string(info, name, text, &size)) &&
           !strcmp(text, "PER_CHANNEL");
}

OrtStatus *create_group_query(const OrtKernelInfo *info, node_kernel **result) {
    const kernel k = {.base.function = attend,
                      .heads = int_attribute(info, "num_heads", 0),
                      .kv_heads = int_attribute(info, "kv_num_heads", 0),
                      .window = int_attribute(info, "local_window_size", -1),
                      .causal = int_attribute(info, "causal", 1) == 1,
                      .rotary = int_attribute(info, "do_rotary", 0) == 1,
                      .interleaved = int_attribute(info, "rotary_interleaved", 0) == 1,
                      .smooth_softmax = int_attribute(info, "smooth_softmax", 0) == 1,
                      .scales_channels = {is_per_channel(info, "k_quant_type"),
                                          is_per_channel(info, "v_quant_type")},
                      .scale = float_attribute(info, "scale", 0),
                      .softcap = float_attribute(info, "softcap", 0)};
    return copy_kernel_to_heap(&k, sizeof k, result);
}
