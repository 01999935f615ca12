/* What the plug-in knows of each of ggml's operators that it takes: how to turn a node into calls
 * of bandattn. Where strides cannot express a node's broadcasting, it is divided into parts of one
 * shape. llama.cpp's nodes have one part. */
#ifndef BA_GGML_TRANSLATION_H
#define BA_GGML_TRANSLATION_H

#include "outcomes.h"
#include "views.h"

typedef struct ba_ggml_parts {
    const abi_tensor *node;
    int64_t count;
    int64_t heads, sequences; /* in each part */
    /* Only for attention. */
    const float *slopes;   /* (H), with ALiBi */
    const int32_t *kv_len; /* (B), with kv_rows */
    bool in_f32;           /* nothing is rounded, whatever the cache's type */
} ba_ggml_parts;

/* What is wanted of the library for a part: the size of its workspace, a check, or a plan. */
typedef struct ba_ggml_request {
    enum { BA_GGML_SIZE, BA_GGML_CHECK, BA_GGML_PLAN } kind;
    const bandattn_context *context;
    bandattn_error *error;
    uint64_t size;
    void *workspace;
    bandattn_plan **plan;
} ba_ggml_request;

typedef struct ba_ggml_translation {
    const char *name; /* as ggml has it */
    ba_operator counted_as;
    /* Says whether a node of a recognised host is understood whole. It reads no tensor's data, and
     * is cheap enough for every thread to reach the same answer alone. The rest is for such nodes.
     */
    ba_ggml_outcome (*classify)(const ba_ggml_host *host, const abi_tensor *node);
    size_t (*tables_size)(const abi_tensor *node); /* optional: the bytes that `divide` fills */
    ba_ggml_parts (*divide)(const abi_tensor *node, void *tables, bool in_f32);
    bandattn_status (*ask)(const ba_ggml_parts *parts, int64_t part, ba_ggml_request *request);
} ba_ggml_translation;

extern const ba_ggml_translation ba_ggml_attention, ba_ggml_indexer, ba_ggml_delta_rule;

#endif
