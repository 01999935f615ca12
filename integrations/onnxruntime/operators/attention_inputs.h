/* An Attention node's attributes and inputs, checked and put in bandattn's terms. */
#ifndef PLUGIN_ATTENTION_INPUTS_H
#define PLUGIN_ATTENTION_INPUTS_H

#include "bandattn.h"
#include "common/values.h"

enum { PRODUCTS, AFTER_SOFTCAP, AFTER_MASK, AFTER_SOFTMAX }; /* qk_matmul_output_mode */

typedef struct attributes {
    int opset;
    int64_t heads, kv_heads; /* 0 if not given */
    int64_t causal, left, right;
    int64_t scores_mode, softmax_precision;
    bandattn_real scale;
    float softcap;
} attributes;

OrtStatus *read_attributes(const OrtKernelInfo *info, attributes *a);

typedef struct inputs {
    size_t rank;                             /* of Q, K, V and Y */
    bandattn_tensor q, k, v, past_k, past_v; /* (B, tokens, heads, channels) */
    bandattn_tensor lengths;                 /* nonpad_kv_seqlen */
    value mask;
    int64_t past, total; /* the numbers of past keys and of all keys */
} inputs;

OrtStatus *read_inputs(const OrtKernelContext *context, const attributes *a, inputs *in);

#endif
