/* Borrowing arrays through DLPack, without copies. */
#ifndef BINDING_TENSORS_H
#define BINDING_TENSORS_H

#include <Python.h>
#include <dlpack.h>
#include <stdbool.h>

#include "bandattn.h"

/* What keeps a borrowed array alive: one of the two. */
typedef struct loan {
    PyObject *capsule;
    DLManagedTensorVersioned *managed;
} loan;

/* `array` has DLPack, or is a tuple of one uint16 array that holds bf16. It must lie on the device.
 * Returns false with an exception set. Either way, the caller gives the loan back. */
bool borrow(const char *name, PyObject *array, bool writes, DLDevice device,
            bandattn_tensor *tensor, loan *held);

void give_back(loan *held);

#endif
