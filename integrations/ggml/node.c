#include "node.h"

#include <math.h>

enum { HEADS = 2, SEQUENCES = 3 }; /* the axes of q, k, v and the mask */

static int64_t gcd(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* The longest run of heads or sequences over which every input has a constant stride. The mask
 * must not wrap around within it. K and V must each advance at every step or not at all, except
 * that GQA covers heads that they group alike. */
static int64_t run_length(const abi_tensor *node, int axis) {
    const abi_tensor *mask = node->src[ABI_MASK];
    const int64_t n = node->src[ABI_Q]->ne[axis];
    const int64_t k = node->src[ABI_K]->ne[axis], v = node->src[ABI_V]->ne[axis];
    int64_t run = mask && mask->ne[axis] > 1 ? mask->ne[axis] : n;
    if (axis == HEADS && run == n && (k == v || k == 1 || v == 1)) return n;
    if (k != n) run = gcd(run, n / k);
    if (v != n) run = gcd(run, n / v);
    return run;
}

static bool has_alibi(const abi_tensor *node) {
    return node->op_params.max_bias > 0 && node->src[ABI_MASK];
}

/* The slopes of the ALiBi paper: a geometric series over the largest power of two of the heads,
 * and for the other heads, the terms that lie halfway between those. */
static void write_slopes(const abi_tensor *node, float *slopes) {
    const int64_t heads = node->src[ABI_Q]->ne[HEADS];
    int64_t power = 1;
    while (2 * power <= heads)
        power *= 2;
    for (int64_t h = 0; h < heads; h++) {
        const float term = h < power ? (float)(h + 1) : (float)(h - power) + 0.5f;
        slopes[h] = exp2f(-node->op_params.max_bias * term / (float)power);
    }
}

/* Lists are padded with negative rows. Cutting those off spares the library a look at the mask to
 * see that each is hidden. */
static void write_lengths(const abi_tensor *rows, int32_t *kv_len) {
    for (int64_t b = 0; b < rows->ne[1]; b++) {
        const int32_t *list = (const int32_t *)rows->data + (size_t)b * rows->nb[1] / sizeof *list;
        int32_t length = (int32_t)rows->ne[0];
        while (length && list[length - 1] < 0)
            length--;
        kv_len[b] = length;
    }
}

static size_t tables_size(const abi_tensor *node) {
    const int64_t *ne = node->src[ABI_Q]->ne;
    return (size_t)ne[HEADS] * sizeof(float) + (size_t)ne[SEQUENCES] * sizeof(int32_t);
}

static ba_ggml_parts divide(const abi_tensor *node, void *tables, bool in_f32) {
    const int64_t *ne = node->src[ABI_Q]->ne;
    float *slopes = tables;
    int32_t *kv_len = (int32_t *)(slopes + ne[HEADS]);
    if (has_alibi(node)) write_slopes(node, slopes);
    if (node->src[ABI_KV_ROWS]) write_lengths(node->src[ABI_KV_ROWS], kv_len);
    const int64_t heads = run_length(node, HEADS), sequences = run_length(node, SEQUENCES);
    const int64_t count = ne[HEADS] / heads * (ne[SEQUENCES] / sequences);
    return (ba_ggml_parts){node, count, heads, sequences, slopes, kv_len, in_f32};
}

/* Keeps what `count` of n heads or sequences read, from `begin` on, of an axis of K or V. */
static void narrow_by_quotient(bandattn_tensor *t, int axis, int64_t begin, int64_t count,
                               int64_t n) {
    const int64_t group = n / t->shape[axis];
    narrow(t, axis, begin / group, larger(count / group, 1));
}

/* The same for the mask. An axis of 1 stays so, which tells the library that it is shared. */
static void narrow_by_remainder(bandattn_tensor *t, int axis, int64_t begin, int64_t count) {
    if (t->shape[axis] > 1) narrow(t, axis, begin % t->shape[axis], count);
}

static bandattn_tensor cache_view(const ba_ggml_parts *parts, int source, int64_t b, int64_t h) {
    const int64_t *ne = parts->node->src[ABI_Q]->ne;
    bandattn_tensor t = view(parts->node->src[source], SEQUENCES, 1, HEADS, 0);
    if (parts->node->src[ABI_KV_ROWS]) {
        t = view(parts->node->src[source], 1, SEQUENCES, HEADS, 0); /* pages of one slot */
    } else {
        narrow_by_quotient(&t, 0, b, parts->sequences, ne[SEQUENCES]);
        expand(&t, 0, parts->sequences);
    }
    narrow_by_quotient(&t, 2, h, parts->heads, ne[HEADS]);
    return t;
}

static bandattn_tensor mask_view(const ba_ggml_parts *parts, int64_t b, int64_t h) {
    bandattn_tensor t = view(parts->node->src[ABI_MASK], SEQUENCES, HEADS, 1, 0);
    narrow_by_remainder(&t, 0, b, parts->sequences);
    narrow_by_remainder(&t, 1, h, parts->heads);
    narrow(&t, 2, 0, parts->node->src[ABI_Q]->ne[1]);
    narrow(&t, 3, 0, ba_ggml_key_count(parts->node));
    return t;
}

/* ggml rounds Q for every cache but f32 and fp8, whatever precision the node asks for: to the
 * cache's own type, or for a block format to 8 bits. fp8 itself has 4 bits, beside which f16's
 * rounding is lost. */
static int32_t compute_type(const bandattn_args *args) {
    if (args->k.dtype == BANDATTN_F32 || args->v.dtype == BANDATTN_F32) return BANDATTN_F32;
    return args->k.dtype == BANDATTN_BF16 && args->v.dtype == BANDATTN_BF16 ? BANDATTN_BF16
                                                                            : BANDATTN_F16;
}

/* The arguments may point at `band`. */
static void describe_part(const ba_ggml_parts *parts, int64_t part, bandattn_args *args,
                          bandattn_band *band) {
    const abi_tensor *node = parts->node, *sinks = node->src[ABI_SINKS];
    const abi_tensor *rows = node->src[ABI_KV_ROWS];
    const int64_t runs = node->src[ABI_Q]->ne[HEADS] / parts->heads;
    const int64_t b = part / runs * parts->sequences, h = part % runs * parts->heads;

    *args = (bandattn_args)BANDATTN_ARGS_INIT;
    args->q = view(node->src[ABI_Q], SEQUENCES, 1, HEADS, 0);
    args->out = view(node, 3, 2, 1, 0);
    narrow(&args->q, 0, b, parts->sequences);
    narrow(&args->q, 2, h, parts->heads);
    narrow(&args->out, 0, b, parts->sequences);
    narrow(&args->out, 2, h, parts->heads);

    args->k = cache_view(parts, ABI_K, b, h);
    args->v = cache_view(parts, ABI_V, b, h);
    args->k_format = ba_ggml_type_of(node->src[ABI_K]).format;
    args->v_format = ba_ggml_type_of(node->src[ABI_V]).format;
    args->k_scale = scale_of(&args->k);
    args->v_scale = scale_of(&args->v);
    const int64_t kv_heads = larger(args->k.shape[2], args->v.shape[2]);
    expand(&args->k, 2, kv_heads);
    expand(&args->v, 2, kv_heads);
    args->compute = parts->in_f32 ? BANDATTN_F32 : compute_type(args);

    args->scale = bandattn_real_of(node->op_params.scale);
    args->softcap = fabsf(node->op_params.softcap); /* c * tanh(x / c) is even in c */
    if (node->src[ABI_MASK]) args->mask = mask_view(parts, b, h);
    if (has_alibi(node))
        args->mask_scale = bandattn_tensor1(parts->slopes + h, BANDATTN_F32, parts->heads);
    if (sinks) args->sinks = bandattn_tensor1((float *)sinks->data + h, BANDATTN_F32, parts->heads);
    if (rows) {
        args->block_table = view(rows, 1, 0, 2, 3);
        args->block_table.rank = 2;
        narrow(&args->block_table, 0, b, parts->sequences);
        *band = (bandattn_band)BANDATTN_BAND_INIT;
        band->kv_len = bandattn_each(parts->kv_len + b, parts->sequences);
        args->band = band;
    }
}

static bandattn_status ask(const ba_ggml_parts *parts, int64_t part, ba_ggml_request *r) {
    bandattn_args args;
    bandattn_band band;
    describe_part(parts, part, &args, &band);
    if (r->kind == BA_GGML_SIZE)
        return bandattn_workspace_size(r->context, &args, &r->size, r->error);
    if (r->kind == BA_GGML_CHECK) return bandattn_check(r->context, &args, r->error);
    args.workspace = r->workspace;
    args.workspace_size = r->size;
    return bandattn_plan_attention(r->context, &args, r->plan, r->error);
}

const ba_ggml_translation ba_ggml_attention = {"FLASH_ATTN_EXT", BA_ATTENTION, ba_ggml_classify,
                                               tables_size,      divide,       ask};
