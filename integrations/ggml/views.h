/* ggml's tensors as bandattn's. */
#ifndef BA_GGML_VIEWS_H
#define BA_GGML_VIEWS_H

#include <string.h>

#include "bandattn.h"
#include "host.h"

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

static inline bool is_cache_type(const ba_ggml_host *host, const abi_tensor *t) {
    if (t->type == ABI_F8_E4M3) return ba_ggml_has_type(host, t->type, "f8_e4m3", 1);
    return ba_ggml_type_of(t).dtype && t->type != ABI_I32;
}

/* Not empty, with contiguous rows of whole blocks, and strides of whole elements. */
static inline bool is_plain(const abi_tensor *t) {
    const ba_ggml_type type = ba_ggml_type_of(t);
    return t->data && t->ne[0] > 0 && t->ne[1] > 0 && t->ne[2] > 0 && t->ne[3] > 0 &&
           t->nb[0] == type.block_bytes && (!type.format || t->ne[0] % ABI_BLOCK_CHANNELS == 0) &&
           ((t->nb[1] | t->nb[2] | t->nb[3]) & (type.element_bytes - 1)) == 0;
}

/* Whether a node has a source or a parameter that is set, after those that its operator had. */
static inline bool has_more_arguments(const abi_tensor *node, int sources, size_t parameters) {
    static const abi_op_params unset;
    for (int i = sources; i < ABI_SOURCES; i++)
        if (node->src[i]) return true;
    const size_t known = parameters * sizeof(int32_t);
    return memcmp((const char *)&node->op_params + known, &unset, sizeof unset - known) != 0;
}

static inline bool has_shape(const abi_tensor *t, int32_t type, int64_t n0, int64_t n1, int64_t n2,
                             int64_t n3) {
    return t && t->type == type && is_plain(t) &&
           memcmp(t->ne, (int64_t[]){n0, n1, n2, n3}, sizeof t->ne) == 0;
}

/* All of a tensor, with ggml's axes in the order given. */
static inline bandattn_tensor view(const abi_tensor *t, int a0, int a1, int a2, int a3) {
    const ba_ggml_type type = ba_ggml_type_of(t);
    const int axes[] = {a0, a1, a2, a3};
    bandattn_tensor result = {.data = t->data, .dtype = type.dtype, .rank = 4};
    for (int i = 0; i < 4; i++) {
        const bool in_bytes = type.format && axes[i] == 0;
        result.shape[i] =
            in_bytes ? t->ne[0] / ABI_BLOCK_CHANNELS * (int64_t)type.block_bytes : t->ne[axes[i]];
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a node of an unknown type was left
        result.stride[i] = in_bytes ? 1 : (int64_t)(t->nb[axes[i]] / type.element_bytes);
    }
    return result;
}

static inline void narrow(bandattn_tensor *t, int axis, int64_t begin, int64_t count) {
    static const int64_t bytes[] = {[BANDATTN_F32] = 4, [BANDATTN_F16] = 2, [BANDATTN_BF16] = 2,
                                    [BANDATTN_I32] = 4, [BANDATTN_U8] = 1,  [BANDATTN_F8_E4M3] = 1};
    t->data = (char *)t->data + begin * t->stride[axis] * bytes[t->dtype];
    t->shape[axis] = count;
}

static inline void expand(bandattn_tensor *t, int axis, int64_t count) {
    if (t->shape[axis] == 1 && count > 1) t->stride[axis] = 0;
    t->shape[axis] = count;
}

/* ggml's fp8 has no scale. */
static inline bandattn_tensor scale_of(const bandattn_tensor *cache) {
    static const float unscaled = 1;
    return cache->dtype == BANDATTN_F8_E4M3 ? bandattn_tensor1(&unscaled, BANDATTN_F32, 1)
                                            : (bandattn_tensor){0};
}

#endif
