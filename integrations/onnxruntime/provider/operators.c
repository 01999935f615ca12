#include "provider/operators.h"

#include "common/graph.h"
#include "operators/kernels.h"

#define MICROSOFT "com.microsoft"
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* ---- What each kernel leaves to the runtime ---- */

static bool has_no_input(const OrtNode *node, size_t index, const char *name, reason *why) {
    return !input_of(node, index) || leave(why, "it has the input %s", name);
}

static bool is_unset(const OrtNode *node, const char *attribute, reason *why) {
    return !node_int(node, attribute, 0) || leave(why, "it sets %s", attribute);
}

/* Only a size that the model declares can be checked here. A tensor of rank 3 holds all heads on
 * its last axis. */
static bool takes_head_size(const OrtNode *node, size_t input, int64_t heads, reason *why) {
    dims shape;
    if (!declared_shape(input_of(node, input), &shape) || shape.rank < 2 || heads < 1) return true;
    const int64_t width = shape.size[shape.rank - 1];
    return (width && width / (shape.rank == 4 ? 1 : heads) <= MAX_HEAD_SIZE) ||
           leave(why, "its head size is not 1 to %d", MAX_HEAD_SIZE);
}

static bool is_count(int64_t n) { return n >= 1 && n <= INT32_MAX; }

static bool takes_standard(const OrtNode *node, reason *why) {
    return takes_head_size(node, 0, node_int(node, "q_num_heads", 1), why) &&
           takes_head_size(node, 2, node_int(node, "kv_num_heads", 1), why);
}

/* `n` is 0 for the keys and 1 for the values. */
static bool takes_cache(const OrtNode *node, size_t n, reason *why) {
    char mode[32] = "NONE";
    const size_t size = node_attribute(node, n ? "v_quant_type" : "k_quant_type",
                                       ORT_OP_ATTR_STRING, mode, sizeof mode - 1);
    if (size) mode[size] = 0;
    const int64_t bits = node_int(node, "kv_cache_bit_width", 0);
    const ONNXTensorElementDataType q = value_type(input_of(node, 0)),
                                    past = input_of(node, 3 + n) ? value_type(input_of(node, 3 + n))
                                                                 : q;
    if (output_of(node, 1 + n) && value_type(output_of(node, 1 + n)) != past)
        return leave(why, "its present has another type than its past");
    if (!strcmp(mode, "NONE") ? !bits && past == q
                              : (!strcmp(mode, "PER_TENSOR") || !strcmp(mode, "PER_CHANNEL")) &&
                                    bits == 8 && element_size(dtype_of(past)) == 1)
        return true;
    return leave(why,
                 "its cache is not of the query's type, or int8 or fp8 for a tensor or channel");
}

static bool takes_group_query(const OrtNode *node, reason *why) {
    const int64_t heads = node_int(node, "num_heads", 0),
                  kv_heads = node_int(node, "kv_num_heads", 0);
    const int64_t causal = node_int(node, "causal", 1),
                  window = node_int(node, "local_window_size", -1);
    if (!is_count(heads) || !is_count(kv_heads) || heads % kv_heads)
        return leave(why, "its kv_num_heads does not divide its num_heads");
    if (window == -1 ? causal != 0 && causal != 1 : causal != 1 || !is_count(window))
        return leave(why, "its causal is " I64 " and its local_window_size " I64, causal, window);
    return has_no_input(node, 14, "q_norm_weight", why) &&
           has_no_input(node, 15, "k_norm_weight", why) && is_unset(node, "qk_output", why) &&
           is_unset(node, "sliding_window_cache", why) && takes_cache(node, 0, why) &&
           takes_cache(node, 1, why) &&
           takes_head_size(node, 0, input_of(node, 1) ? heads : heads + 2 * kv_heads, why);
}

static bool takes_multi_head(const OrtNode *node, reason *why) {
    const int64_t heads = node_int(node, "num_heads", 0);
    dims key;
    if (!is_count(heads)) return leave(why, "its num_heads is " I64, heads);
    if (!input_of(node, 2) || (declared_shape(input_of(node, 1), &key) && key.rank == 5))
        return leave(why, "its keys and values are packed");
    if (!output_of(node, 1) != !output_of(node, 2) ||
        ((input_of(node, 6) || input_of(node, 7)) && !output_of(node, 1)))
        return leave(why, "it has a past or a present, but not both present outputs");
    return has_no_input(node, 9, "cache_indirection", why) &&
           takes_head_size(node, 0, heads, why) && takes_head_size(node, 2, heads, why);
}

