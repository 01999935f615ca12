/* Refuses outputs that share memory with themselves or with anything else in the call. */
#ifndef BA_API_CHECKS_OVERLAP_H
#define BA_API_CHECKS_OVERLAP_H

#include "api/error.h"

typedef struct ba_named {
    const char *name;
    const bandattn_tensor *tensor; /* already checked, or not given */
} ba_named;

/* The first `outputs` of the `count` tensors are written. */
bandattn_status ba_check_overlap(const ba_named *tensors, int outputs, int count,
                                 bandattn_error *error);

#endif
