/* Registers the kernels, and keeps the counts. */
#include "route.h"

atomic_bool route_is_open;
static torch_library library;

/* Forward calls since the process began. `native` are the routed ones that never met Python. */
static atomic_llong routed, passed, native;
static _Thread_local long long counted_by_thread;

static void count(bool was_routed) {
    ++*(was_routed ? &routed : &passed);
    counted_by_thread++;
}

void count_native_call(bool was_routed) {
    count(was_routed);
    native += was_routed;
}

#define FUSED "_scaled_dot_product_flash_attention_for_cpu"

/* Takes the path of torch._C. */
static PyObject *open_route(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    if (!PyArg_ParseTuple(arguments, "y", &path)) return NULL;
    if (!library) {
        const char *missing = load_torch_abi(path);
        if (missing)
            return PyErr_Format(PyExc_ImportError, "a route needs %s, from torch 2.10 or later",
                                missing);
        if (torch.open_library("aten", "CPU", "bandattn", __LINE__, &library) ||
            torch.add_kernel(library, FUSED, fused_forward, TORCH_ABI_VERSION) ||
            torch.add_kernel(library, FUSED "_backward", fused_backward, TORCH_ABI_VERSION) ||
            torch.add_kernel(library, "_native_multi_head_attention", multi_head,
                             TORCH_ABI_VERSION))
            return PyErr_Format(PyExc_RuntimeError, "%s", torch.last_error());
    }
    route_is_open = true;
    Py_RETURN_NONE;
}

/* Takes whether to remove the kernels. Those that stay hand each call on. */
static PyObject *close_route(PyObject *Py_UNUSED(module), PyObject *removes) {
    route_is_open = false;
    if (library && removes == Py_True) {
        (void)torch.close_library(library);
        library = NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *count_call(PyObject *Py_UNUSED(module), PyObject *was_routed) {
    count(was_routed == Py_True);
    Py_RETURN_NONE;
}

static PyObject *route_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return Py_BuildValue("{sLsLsLsL}", "routed", (long long)routed, "passed", (long long)passed,
                         "native", (long long)native, "by_thread", counted_by_thread);
}

PyMethodDef route_methods[] = {{"open_route", open_route, METH_VARARGS, NULL},
                               {"close_route", close_route, METH_O, NULL},
                               {"count_call", count_call, METH_O, NULL},
                               {"route_counts", route_counts, METH_NOARGS, NULL},
                               {0}};