/* ---- The table ---- */

typedef struct operator_entry {
    const char *domain, *type;
    int first_opset, last_opset; /* a later version may have another meaning */
    OrtStatus *(*create)(const OrtKernelInfo *info, node_kernel **result);
    bool (*takes)(const OrtNode *node, reason *why);
    size_t inputs, outputs;        /* how many are known */
    const char *const *attributes; /* and which */
} operator_entry;

static const operator_entry operators[] = {
    {"", "Attention", 23, 25, create_attention, takes_standard, 7, 4,
     NAMES("q_num_heads", "kv_num_heads", "is_causal", "left_window_size", "right_window_size",
           "qk_matmul_output_mode", "softmax_precision", "scale", "softcap")},
    {"", "TensorScatter", 24, 24, create_scatter, NULL, 3, 1, NAMES("axis", "mode")},
    {MICROSOFT, "GroupQueryAttention", 1, 1, create_group_query, takes_group_query, 17, 3,
     NAMES("num_heads", "kv_num_heads", "causal", "local_window_size", "scale", "softcap",
           "smooth_softmax", "do_rotary", "rotary_interleaved", "k_quant_type", "v_quant_type",
           "kv_cache_bit_width", "qk_output", "sliding_window_cache", "qk_norm_epsilon",
           "q_norm_epsilon", "k_norm_epsilon")},
    {MICROSOFT, "MultiHeadAttention", 1, 1, create_multi_head, takes_multi_head, 10, 3,
     NAMES("num_heads", "unidirectional", "scale", "mask_filter_value")},
};

/* The operator must be in the table. */
static const operator_entry *entry_of(const char *domain, const char *type) {
    const operator_entry *op = operators;
    while (strcmp(op->type, type) != 0 || strcmp(op->domain, domain) != 0)
        op++;
    return op;
}

/* ---- Making kernels ---- */

static OrtStatus *compute(OrtKernelImpl *impl, OrtKernelContext *context) {
    node_kernel *k = (node_kernel *)impl;
    return run_or_hand_back(context, k->function, k, &k->fallback);
}

static void release(OrtKernelImpl *impl) {
    node_kernel *k = (node_kernel *)impl;
    free_fallback(&k->fallback);
    free(k);
}

static OrtStatus *add_fallback(node_kernel *k, const operator_entry *op, const OrtKernelInfo *info,
                               report *r) {
    size_t size = 0;
    TRY(ort->KernelInfo_GetNodeName(info, NULL, &size));
    char *name = malloc(size);
    if (!name) return out_of_memory();
    put_kernel_node(&k->fallback.model, info, op->attributes);
    OrtStatus *status = ort->KernelInfo_GetNodeName(info, name, &size);
    if (!status) status = finish_fallback(&k->fallback, r, op->type, name);
    free(name);
    return status;
}

static OrtStatus *create_kernel(void *state, const OrtKernelInfo *info, OrtKernelImpl **result) {
    char domain[64], type[64];
    TRY(ort->KernelInfo_GetOperatorDomain(info, domain, &(size_t){sizeof domain}));
    TRY(ort->KernelInfo_GetOperatorType(info, type, &(size_t){sizeof type}));
    const operator_entry *op = entry_of(domain, type);
    node_kernel *k;
    TRY(op->create(info, &k));
    k->impl.ort_version_supported = PLUGIN_API_VERSION;
    k->impl.Compute = compute;
    k->impl.Release = release;
    OrtStatus *status = add_fallback(k, op, info, state);
    if (status)
        release(&k->impl);
    else
        *result = &k->impl;
    return status;
}

