#include "graph.h"

#include <stdlib.h>
#include <string.h>

#include "../operator.h"
#include "../system.h"

typedef void custom_function(abi_tensor *node, int thread, int threads, void *data);

/* ggml's public functions, as in host.h. */
#define FUNCTIONS(X)                                                                        \
    X(int, graph_n_nodes, void *graph)                                                      \
    X(abi_tensor *, graph_node, void *graph, int n)                                         \
    X(abi_tensor *, soft_max, void *context, abi_tensor *)                                  \
    X(abi_tensor *, custom_4d, void *context, int type, int64_t, int64_t, int64_t, int64_t, \
      abi_tensor **sources, int count, custom_function *, int threads, void *data)

static struct { FUNCTIONS(BA_GGML_POINTER) } ggml;

static const ba_ggml_host *host;
static abi_tensor custom;  /* a node that calls run_swap */
static size_t data_offset; /* of that function's last argument in the node's op_params */
static int32_t softmax_op;

/* A host may lack any but the first, whose number is then 0. */
static struct {
    const ba_ggml_translation *translation;
    int32_t number;
} operators[] = {{&ba_ggml_attention, 0}, {&ba_ggml_indexer, 0}, {&ba_ggml_delta_rule, 0}};
enum { OPERATORS = sizeof operators / sizeof *operators };

typedef struct swap {
    const ba_ggml_translation *translation;
    abi_tensor *node, original;
    bool failed;
} swap;

struct ba_ggml_swaps {
    int count;
    swap each[];
};

static void run_swap(abi_tensor *node, int thread, int threads, void *data) {
    swap *s = data;
    (void)node;
    if (!ba_ggml_run_node(s->translation, &s->original, thread, threads) && thread == 0)
        s->failed = true;
}

static bool is_op(const abi_tensor *t, const char *name) {
    return strcmp(host->op_desc(t), name) == 0;
}

/* ggml does not check a number before it looks up its name. Ours all lie before the custom one. */
static void find_operators(void) {
    for (abi_tensor t = {.op = host->attention_op}; t.op < custom.op; t.op++)
        for (int n = 0; n < OPERATORS; n++)
            if (is_op(&t, operators[n].translation->name)) operators[n].number = t.op;
}

static const ba_ggml_translation *translation_of(const abi_tensor *node) {
    for (int n = 0; node->op && n < OPERATORS; n++)
        if (node->op == operators[n].number) return operators[n].translation;
    return NULL;
}

const char *ba_ggml_prepare_graphs(const ba_ggml_host *its_host, void *library) {
#define REQUIRE(result, name, ...)                                                      \
    if (!ba_ggml_set_function(&ggml.name, ba_ggml_find_symbol(library, "ggml_" #name))) \
        return "it is too old to have ggml_" #name;
    FUNCTIONS(REQUIRE)
    host = its_host;
    void *context = ba_ggml_scratch_context(host), *marker = &custom;
    if (!context) return "it has no memory left for a check";
    custom =
        *ggml.custom_4d(context, ABI_F32, 1, 1, 1, 1, NULL, 0, run_swap, ABI_ALL_THREADS, marker);
    softmax_op = ggml.soft_max(context, host->new_tensor_4d(context, ABI_F32, 1, 1, 1, 1))->op;
    host->free(context);
    find_operators();
    for (data_offset = 0; data_offset < sizeof custom.op_params; data_offset += sizeof marker)
        if (memcmp((char *)&custom.op_params + data_offset, &marker, sizeof marker) == 0)
            return NULL;
    return "its custom nodes have another layout";
}

/* Whether a tensor has its contents before the graph runs. */
static bool is_input(const abi_tensor *t) {
    while (is_op(t, "VIEW") || is_op(t, "RESHAPE") || is_op(t, "PERMUTE") || is_op(t, "TRANSPOSE"))
        t = t->src[0];
    return is_op(t, "NONE");
}

/* A custom node cannot fall back on ggml's operator, so all is decided before the graph runs. */
static bool takes(const ba_ggml_translation *translation, const abi_tensor *node, bool use_ref) {
    ba_ggml_outcome outcome = use_ref ? BA_GGML_REFERENCE : translation->classify(host, node);
    const abi_tensor *rows = translation == &ba_ggml_attention ? node->src[ABI_KV_ROWS] : NULL;
    const abi_tensor *mask = node->src[ABI_MASK];
    if (outcome == BA_GGML_TAKEN && rows && !(is_input(rows) && (!mask || is_input(mask))))
        outcome = BA_GGML_COMPUTED_ROWS;
    if (outcome == BA_GGML_TAKEN) return ba_ggml_check_node(translation, node);
    ba_ggml_count_left(outcome, NULL);
    return false;
}

static int count_attention(void *graph) {
    int count = 0;
    bool has_plain_attention = false;
    for (int n = ggml.graph_n_nodes(graph) - 1; n >= 0; n--) {
        const abi_tensor *node = ggml.graph_node(graph, n);
        count += translation_of(node) != NULL;
        has_plain_attention |= node->op == softmax_op && node->src[1];
    }
    if (has_plain_attention) ba_ggml_note(BA_GGML_PLAIN_ATTENTION);
    return count;
}

ba_ggml_swaps *ba_ggml_swap_nodes(void *graph, bool use_ref) {
    const int most = count_attention(graph);
    if (!most) return NULL;
    ba_ggml_swaps *swaps = calloc(1, sizeof *swaps + (size_t)most * sizeof *swaps->each);
    for (int n = 0, nodes = ggml.graph_n_nodes(graph); n < nodes; n++) {
        abi_tensor *node = ggml.graph_node(graph, n);
        const ba_ggml_translation *translation = translation_of(node);
        if (!translation) continue;
        if (!swaps) ba_ggml_count_left(BA_GGML_REFUSED, "there is no memory left");
        if (!swaps || !takes(translation, node, use_ref)) continue;
        swap *s = &swaps->each[swaps->count++];
        *s = (swap){translation, node, *node, false};
        node->op = custom.op;
        node->op_params = custom.op_params;
        memcpy((char *)&node->op_params + data_offset, &s, sizeof(void *));
    }
    return swaps;
}

bool ba_ggml_restore_nodes(ba_ggml_swaps *swaps) {
    bool failed = false;
    for (int n = 0; swaps && n < swaps->count; n++) {
        const swap *s = &swaps->each[n];
        s->node->op = s->original.op;
        s->node->op_params = s->original.op_params;
        failed |= s->failed;
    }
    free(swaps);
    return !failed;
}
