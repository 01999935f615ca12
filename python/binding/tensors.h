/* Zero-copy access to arrays through DLPack. */
#ifndef BINDING_TENSORS_H
#define BINDING_TENSORS_H

#include <Python.h>
#include <dlpack.h>
#include <stdbool.h>

#include "bandattn.h"

/* Keeps an array alive during a call. One of the two is set. */
typedef struct tensor_ref {
    PyObject *capsule;
    DLManagedTensorVersioned *managed;
} tensor_ref;

/* `array` has DLPack, or is a tuple of such an array and the type that its bits hold. It must lie
 * on the device. Returns false with an exception set. Either way, the caller must call
 * release_tensor. */
bool acquire_tensor(const char *name, PyObject *array, bool writes, DLDevice device,
                    bandattn_tensor *tensor, tensor_ref *held);

void release_tensor(tensor_ref *held);

/* (B, H, S, D) as (B, S, H, D). */
static inline bandattn_tensor tokens_first(bandattn_tensor t) {
    return (bandattn_tensor){t.data,
                             t.dtype,
                             t.rank,
                             {t.shape[0], t.shape[2], t.shape[1], t.shape[3]},
                             {t.stride[0], t.stride[2], t.stride[1], t.stride[3]}};
}

#endif
