/* The attributes, the masks and the call of com.microsoft MultiHeadAttention. */
#ifndef PLUGIN_MULTI_HEAD_H
#define PLUGIN_MULTI_HEAD_H

#include "common/run.h"

typedef struct multi_head_attributes {
    int64_t heads;
    bool unidirectional;
    float scale, mask_filter;
} multi_head_attributes;

multi_head_attributes read_multi_head_attributes(const OrtKernelInfo *info);

typedef struct multi_head_call {
    bandattn_tensor q, k, v; /* (B, tokens, heads, channels); k and v include the past */
    int64_t past;
    value key_mask, bias;
} multi_head_call;

/* Writes the node's first output. */
OrtStatus *attend_multi_head(node_run *run, const multi_head_attributes *attributes,
                             const multi_head_call *call);

#endif
