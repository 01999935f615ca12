/* Translates a flash-attention node of ggml into calls of bandattn. Innermost axis first, it has
 *
 *     q        (D, Sq, H, B)        mask     (Sk, Sq, Hm, Bm)   f16, added after the softcap
 *     k        (D, Sk, Hk, Bk)      sinks    (H)
 *     v        (Dv, Sk, Hv, Bv)     kv_rows  (Sk, B)            the row of k and v for each key
 *     output   (Dv, H, Sq, B)
 *
 * Head h reads K head h / (H / Hk), V head h / (H / Hv) and mask head h % Hm, and sequences
 * broadcast in the same two ways. Strides cannot express all of that, so a node is divided into
 * parts where they can: runs of heads in runs of sequences. */
#ifndef BA_GGML_NODE_H
#define BA_GGML_NODE_H

#include "translation.h"

ba_ggml_outcome ba_ggml_classify(const ba_ggml_host *host, const abi_tensor *node);

static inline int64_t ba_ggml_key_count(const abi_tensor *node) {
    const abi_tensor *rows = node->src[ABI_KV_ROWS];
    return rows ? rows->ne[0] : node->src[ABI_K]->ne[1];
}

#endif
