/* From a dict of Python values to the C API's structs. */
#ifndef BINDING_ARGUMENTS_H
#define BINDING_ARGUMENTS_H

#include "tensors.h"

typedef enum kind {
    INPUT,
    OUTPUT,
    INT32,
    INT64,
    INT64_PAIR, /* from a tuple of two */
    BITS64,     /* any integer, modulo 2^64 */
    OPTIONAL_INT,
    REAL,
    OPTIONAL_REAL,
    PER_SEQ
} kind;

/* A key of the dict, and the member of a struct that it sets. A NULL name ends a table. */
typedef struct field {
    const char *name;
    kind kind;
    size_t offset;
} field;

enum { MAX_TENSORS = 32 };

typedef struct tensor_refs {
    DLDevice device; /* where the arrays must lie */
    int count;
    tensor_ref each[MAX_TENSORS];
} tensor_refs;

/* The dict's "device", if it has one, is a GPU's kind, its index and a stream's address. */
bool read_device(PyObject *dict, bandattn_options *options, DLDevice *device);

/* Skips each None. Returns false with an exception set. Either way, the caller ends with
 * finish_call. */
bool read_arguments(PyObject *dict, const field *fields, void *into, tensor_refs *held);

/* Releases the tensors. Returns None, or raises for a failed status or a pending exception. */
PyObject *finish_call(tensor_refs *held, bandattn_status status, const bandattn_error *error);

#endif
