/* The kernels that take the place of PyTorch's fused CPU attention, and a route's counts. */
#ifndef BINDING_ROUTE_H
#define BINDING_ROUTE_H

#include <Python.h>

extern PyMethodDef route_methods[];

#endif
