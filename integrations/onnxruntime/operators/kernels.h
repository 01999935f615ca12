/* The kernels that the provider registers. */
#ifndef PLUGIN_KERNELS_H
#define PLUGIN_KERNELS_H

#include <stdlib.h>

#include "provider/fallback.h"

/* The start of each kernel, which is one allocation. */
typedef struct node_kernel {
    OrtKernelImpl impl;
    node_function *function;
    fallback fallback;
} node_kernel;

/* Each sets `function` and reads the attributes. The table of operators does the rest. */
OrtStatus *create_attention(const OrtKernelInfo *info, node_kernel **result);
OrtStatus *create_scatter(const OrtKernelInfo *info, node_kernel **result);
OrtStatus *create_group_query(const OrtKernelInfo *info, node_kernel **result);
OrtStatus *create_multi_head(const OrtKernelInfo *info, node_kernel **result);

/* Hands out a copy of a kernel that was built on the stack. */
static inline OrtStatus *copy_kernel_to_heap(const void *built, size_t size, node_kernel **kernel) {
    if (!(*kernel = malloc(size))) return out_of_memory();
    memcpy(*kernel, built, size);
    return NULL;
}

#endif
