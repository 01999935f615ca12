#include "arguments.h"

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

static bool read_tensor(const field *f, PyObject *value, bandattn_tensor *tensor, loans *loans) {
    loan *loan = &loans->each[loans->count++];
    *loan = (struct loan){0};
    return borrow(f->name, value, f->kind == OUTPUT, tensor, loan);
}

static bool read_field(const field *f, PyObject *value, void *member, loans *loans) {
    int64_t number;
    bandattn_per_seq *per_seq = member;
    bandattn_int *optional = f->kind == PER_SEQ ? &per_seq->all : member;
    switch (f->kind) {
    case INPUT:
    case OUTPUT: return read_tensor(f, value, member, loans);
    case INT32:
        if (!read_int(f->name, value, INT32_MAX, &number)) return false;
        *(int32_t *)member = (int32_t)number;
        return true;
    case INT64: return read_int(f->name, value, INT64_MAX, member);
    case REAL: return read_real(f->name, value, member);
    case OPTIONAL_REAL:
        ((bandattn_real *)member)->given = 1;
        return read_real(f->name, value, &((bandattn_real *)member)->value);
    default:
        if (f->kind == PER_SEQ && !PyLong_Check(value) && !PyFloat_Check(value))
            return read_tensor(f, value, &per_seq->each, loans);
        optional->given = 1;
        return read_int(f->name, value, INT64_MAX, &optional->value);
    }
}

bool read_arguments(PyObject *dict, const field *fields, void *into, loans *loans) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        if (!name) return false;
        const field *f = fields;
        while (f->name && (f->name[0] != name[0] || strcmp(f->name, name) != 0))
            f++;
        if (!f->name) {
            PyErr_Format(PyExc_TypeError, "got an unexpected keyword argument '%s'", name);
            return false;
        }
        if (!read_field(f, value, (char *)into + f->offset, loans)) return false;
    }
    return true;
}

PyObject *finish_call(loans *loans, bandattn_status status, const bandattn_error *error) {
    while (loans && loans->count)
        give_back(&loans->each[--loans->count]);
    if (status != BANDATTN_OK)
        PyErr_SetString(status == BANDATTN_BAD_TYPE    ? PyExc_TypeError
                        : status == BANDATTN_NO_MEMORY ? PyExc_MemoryError
                                                       : PyExc_ValueError,
                        error->message);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
