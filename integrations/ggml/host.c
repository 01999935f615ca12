/* ggml builds the tensors that are examined here, so none of its functions meets one of another
 * layout. The order matters: each check makes the next one safe to run. */
#include "host.h"

#include <string.h>

static bool has_functions(const ba_ggml_host *h) {
#define IS_FOUND(result, name, ...) &&h->name
    return true BA_GGML_FUNCTIONS(IS_FOUND);
}

bool ba_ggml_has_type(const ba_ggml_host *host, int type, const char *name, size_t size) {
    const char *found = host->type_name(type);
    return found && strcmp(found, name) == 0 && host->type_size(type) == size;
}

static bool has_types(const ba_ggml_host *h) {
#define HAS_BLOCK_TYPE(name, NAME, number, bytes) &&ba_ggml_has_type(h, number, #name, bytes)
    return ba_ggml_has_type(h, ABI_F32, "f32", 4) && ba_ggml_has_type(h, ABI_F16, "f16", 2) &&
           ba_ggml_has_type(h, ABI_I32, "i32", 4) &&
           ba_ggml_has_type(h, ABI_BF16, "bf16", 2) ABI_BLOCK_TYPES(HAS_BLOCK_TYPE);
}

static bool has_tensor_layout(const ba_ggml_host *h, void *context) {
    abi_tensor *t = h->new_tensor_4d(context, ABI_F16, 2, 3, 5, 7);
    if (h->get_name(t) != t->name || t->type != ABI_F16 ||
        memcmp(t->ne, (int64_t[]){2, 3, 5, 7}, sizeof t->ne) != 0 ||
        memcmp(t->nb, (size_t[]){2, 4, 12, 60}, sizeof t->nb) != 0)
        return false;
    t->data = t;
    return h->get_data(t) == t;
}

/* Returns the operator's number, or 0 if its node is not as abi.h says. Older versions require a
 * mask with more rows than there are queries. */
static int32_t find_attention(const ba_ggml_host *h, void *context) {
    abi_tensor *q = h->new_tensor_4d(context, ABI_F32, 64, 3, 2, 1);
    abi_tensor *k = h->new_tensor_4d(context, ABI_F16, 64, 256, 2, 1);
    abi_tensor *v = h->new_tensor_4d(context, ABI_F16, 64, 256, 2, 1);
    abi_tensor *mask = h->new_tensor_4d(context, ABI_F16, 256, 256, 1, 1);
    const abi_tensor *node = h->flash_attn_ext(context, q, k, v, mask, 2, 3, 5);
    const abi_tensor *sources[ABI_SOURCES] = {q, k, v, mask};
    const abi_op_params *p = &node->op_params;
    if (memcmp(node->src, sources, sizeof sources) != 0 || p->scale != 2 || p->max_bias != 3 ||
        p->softcap != 5 || memcmp(node->ne, (int64_t[]){64, 2, 3, 1}, sizeof node->ne) != 0)
        return 0;
    q->op = node->op;
    return strcmp(h->op_desc(q), "FLASH_ATTN_EXT") == 0 ? node->op : 0;
}

void *ba_ggml_scratch_context(const ba_ggml_host *host) {
    return host->init((abi_init_params){.mem_size = 1 << 16, .no_alloc = true});
}

static const char *find_mismatch(ba_ggml_host *host) {
    if (!has_functions(host)) return "it lacks functions that are needed to check it";
    if (!has_types(host)) return "its types have other numbers";
    void *context = ba_ggml_scratch_context(host);
    if (!context) return "it has no memory left for a check";
    const bool has_layout = has_tensor_layout(host, context);
    if (has_layout) host->attention_op = find_attention(host, context);
    host->free(context);
    if (!has_layout) return "its tensors have another layout";
    return host->attention_op ? NULL : "its flash-attention nodes have another layout";
}

void ba_ggml_prove_host(ba_ggml_host *host) { host->mismatch = find_mismatch(host); }

bool ba_ggml_set_function(void *pointer, void *symbol) {
    memcpy(pointer, &symbol, sizeof symbol);
    return symbol;
}

void ba_ggml_load_host(ba_ggml_host *host, void *library, void *(*find)(void *, const char *)) {
#define LOOK_UP(result, name, ...) ba_ggml_set_function(&host->name, find(library, "ggml_" #name));
#define DETECT(name, function) host->has_##name = find(library, #function);
    BA_GGML_FUNCTIONS(LOOK_UP)
    BA_GGML_LATER_FIELDS(DETECT)
    ba_ggml_prove_host(host);
}