/* TensorScatter copies with memcpy, so it cannot take strings or types of under a byte. */
static OrtStatus *limit_to_whole_bytes(OrtKernelDefBuilder *builder) {
    static const ONNXTensorElementDataType elements[] = {
        TYPE(FLOAT),         TYPE(FLOAT16),      TYPE(BFLOAT16),       TYPE(DOUBLE),
        TYPE(BOOL),          TYPE(INT8),         TYPE(INT16),          TYPE(INT32),
        TYPE(INT64),         TYPE(UINT8),        TYPE(UINT16),         TYPE(UINT32),
        TYPE(UINT64),        TYPE(FLOAT8E4M3FN), TYPE(FLOAT8E4M3FNUZ), TYPE(FLOAT8E5M2),
        TYPE(FLOAT8E5M2FNUZ)};
    const OrtDataType *types[COUNT(elements)];
    size_t count = 0;
    for (size_t n = 0; n < COUNT(elements); n++) /* a runtime may be built without some */
        count += succeeded(ep_api->GetTensorDataType(elements[n], &types[count]));
    return ep_api->KernelDefBuilder_AddTypeConstraint(builder, "T", types, count);
}

static OrtStatus *define(OrtKernelDefBuilder *builder, const operator_entry *op, int opset) {
    TRY(ep_api->KernelDefBuilder_SetOperatorType(builder, op->type));
    TRY(ep_api->KernelDefBuilder_SetDomain(builder, op->domain));
    TRY(ep_api->KernelDefBuilder_SetSinceVersion(builder, opset, opset));
    TRY(ep_api->KernelDefBuilder_SetExecutionProvider(builder, NAME));
    if (op->create != create_scatter) return NULL;
    const int cache = 0;
    TRY(ep_api->KernelDefBuilder_AddInputOutputMutableAliases(builder, &cache, &cache, 1));
    return limit_to_whole_bytes(builder);
}

static OrtStatus *add_kernel(OrtKernelRegistry *registry, const operator_entry *op, int opset,
                             report *r) {
    OrtKernelDefBuilder *builder;
    OrtKernelDef *definition = NULL;
    TRY(ep_api->CreateKernelDefBuilder(&builder));
    OrtStatus *status = define(builder, op, opset);
    if (!status) status = ep_api->KernelDefBuilder_Build(builder, &definition);
    if (!status) status = ep_api->KernelRegistry_AddKernel(registry, definition, create_kernel, r);
    ep_api->ReleaseKernelDef(definition);
    ep_api->ReleaseKernelDefBuilder(builder);
    return status;
}

OrtStatus *add_kernels(OrtKernelRegistry *registry, report *r) {
    for (const operator_entry *op = operators; op < operators + COUNT(operators); op++)
        for (int opset = op->first_opset; opset <= op->last_opset; opset++)
            TRY(add_kernel(registry, op, opset, r));
    return NULL;
}

/* ---- Taking nodes ---- */

static bool knows_attributes(const operator_entry *op, const OrtNode *node, reason *why) {
    const OrtOpAttr *attributes[MAX_NODE_VALUES] = {0};
    if (!succeeded(ort->Node_GetAttributes(node, attributes, COUNT(attributes))))
        return leave(why, "it has too many attributes");
    for (size_t n = 0; n < COUNT(attributes) && attributes[n]; n++) {
        const char *name = "", *const *known = op->attributes;
        succeeded(ort->OpAttr_GetName(attributes[n], &name));
        while (*known && strcmp(*known, name) != 0)
            known++;
        if (!*known) return leave(why, "its attribute %s is unknown here", name);
    }
    return true;
}

static bool knows_values(const operator_entry *op, const OrtNode *node, reason *why) {
    for (size_t n = 0; n < MAX_NODE_VALUES; n++) {
        if (n >= op->inputs && input_of(node, n))
            return leave(why, "its input %zu, \"%s\", is unknown here", n,
                         value_name(input_of(node, n)));
        if (n >= op->outputs && output_of(node, n))
            return leave(why, "it has the further output \"%s\"", value_name(output_of(node, n)));
    }
    return true;
}

bool takes_node(const OrtNode *node, reason *why) {
    const operator_entry *op = entry_of(domain_of(node), type_of(node));
    return knows_attributes(op, node, why) && knows_values(op, node, why) &&
           (!op->takes || op->takes(node, why));
}
