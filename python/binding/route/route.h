/* The kernels of sdpa.route() that are in C. A kernel in Python runs with cold caches between a
 * model's matrix products, and then takes longer than a short call's attention. */
#ifndef BINDING_ROUTE_H
#define BINDING_ROUTE_H

#include <Python.h>
#include <stdatomic.h>

#include "bandattn.h"
#include "torch_abi.h"

extern PyMethodDef route_methods[];

/* While it is false, a kernel that is still registered hands each call on. */
extern atomic_bool route_is_open;

/* A call ran on us if `why_left` has no reason. Only forward calls are among a route's counts. */
typedef struct why_left {
    const char *reason;
    bandattn_error error; /* its message adds to the reason */
} why_left;
void count_forward_call(const why_left *why);
void count_backward_call(const why_left *why);

/* Run a call on the default context, and add its time to the tally. */
bool timed_attention(const bandattn_args *a, why_left *why);
bool timed_backward(const bandattn_args *a, const bandattn_gradients *g, why_left *why);

torch_kernel fused_forward, fused_backward, multi_head;

#endif
