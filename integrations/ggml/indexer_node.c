/* Translates a node of ggml_lightning_indexer. Innermost axis first, it has
 *
 *     q        (D, H, Sq, B)       weights  (H, Sq, 1, B)
 *     k        (D, 1, Sk, B)       mask     (Sk, Sq, 1, Bm)   f16; sequence b reads b % Bm
 *     output   (Sk, Sq, 1, B)
 */
#include "translation.h"

enum { Q, K, WEIGHTS, MASK, SOURCES };

static ba_ggml_outcome classify(const ba_ggml_host *host, const abi_tensor *node) {
    const abi_tensor *q = node->src[Q], *k = node->src[K], *mask = node->src[MASK];
    if (has_more_arguments(node, SOURCES, 0)) return BA_GGML_UNKNOWN_ARGUMENT;
    if (!q || !k || !mask) return BA_GGML_UNKNOWN_LAYOUT;
    if (!is_cache_type(host, k)) return BA_GGML_OTHER_CACHE;
    const int64_t keys = k->ne[2], tokens = q->ne[2], batch = q->ne[3];
    const bool is_known =
        q->type == ABI_F32 && is_plain(q) && has_shape(k, k->type, q->ne[0], 1, keys, batch) &&
        has_shape(node->src[WEIGHTS], ABI_F32, q->ne[1], tokens, 1, batch) &&
        has_shape(mask, ABI_F16, keys, tokens, 1, mask->ne[3]) && batch % mask->ne[3] == 0 &&
        has_shape(node, ABI_F32, keys, tokens, 1, batch);
    return is_known ? BA_GGML_TAKEN : BA_GGML_UNKNOWN_LAYOUT;
}

static ba_ggml_parts divide(const abi_tensor *node, void *tables, bool in_f32) {
    (void)tables, (void)in_f32;
    const int64_t batch = node->ne[3], masks = node->src[MASK]->ne[3];
    const int64_t sequences = masks > 1 ? masks : batch;
    return (ba_ggml_parts){.node = node, .count = batch / sequences, .sequences = sequences};
}

static bandattn_status ask(const ba_ggml_parts *parts, int64_t part, ba_ggml_request *r) {
    const abi_tensor *node = parts->node;
    bandattn_indexer_args args = BANDATTN_INDEXER_ARGS_INIT;
    args.q = view(node->src[Q], 3, 2, 1, 0);
    args.k = view(node->src[K], 3, 2, 1, 0);
    args.k_format = ba_ggml_type_of(node->src[K]).format;
    args.k_scale = scale_of(&args.k);
    args.weights = view(node->src[WEIGHTS], 3, 1, 0, 2);
    args.weights.rank = 3;
    args.mask = view(node->src[MASK], 3, 2, 1, 0);
    args.scores = view(node, 3, 2, 1, 0);
    bandattn_tensor *const batched[] = {&args.q, &args.k, &args.weights, &args.scores};
    for (size_t n = 0; n < sizeof batched / sizeof(void *); n++)
        narrow(batched[n], 0, part * parts->sequences, parts->sequences);
    if (r->kind != BA_GGML_PLAN)
        return bandattn_indexer_workspace_size(r->context, &args, &r->size, r->error);
    args.workspace = r->workspace;
    args.workspace_size = r->size;
    return bandattn_plan_indexer(r->context, &args, r->plan, r->error);
}

const ba_ggml_translation ba_ggml_indexer = {
    "LIGHTNING_INDEXER", BA_INDEXER, classify, NULL, divide, ask};
