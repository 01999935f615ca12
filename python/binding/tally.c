#include "tally.h"

#include "tally/tally.h"

/* Takes the name of the host's module. */
static PyObject *note_host(PyObject *Py_UNUSED(module), PyObject *name) {
    const bool is_torch = PyUnicode_CompareWithASCIIString(name, "torch") == 0;
    ba_current_tally()->hosts[is_torch ? BA_HOST_PYTORCH : BA_HOST_ONNX_RUNTIME].is_loaded = true;
    Py_RETURN_NONE;
}

static PyObject *add_note(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *sentence;
    if (!PyArg_ParseTuple(arguments, "y", &sentence)) return NULL;
    ba_add_note(ba_current_tally(), sentence);
    Py_RETURN_NONE;
}

/* For a route's kernels in Python. Takes nanoseconds, and how many backward calls they were. */
static PyObject *add_route_time(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long nanoseconds;
    int backward_calls = 0;
    if (!PyArg_ParseTuple(arguments, "L|i", &nanoseconds, &backward_calls)) return NULL;
    ba_host_tally *t = &ba_current_tally()->hosts[BA_HOST_PYTORCH];
    t->nanoseconds += nanoseconds;
    t->taken += (uint64_t)backward_calls;
    Py_RETURN_NONE;
}

PyMethodDef tally_methods[] = {{"note_host", note_host, METH_O, NULL},
                               {"add_note", add_note, METH_VARARGS, NULL},
                               {"add_route_time", add_route_time, METH_VARARGS, NULL},
                               {0}};
