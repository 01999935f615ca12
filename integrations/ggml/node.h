/* Translates a flash-attention node of ggml into calls of bandattn. Innermost axis first, it has
 *
 *     q        (D, Sq, H, B)        mask     (Sk, Sq, Hm, Bm)   f16, added after the softcap
 *     k        (D, Sk, Hk, Bk)      sinks    (H)
 *     v        (Dv, Sk, Hv, Bv)     kv_rows  (Sk, B)            the row of k and v for each key
 *     output   (Dv, H, Sq, B)
 *
 * Head h reads K head h / (H / Hk), V head h / (H / Hv) and mask head h % Hm, and sequences
 * broadcast in the same two ways. Strides cannot express all of that, so a node is divided into
 * parts where they can: runs of heads in runs of sequences. llama.cpp's nodes have one part. */
#ifndef BA_GGML_NODE_H
#define BA_GGML_NODE_H

#include "bandattn.h"
#include "host.h"
#include "outcomes.h"

/* Says whether a node of a recognised host is understood whole. It reads no tensor's data, and is
 * cheap enough for every thread to reach the same answer alone. */
ba_ggml_outcome ba_ggml_classify(const ba_ggml_host *host, const abi_tensor *node);

/* How bandattn takes a tensor of one of ggml's types. For any other type, `dtype` is 0. */
typedef struct ba_ggml_type {
    int32_t dtype, format;
    size_t element_bytes; /* in bandattn's tensor, where a block format has bytes */
    size_t block_bytes;   /* in ggml's, where it has blocks */
} ba_ggml_type;

#define BA_GGML_BLOCK_CASE(name, NAME, number, bytes) \
    case number: return (ba_ggml_type){BANDATTN_U8, BANDATTN_##NAME, 1, bytes};

static inline ba_ggml_type ba_ggml_type_of(const abi_tensor *t) {
    switch (t->type) {
    case ABI_F32: return (ba_ggml_type){BANDATTN_F32, 0, 4, 4};
    case ABI_F16: return (ba_ggml_type){BANDATTN_F16, 0, 2, 2};
    case ABI_BF16: return (ba_ggml_type){BANDATTN_BF16, 0, 2, 2};
    case ABI_I32: return (ba_ggml_type){BANDATTN_I32, 0, 4, 4};
    case ABI_F8_E4M3:
        return (ba_ggml_type){BANDATTN_F8_E4M3, 0, 1, 1};
        ABI_BLOCK_TYPES(BA_GGML_BLOCK_CASE)
    default: return (ba_ggml_type){0};
    }
}

static inline int64_t ba_ggml_key_count(const abi_tensor *node) {
    const abi_tensor *rows = node->src[ABI_KV_ROWS];
    return rows ? rows->ne[0] : node->src[ABI_K]->ne[1];
}

/* The rest is for nodes that are understood. */

typedef struct ba_ggml_parts {
    const abi_tensor *node;
    int64_t count;
    int64_t heads, sequences; /* in each part */
    const float *slopes;      /* (H), with ALiBi */
    const int32_t *kv_len;    /* (B), with kv_rows */
    bool in_f32;              /* nothing is rounded, whatever the cache's type */
} ba_ggml_parts;

/* The bytes that ba_ggml_divide needs for the slopes and lengths. */
size_t ba_ggml_tables_size(const abi_tensor *node);

ba_ggml_parts ba_ggml_divide(const abi_tensor *node, void *tables, bool in_f32);

/* The arguments of one part, less the workspace. They may point at `band`. */
void ba_ggml_part_args(const ba_ggml_parts *parts, int64_t part, bandattn_args *args,
                       bandattn_band *band);

#endif
