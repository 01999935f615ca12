/* The kernels of sdpa.route() that are in C. A kernel in Python runs with cold caches between a
 * model's matrix products, and then takes longer than a short call's attention. */
#ifndef BINDING_ROUTE_H
#define BINDING_ROUTE_H

#include <Python.h>
#include <stdatomic.h>

#include "torch_abi.h"

extern PyMethodDef route_methods[];

/* While it is false, a kernel that is still registered hands each call on. */
extern atomic_bool route_is_open;

void count_native_call(bool was_routed);

torch_kernel fused_forward, fused_backward, multi_head;

#endif
