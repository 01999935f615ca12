/* From the caller's arguments to one checked problem. */
#ifndef BA_API_CHECKS_ARGS_H
#define BA_API_CHECKS_ARGS_H

#include "api/checks/overlap.h"
#include "api/context.h"
#include "core/problem.h"

typedef enum ba_purpose {
    BA_FOR_KERNELS,
    BA_FOR_GPU,
    BA_FOR_REFERENCE,
    /* These have no values, and their `out` is a matrix with an entry for each key. */
    BA_FOR_WEIGHTS,
    BA_FOR_INDEXER, /* its matrix is optional */
    BA_FOR_INDEXER_REFERENCE
} ba_purpose;

static inline ba_purpose ba_purpose_on(const bandattn_context *context) {
    return context->device.kind ? BA_FOR_GPU : BA_FOR_KERNELS;
}

typedef struct ba_call {
    ba_purpose purpose;
    bandattn_args args; /* our own copy, at our own size */
    bandattn_band band;
    bandattn_tensor workspace;
    ba_problem problem;
} ba_call;

/* The float types that its tensors may have, as a set of tensor.h. */
int ba_float_types(const ba_call *call);

/* The first half of the checks: sizes and types. It reads no tensor's memory. */
bandattn_status ba_check_sizes(const bandattn_args *args, ba_purpose purpose, ba_call *call,
                               bandattn_error *error);

/* The second half: everything else. For bandattn_weights, first put the matrix in `args.out`. */
bandattn_status ba_check_contents(ba_call *call, bandattn_error *error);

/* Lists every tensor of a checked call. The workspace comes first, and then `out` and `lse`. */
#define BA_CALL_TENSORS 23
void ba_name_tensors(const ba_call *call, ba_named *names);

#endif
