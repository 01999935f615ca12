/* For the length of a graph's computation, each node that we take becomes one of ggml's
 * custom nodes, whose function runs on ggml's threads. */
#ifndef BA_GGML_GRAPH_H
#define BA_GGML_GRAPH_H

#include "../host.h"

/* Learns how this host's custom nodes look. Returns how it differs from what we need, or NULL. */
const char *ba_ggml_prepare_graphs(const ba_ggml_host *host, void *library);

typedef struct ba_ggml_swaps ba_ggml_swaps;

/* `use_ref` is the back end's setting. Returns NULL if no node was swapped. */
ba_ggml_swaps *ba_ggml_swap_nodes(void *graph, bool use_ref);

/* Programs reuse their graphs. Returns false if a node could not be computed after all. */
bool ba_ggml_restore_nodes(ba_ggml_swaps *swaps);

#endif
