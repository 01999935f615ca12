/* PyTorch's tensors as ours, and new ones. */
#ifndef BINDING_ROUTE_TORCH_TENSORS_H
#define BINDING_ROUTE_TORCH_TENSORS_H

#include "../tensors.h"
#include "torch_abi.h"

#include <string.h>

/* A type of 0 stands for any tensor that is not ours to read. */
static inline bandattn_tensor view_of(torch_tensor tensor) {
    bool defined = false;
    int64_t rank, *shape, *strides;
    int32_t type;
    void *data;
    if (!tensor || torch.is_defined(tensor, &defined) || !defined || torch.rank(tensor, &rank) ||
        rank > 4 || torch.shape(tensor, &shape) || torch.strides(tensor, &strides) ||
        torch.dtype(tensor, &type) || torch.data(tensor, &data))
        return (bandattn_tensor){0};
    const int32_t dtype = type == torch.float32()    ? BANDATTN_F32
                          : type == torch.float16()  ? BANDATTN_F16
                          : type == torch.bfloat16() ? BANDATTN_BF16
                                                     : 0;
    bandattn_tensor view = bandattn_tensor_of(data, dtype, (int32_t)rank, shape);
    memcpy(view.stride, strides, (size_t)rank * sizeof *strides);
    return view;
}

static inline void release(torch_tensor *tensors, int count) {
    for (int n = 0; n < count; n++) {
        if (tensors[n]) (void)torch.release(tensors[n]);
        tensors[n] = NULL;
    }
}

/* Runs an operator on a tensor, which stays the caller's, and at most five Nones. Returns NULL if
 * it fails. */
static inline torch_tensor call_operator(const char *name, torch_tensor tensor) {
    torch_value stack[6] = {{NULL}};
    const bool failed =
        torch.retain(tensor, &stack[0].tensor) || torch.call(name, "", stack, TORCH_ABI_VERSION);
    return failed ? NULL : stack[0].tensor;
}

#endif
