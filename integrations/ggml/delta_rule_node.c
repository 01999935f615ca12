/* Translates a node of ggml_gated_delta_net. Innermost axis first, it has
 *
 *     q, k     (D, Hk, S, B)       gate    (1 or D, H, S, B)
 *     v        (D, H, S, B)        beta    (1, H, S, B)
 *     state    (D, D, H, B)        with the key's channel innermost
 *
 * Head h reads q and k on head h % Hk. The node holds the output, (D, H, S, B), and after it as
 * many states as its one parameter says, the newest first. Earlier versions had no such parameter,
 * and laid their states out in other ways, so their nodes are left. */
#include "translation.h"

enum { Q, K, V, GATE, BETA, STATE, SOURCES };

static int32_t state_count(const abi_tensor *node) {
    int32_t count;
    memcpy(&count, &node->op_params, sizeof count);
    return count;
}

static bool has_known_layout(const abi_tensor *node) {
    const abi_tensor *q = node->src[Q], *v = node->src[V], *gate = node->src[GATE];
    if (!q || !v || !gate || v->type != ABI_F32 || !is_plain(v)) return false;
    const int64_t dim = v->ne[0], heads = v->ne[1], tokens = v->ne[2], batch = v->ne[3];
    const int64_t key_heads = q->ne[1], key_batch = q->ne[3] == 1 ? 1 : batch;
    return state_count(node) > 0 && has_shape(q, ABI_F32, dim, key_heads, tokens, key_batch) &&
           has_shape(node->src[K], ABI_F32, dim, key_heads, tokens, key_batch) &&
           heads % key_heads == 0 &&
           has_shape(gate, ABI_F32, gate->ne[0] == 1 ? 1 : dim, heads, tokens, batch) &&
           has_shape(node->src[BETA], ABI_F32, 1, heads, tokens, batch) &&
           has_shape(node->src[STATE], ABI_F32, dim, dim, heads, batch) &&
           has_shape(node, ABI_F32, dim * heads, (tokens + state_count(node) * dim) * batch, 1, 1);
}

static ba_ggml_outcome classify(const ba_ggml_host *host, const abi_tensor *node) {
    (void)host;
    if (has_more_arguments(node, SOURCES, 1)) return BA_GGML_UNKNOWN_ARGUMENT;
    return has_known_layout(node) ? BA_GGML_TAKEN : BA_GGML_UNKNOWN_LAYOUT;
}

static ba_ggml_parts divide(const abi_tensor *node, void *tables, bool in_f32) {
    (void)tables, (void)in_f32;
    return (ba_ggml_parts){.node = node, .count = 1};
}

static bandattn_tensor tokens_in(const abi_tensor *t, int64_t batch) {
    bandattn_tensor result = view(t, 3, 2, 1, 0);
    expand(&result, 0, batch);
    return result;
}

static bandattn_tensor states_at(const float *data, int64_t count, int64_t heads, int64_t dim) {
    bandattn_tensor states = bandattn_tensor4(data, BANDATTN_F32, count, heads, dim, dim);
    states.stride[2] = 1;
    states.stride[3] = dim;
    return states;
}

static bandattn_status ask(const ba_ggml_parts *parts, int64_t part, ba_ggml_request *r) {
    (void)part;
    const abi_tensor *node = parts->node, *v = node->src[V];
    const int64_t dim = v->ne[0], heads = v->ne[1], tokens = v->ne[2], batch = v->ne[3];
    const float *states = (const float *)node->data + batch * tokens * heads * dim;
    bandattn_delta_rule_args args = BANDATTN_DELTA_RULE_ARGS_INIT;
    args.q = tokens_in(node->src[Q], batch);
    args.k = tokens_in(node->src[K], batch);
    args.v = tokens_in(v, batch);
    args.gate = tokens_in(node->src[GATE], batch);
    args.beta = tokens_in(node->src[BETA], batch);
    args.gate.rank = node->src[GATE]->ne[0] == 1 ? 3 : 4;
    args.beta.rank = 3;
    args.heads_by_remainder = 1;
    args.out = bandattn_tensor4(node->data, BANDATTN_F32, batch, tokens, heads, dim);
    args.state = view(node->src[STATE], 3, 2, 0, 1);
    args.state_out = states_at(states, batch, heads, dim);
    args.earlier_states =
        states_at(states + batch * heads * dim * dim, (state_count(node) - 1) * batch, heads, dim);
    if (r->kind != BA_GGML_PLAN)
        return bandattn_delta_rule_workspace_size(r->context, &args, &r->size, r->error);
    args.workspace = r->workspace;
    args.workspace_size = r->size;
    return bandattn_plan_delta_rule(r->context, &args, r->plan, r->error);
}

const ba_ggml_translation ba_ggml_delta_rule = {
    "GATED_DELTA_NET", BA_DELTA_RULE, classify, NULL, divide, ask};
