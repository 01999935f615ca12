/* bandattn._core: each function takes one dict, and calls the C function of the same name. */
#include "arguments.h"

#include <stddef.h>

typedef struct call {
    bandattn_args args;
    bandattn_band band;
    bandattn_tensor result; /* of weights and key_ranges */
    int64_t kv_size;
    int32_t kind;
} call;

#define ARG(name, kind) \
    { #name, kind, offsetof(call, args.name) }
#define BAND(name, kind) \
    { #name, kind, offsetof(call, band.name) }
#define OWN(name, kind) \
    { #name, kind, offsetof(call, name) }

#define BAND_FIELDS                                                                                \
    BAND(causal, INT32), BAND(window, INT64), BAND(left, OPTIONAL_INT), BAND(right, OPTIONAL_INT), \
        BAND(sink_tokens, INT64), BAND(chunk, INT64), BAND(align, INT64), BAND(q_offset, PER_SEQ), \
        BAND(q_len, PER_SEQ), BAND(kv_start, PER_SEQ), BAND(kv_len, PER_SEQ),                      \
        BAND(kv_origin, PER_SEQ), BAND(key_range, INPUT)
#define SCORE_FIELDS                                                                        \
    ARG(q, INPUT), ARG(k, INPUT), ARG(scale, OPTIONAL_REAL), ARG(softcap, REAL),            \
        ARG(sinks, INPUT), ARG(alibi_slopes, INPUT), ARG(mask, INPUT), ARG(compute, INT32), \
        BAND_FIELDS

static const field attention_fields[] = {
    ARG(v, INPUT), ARG(out, OUTPUT), ARG(lse, OUTPUT), SCORE_FIELDS, {0}};
static const field weights_fields[] = {
    {"out", OUTPUT, offsetof(call, result)}, OWN(kind, INT32), SCORE_FIELDS, {0}};
static const field key_ranges_fields[] = {
    {"out", OUTPUT, offsetof(call, result)}, OWN(kv_size, INT64), BAND_FIELDS, {0}};

static PyObject *run(PyObject *dict, const field *fields,
                     bandattn_status (*function)(const call *, bandattn_error *)) {
    call c = {.args = BANDATTN_ARGS_INIT, .band = BANDATTN_BAND_INIT};
    c.args.band = &c.band;
    loans held;
    held.count = 0;
    bandattn_error error;
    bandattn_status status = BANDATTN_OK;
    if (read_arguments(dict, fields, &c, &held)) {
        PyThreadState *state = PyEval_SaveThread();
        status = function(&c, &error);
        PyEval_RestoreThread(state);
    }
    return finish_call(&held, status, &error);
}

/* Defines the Python function `name`, which evaluates `expression` without the GIL. */
#define FUNCTION(name, fields, expression)                                     \
    static bandattn_status call_##name(const call *c, bandattn_error *error) { \
        return expression;                                                     \
    }                                                                          \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *dict) {       \
        return run(dict, fields, call_##name);                                 \
    }

FUNCTION(attention, attention_fields, bandattn_attention(NULL, &c->args, error))
FUNCTION(reference, attention_fields, bandattn_reference(&c->args, error))
FUNCTION(weights, weights_fields, bandattn_weights(&c->args, c->kind, &c->result, error))
FUNCTION(key_ranges, key_ranges_fields,
         bandattn_key_ranges(&c->band, c->kv_size, &c->result, error))

static PyObject *set_num_threads(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int count;
    bandattn_error error;
    if (!PyArg_ParseTuple(arguments, "i", &count)) return NULL;
    return finish_call(NULL, bandattn_set_num_threads(count, &error), &error);
}

static PyObject *info(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    bandattn_info own = BANDATTN_INFO_INIT;
    bandattn_error error;
    const bandattn_status status = bandattn_get_info(NULL, &own, &error);
    if (status != BANDATTN_OK) return finish_call(NULL, status, &error);
    return Py_BuildValue("siss", own.isa_name, own.num_threads, own.threading, own.version);
}

PyMODINIT_FUNC PyInit__core(void);
PyMODINIT_FUNC PyInit__core(void) {
    static PyMethodDef methods[] = {{"attention", attention, METH_O, NULL},
                                    {"reference", reference, METH_O, NULL},
                                    {"weights", weights, METH_O, NULL},
                                    {"key_ranges", key_ranges, METH_O, NULL},
                                    {"set_num_threads", set_num_threads, METH_VARARGS, NULL},
                                    {"info", info, METH_NOARGS, NULL},
                                    {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "bandattn._core",
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", BANDATTN_VERSION) < 0)
        Py_CLEAR(module);
    return module;
}
