/* Runs a node on ggml's threads. */
#ifndef BA_GGML_OPERATOR_H
#define BA_GGML_OPERATOR_H

#include "translation.h"

/* These two are for a node that its translation has classified as taken. Each counts a node that
 * the library refuses, and returns false for it. */

/* Asks without running the node. It reads kv_rows and, with those, the mask. */
bool ba_ggml_check_node(const ba_ggml_translation *translation, const abi_tensor *node);

/* Each of the graph's threads calls this, and all get the same answer. */
bool ba_ggml_run_node(const ba_ggml_translation *translation, const abi_tensor *node, int thread,
                      int threads);

/* As bandattn_ggml_flash_attn_ext. On a host that is not recognised, it reads only params->ith. */
bool ba_ggml_take_node(const ba_ggml_translation *translation, const ba_ggml_host *host,
                       const abi_params *params, const abi_tensor *node);

#endif
