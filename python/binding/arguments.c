#include "arguments.h"

#include <string.h>

static bool read_int(const char *name, PyObject *value, int64_t limit, int64_t *result) {
    int overflow;
    *result = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*result == -1 && PyErr_Occurred()) {
        PyErr_Format(PyExc_TypeError, "%s is %R: it must be an integer", name, value);
        return false;
    }
    if (!overflow && *result <= limit && *result >= -limit) return true;
    PyErr_Format(PyExc_ValueError, "%s is %R: it must be within +-%lld", name, value,
                 (long long)limit);
    return false;
}

static bool read_real(const char *name, PyObject *value, double *result) {
    *result = PyFloat_AsDouble(value);
    if (*result != -1 || !PyErr_Occurred()) return true;
    PyErr_Format(PyExc_TypeError, "%s is %R: it must be a number", name, value);
    return false;
}

static bool read_tensor(const field *f, PyObject *value, bandattn_tensor *tensor,
                        tensor_refs *held) {
    held->each[held->count] = (tensor_ref){0};
    return acquire_tensor(f->name, value, f->kind == OUTPUT, held->device, tensor,
                          &held->each[held->count++]);
}

static bool read_field(const field *f, PyObject *value, void *member, tensor_refs *held) {
    int64_t number;
    bandattn_per_seq *per_seq = member;
    bandattn_int *optional = f->kind == PER_SEQ ? &per_seq->all : member;
    switch (f->kind) {
    case INPUT:
    case OUTPUT: return read_tensor(f, value, member, held);
    case INT32:
        if (!read_int(f->name, value, INT32_MAX, &number)) return false;
        *(int32_t *)member = (int32_t)number;
        return true;
    case INT64: return read_int(f->name, value, INT64_MAX, member);
    case INT64_PAIR:
        for (Py_ssize_t n = 0; n < 2; n++) {
            PyObject *item = PyTuple_GetItem(value, n);
            if (!item || !read_int(f->name, item, INT64_MAX, (int64_t *)member + n)) return false;
        }
        return true;
    case BITS64:
        *(uint64_t *)member = PyLong_AsUnsignedLongLongMask(value);
        return !PyErr_Occurred();
    case REAL: return read_real(f->name, value, member);
    case OPTIONAL_REAL:
        ((bandattn_real *)member)->given = 1;
        return read_real(f->name, value, &((bandattn_real *)member)->value);
    default:
        if (f->kind == PER_SEQ && !PyLong_Check(value) && !PyFloat_Check(value))
            return read_tensor(f, value, &per_seq->each, held);
        optional->given = 1;
        return read_int(f->name, value, INT64_MAX, &optional->value);
    }
}

bool read_device(PyObject *dict, bandattn_options *options, DLDevice *device) {
    PyObject *given = PyDict_GetItemString(dict, "device");
    int gpu = BANDATTN_CPU, index = 0;
    Py_ssize_t stream = 0;
    if (given && !PyArg_Parse(given, "(iin)", &gpu, &index, &stream)) return false;
    *options = (bandattn_options){sizeof *options, .device = gpu, .device_index = index,
                                  .stream = (void *)stream};
    *device = (DLDevice){!gpu ? kDLCPU : gpu == BANDATTN_HIP ? kDLROCM : kDLCUDA, index};
    return true;
}

bool read_arguments(PyObject *dict, const field *fields, void *into, tensor_refs *held) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        if (!name) return false;
        const field *f = fields;
        while (f->name && (f->name[0] != name[0] || strcmp(f->name, name) != 0))
            f++;
        if (!f->name && held->device.device_type != kDLCPU && !strcmp(name, "device")) continue;
        if (!f->name) {
            PyErr_Format(PyExc_TypeError, "got an unexpected keyword argument '%s'", name);
            return false;
        }
        if (value != Py_None && !read_field(f, value, (char *)into + f->offset, held)) return false;
    }
    return true;
}

PyObject *finish_call(tensor_refs *held, bandattn_status status, const bandattn_error *error) {
    while (held && held->count)
        release_tensor(&held->each[--held->count]);
    if (status != BANDATTN_OK && status != BANDATTN_INTERRUPTED) /* which has its exception */
        PyErr_SetString(status == BANDATTN_BAD_TYPE       ? PyExc_TypeError
                        : status == BANDATTN_NO_MEMORY    ? PyExc_MemoryError
                        : status == BANDATTN_DEVICE_ERROR ? PyExc_RuntimeError
                                                          : PyExc_ValueError,
                        error->message);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
