/* Decides whether a node is one that node.c can translate. */
#include "node.h"

static bool divides(int64_t divisor, int64_t n) { return divisor == 1 || n % divisor == 0; }

static bool broadcasts_to(const abi_tensor *t, const abi_tensor *q) {
    return divides(t->ne[2], q->ne[2]) && divides(t->ne[3], q->ne[3]);
}

static bool has_unknown_argument(const ba_ggml_host *host, const abi_tensor *node) {
    const abi_op_params *p = &node->op_params;
    const int known = host->has_kv_rows ? ABI_KNOWN_SOURCES
                      : host->has_sinks ? ABI_KV_ROWS
                                        : ABI_SINKS;
    if (has_more_arguments(node, known, offsetof(abi_op_params, unknown) / sizeof(int32_t)))
        return true;
    if (p->n_kv_max && !host->has_n_kv_max) return true;
    /* Our accumulators are f32, as ggml's are for each of these. */
    return p->precision != ABI_PREC_UNDEFINED && p->precision != ABI_PREC_F32 &&
           p->precision != ABI_PREC_BF16;
}

static bool has_known_operands(const abi_tensor *node) {
    const abi_tensor *q = node->src[ABI_Q], *k = node->src[ABI_K], *v = node->src[ABI_V];
    return q->type == ABI_F32 && node->type == ABI_F32 && is_plain(q) && is_plain(k) &&
           is_plain(v) && is_plain(node) && broadcasts_to(k, q) && broadcasts_to(v, q) &&
           k->ne[0] == q->ne[0] && v->ne[1] == k->ne[1] && node->ne[0] == v->ne[0] &&
           node->ne[1] == q->ne[2] && node->ne[2] == q->ne[1] && node->ne[3] == q->ne[3];
}

static bool has_known_options(const abi_tensor *node) {
    const abi_tensor *q = node->src[ABI_Q], *k = node->src[ABI_K], *v = node->src[ABI_V];
    const abi_tensor *mask = node->src[ABI_MASK], *sinks = node->src[ABI_SINKS];
    const abi_tensor *rows = node->src[ABI_KV_ROWS];
    if (sinks && !(sinks->type == ABI_F32 && is_plain(sinks) && sinks->ne[0] == q->ne[2]))
        return false;
    if (rows && !(rows->type == ABI_I32 && is_plain(rows) && rows->ne[0] <= INT32_MAX &&
                  rows->ne[1] == q->ne[3] && k->ne[3] == 1 && v->ne[3] == 1))
        return false;
    /* A mask may be padded on both of its first axes. */
    return !mask || (mask->type == ABI_F16 && is_plain(mask) && broadcasts_to(mask, q) &&
                     mask->ne[0] >= ba_ggml_key_count(node) && mask->ne[1] >= q->ne[1]);
}

ba_ggml_outcome ba_ggml_classify(const ba_ggml_host *host, const abi_tensor *node) {
    if (has_unknown_argument(host, node)) return BA_GGML_UNKNOWN_ARGUMENT;
    if (!node->src[ABI_Q] || !node->src[ABI_K] || !node->src[ABI_V]) return BA_GGML_UNKNOWN_LAYOUT;
    if (!is_cache_type(host, node->src[ABI_K]) || !is_cache_type(host, node->src[ABI_V]))
        return BA_GGML_OTHER_CACHE;
    return has_known_operands(node) && has_known_options(node) ? BA_GGML_TAKEN
                                                               : BA_GGML_UNKNOWN_LAYOUT;
}
