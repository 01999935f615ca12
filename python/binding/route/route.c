/* Registers the kernels, and keeps the counts. */
#include "route.h"

#include "tally/tally.h"

atomic_bool route_is_open;
static torch_library library;

/* Forward calls since the process began. `native` are the routed ones that never met Python. */
static atomic_llong routed, passed, native;
static _Thread_local long long counted_by_thread;

static void add_to_tally(const char *reason, const char *detail) {
    if (reason)
        ba_count_left(BA_HOST_PYTORCH, reason, detail && *detail ? detail : NULL);
    else
        ba_count_taken(BA_HOST_PYTORCH);
}

static void count(const char *reason, const char *detail) {
    ++*(reason ? &passed : &routed);
    counted_by_thread++;
    add_to_tally(reason, detail);
}

void count_forward_call(const why_left *why) {
    count(why->reason, why->error.message);
    native += !why->reason;
}

void count_backward_call(const why_left *why) { add_to_tally(why->reason, why->error.message); }

static bool ends_well(bandattn_status status, int64_t start, why_left *why) {
    ba_add_time_since(BA_HOST_PYTORCH, start);
    why->reason = status == BANDATTN_OK ? NULL : "the library refused";
    return !why->reason;
}

bool timed_attention(const bandattn_args *a, why_left *why) {
    const int64_t start = ba_nanoseconds_now();
    return ends_well(bandattn_attention(NULL, a, &why->error), start, why);
}

bool timed_backward(const bandattn_args *a, const bandattn_gradients *g, why_left *why) {
    const int64_t start = ba_nanoseconds_now();
    return ends_well(bandattn_backward(NULL, a, g, &why->error), start, why);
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

/* Takes why a forward call was left, or None. */
static PyObject *count_call(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *reason;
    if (!PyArg_ParseTuple(arguments, "z", &reason)) return NULL;
    count(reason, NULL);
    Py_RETURN_NONE;
}

static PyObject *route_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return Py_BuildValue("{sLsLsLsL}", "routed", (long long)routed, "passed", (long long)passed,
                         "native", (long long)native, "by_thread", counted_by_thread);
}

PyMethodDef route_methods[] = {{"open_route", open_route, METH_VARARGS, NULL},
                               {"close_route", close_route, METH_O, NULL},
                               {"count_call", count_call, METH_VARARGS, NULL},
                               {"route_counts", route_counts, METH_NOARGS, NULL},
                               {0}};
