/* bandattn._core: each function reads a dict of arguments, and calls the C function that it is
 * named after. */
#include "arguments.h"
#include "core/format_table.h"
#include "huge_pages.h"
#include "route/route.h"
#include "signals.h"
#include "tally.h"

#include <stddef.h>

/* A field whose key is the member's name. */
#define FIELD(type, path, name, kind) \
    { #name, kind, offsetof(type, path name) }

/* Reads the dict into `call`, and runs the function on it without the GIL. */
static PyObject *run(PyObject *dict, const field *fields, void *call,
                     bandattn_status (*function)(const bandattn_context *, void *,
                                                 bandattn_error *)) {
    tensor_refs held;
    held.count = 0;
    bandattn_options options;
    bandattn_context *context = NULL;
    bandattn_error error;
    bandattn_status status = BANDATTN_OK;
    if (!read_device(dict, &options, &held.device)) return NULL;
    if (options.device) status = bandattn_context_create(&options, &context, &error);
    if (!status && read_arguments(dict, fields, call, &held)) {
        PyThreadState *state = PyEval_SaveThread();
        status = function(context, call, &error);
        PyEval_RestoreThread(state);
    }
    bandattn_context_destroy(context);
    return finish_call(&held, status, &error);
}

/* Defines call_NAME, which evaluates the expression on the call `c`. */
#define CALL(name, type, expression)                                                \
    static bandattn_status call_##name(const bandattn_context *context, void *call, \
                                       bandattn_error *error) {                     \
        type *c = call; /* NOLINT(bugprone-macro-parentheses): a type */            \
        (void)context;                                                              \
        return expression;                                                          \
    }

/* ---- Calls that take bandattn_args or a band ---- */

typedef struct attention_call {
    bandattn_args args;
    bandattn_band band;
    bandattn_gradients gradients;
    bandattn_tensor out; /* of weights and key_ranges */
    int64_t kv_size;
    int32_t kind;
    bandattn_tensor workspace;
    uint64_t workspace_size;
} attention_call;

static const bandattn_args *with_workspace(attention_call *c) {
    c->args.workspace = c->workspace.data;
    c->args.workspace_size = (uint64_t)c->workspace.shape[0];
    return &c->args;
}

#define ARG(name, kind) FIELD(attention_call, args., name, kind)
#define BAND(name, kind) FIELD(attention_call, band., name, kind)
#define GRADIENT(name, kind) FIELD(attention_call, gradients., name, kind)
#define OWN(name, kind) FIELD(attention_call, , name, kind)

#define BAND_FIELDS                                                                                \
    BAND(causal, INT32), BAND(window, INT64), BAND(left, OPTIONAL_INT), BAND(right, OPTIONAL_INT), \
        BAND(sink_tokens, INT64), BAND(chunk, INT64), BAND(align, INT64), BAND(q_offset, PER_SEQ), \
        BAND(q_len, PER_SEQ), BAND(kv_start, PER_SEQ), BAND(kv_len, PER_SEQ),                      \
        BAND(kv_origin, PER_SEQ), BAND(key_range, INPUT)
#define SCORE_FIELDS                                                                          \
    ARG(q, INPUT), ARG(k, INPUT), ARG(scale, OPTIONAL_REAL), ARG(softcap, REAL),              \
        ARG(sinks, INPUT), ARG(alibi_slopes, INPUT), ARG(mask, INPUT), ARG(compute, INT32),   \
        ARG(cu_seqlens_q, INPUT), ARG(cu_seqlens_k, INPUT), ARG(block_table, INPUT),          \
        ARG(ring, INT32), ARG(invariant, INT32), ARG(dropout, REAL), ARG(seed, BITS64),       \
        ARG(k_format, INT32), ARG(v_format, INT32), ARG(k_scale, INPUT), ARG(v_scale, INPUT), \
        ARG(key_blocks, INPUT), ARG(block_size, INT64_PAIR), BAND_FIELDS

static const field attention_fields[] = {ARG(v, INPUT),          ARG(out, OUTPUT), ARG(lse, OUTPUT),
                                         OWN(workspace, OUTPUT), SCORE_FIELDS,     {0}};
static const field backward_fields[] = {ARG(v, INPUT),
                                        ARG(out, INPUT),
                                        ARG(lse, INPUT),
                                        GRADIENT(d_out, INPUT),
                                        GRADIENT(d_lse, INPUT),
                                        GRADIENT(d_q, OUTPUT),
                                        GRADIENT(d_k, OUTPUT),
                                        GRADIENT(d_v, OUTPUT),
                                        GRADIENT(d_sinks, OUTPUT),
                                        GRADIENT(d_mask, OUTPUT),
                                        GRADIENT(merged, INT32),
                                        OWN(workspace, OUTPUT),
                                        SCORE_FIELDS,
                                        {0}};
static const field weights_fields[] = {OWN(out, OUTPUT), OWN(kind, INT32), SCORE_FIELDS, {0}};
static const field key_ranges_fields[] = {OWN(out, OUTPUT), OWN(kv_size, INT64), BAND_FIELDS, {0}};

#define ATTENTION_CALL(name, fields, expression)                                     \
    CALL(name, attention_call, expression)                                           \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *dict) {             \
        attention_call c = {.args = BANDATTN_ARGS_INIT, .band = BANDATTN_BAND_INIT}; \
        c.gradients.struct_size = sizeof c.gradients;                                \
        double last_check = 0;                                                       \
        c.args.should_stop = signal_has_raised;                                      \
        c.args.user = &last_check;                                                   \
        c.args.band = &c.band;                                                       \
        return run(dict, fields, &c, call_##name);                                   \
    }

ATTENTION_CALL(attention, attention_fields, bandattn_attention(context, with_workspace(c), error))
ATTENTION_CALL(check, attention_fields, bandattn_check(context, &c->args, error))
ATTENTION_CALL(reference, attention_fields, bandattn_reference(&c->args, error))
ATTENTION_CALL(backward, backward_fields,
               bandattn_backward(context, with_workspace(c), &c->gradients, error))
ATTENTION_CALL(reference_backward, backward_fields,
               bandattn_reference_backward(&c->args, &c->gradients, error))
ATTENTION_CALL(weights, weights_fields, bandattn_weights(&c->args, c->kind, &c->out, error))
ATTENTION_CALL(key_ranges, key_ranges_fields,
               bandattn_key_ranges(&c->band, c->kv_size, &c->out, error))

/* PyTorch's SDPA has its heads before its tokens, and aligns top-left. A transposed view costs
 * Python as much as a small call's arithmetic, so these functions take its tensors as they are. */
static const bandattn_args *as_sdpa(attention_call *c) {
    bandattn_gradients *g = &c->gradients;
    bandattn_tensor *tensors[] = {&c->args.q, &c->args.k, &c->args.v, &c->args.out,
                                  &g->d_out,  &g->d_q,    &g->d_k,    &g->d_v};
    for (size_t n = 0; n < sizeof tensors / sizeof(void *); n++)
        *tensors[n] = tokens_first(*tensors[n]);
    c->band.align = BANDATTN_TOP_LEFT;
    return &c->args;
}

#define SDPA_FIELDS                                                                     \
    ARG(q, INPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(mask, INPUT), BAND(causal, INT32), \
        ARG(scale, OPTIONAL_REAL), ARG(dropout, REAL), ARG(dropout_mask, INPUT)
static const field sdpa_fields[] = {SDPA_FIELDS, ARG(out, OUTPUT), ARG(lse, OUTPUT), {0}};
static const field sdpa_backward_fields[] = {
    SDPA_FIELDS,           ARG(out, INPUT),       ARG(lse, INPUT),       GRADIENT(d_out, INPUT),
    GRADIENT(d_q, OUTPUT), GRADIENT(d_k, OUTPUT), GRADIENT(d_v, OUTPUT), {0}};

ATTENTION_CALL(sdpa, sdpa_fields, bandattn_attention(context, as_sdpa(c), error))
ATTENTION_CALL(sdpa_check, sdpa_fields, bandattn_check(context, as_sdpa(c), error))
ATTENTION_CALL(sdpa_backward, sdpa_backward_fields,
               bandattn_backward(context, as_sdpa(c), &c->gradients, error))

/* transformers wants the output with its tokens first. */
static const bandattn_args *as_step(attention_call *c) {
    c->args.out = tokens_first(c->args.out);
    return as_sdpa(c);
}

ATTENTION_CALL(step, sdpa_fields, bandattn_attention(context, as_step(c), error))

#define SIZE_QUERY(name, fields)                                                              \
    CALL(name, attention_call, bandattn_##name(context, &c->args, &c->workspace_size, error)) \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *dict) {                      \
        attention_call c = {.args = BANDATTN_ARGS_INIT};                                      \
        PyObject *done = run(dict, fields, &c, call_##name);                                  \
        Py_XDECREF(done);                                                                     \
        return done ? PyLong_FromUnsignedLongLong(c.workspace_size) : NULL;                   \
    }

SIZE_QUERY(workspace_size, attention_fields)
SIZE_QUERY(backward_workspace_size, backward_fields)

/* ---- The indexer and the delta rule ---- */

/* Its band lies where an attention_call's does, so that the two share their fields. */
typedef struct indexer_call {
    attention_call shared;
    bandattn_indexer_args args;
} indexer_call;

#define INDEXER(name, kind) FIELD(indexer_call, args., name, kind)
static const field indexer_fields[] = {
    INDEXER(q, INPUT),
    INDEXER(k, INPUT),
    INDEXER(weights, INPUT),
    INDEXER(mask, INPUT),
    INDEXER(k_format, INT64),
    INDEXER(k_scale, INPUT),
    INDEXER(cu_seqlens_q, INPUT),
    INDEXER(cu_seqlens_k, INPUT),
    INDEXER(block_table, INPUT),
    INDEXER(ring, INT32),
    BAND_FIELDS,
    /* Under their own names, they would be taken for options. */
    {"key_blocks to write", OUTPUT, offsetof(indexer_call, args.key_blocks)},
    {"scores to write", OUTPUT, offsetof(indexer_call, args.scores)},
    {0}};

#define INDEXER_CALL(name, expression)                                                      \
    CALL(name, indexer_call, expression)                                                    \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *dict) {                    \
        double last_check = 0;                                                              \
        indexer_call c = {.shared.band = BANDATTN_BAND_INIT,                                \
                          .args = {sizeof c.args, .band = &c.shared.band,                   \
                                   .should_stop = signal_has_raised, .user = &last_check}}; \
        return run(dict, indexer_fields, &c, call_##name);                                  \
    }

INDEXER_CALL(indexer, bandattn_indexer(context, &c->args, error))
INDEXER_CALL(reference_indexer, bandattn_reference_indexer(&c->args, error))

#define DELTA(name, kind) FIELD(bandattn_delta_rule_args, , name, kind)
static const field delta_rule_fields[] = {DELTA(q, INPUT),          DELTA(k, INPUT),
                                          DELTA(v, INPUT),          DELTA(gate, INPUT),
                                          DELTA(beta, INPUT),       DELTA(out, OUTPUT),
                                          DELTA(state, INPUT),      DELTA(state_out, OUTPUT),
                                          DELTA(cu_seqlens, INPUT), DELTA(scale, OPTIONAL_REAL),
                                          DELTA(normalize, INT32),  {0}};

#define DELTA_RULE_CALL(name, expression)                                               \
    CALL(name, bandattn_delta_rule_args, expression)                                    \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *dict) {                \
        double last_check = 0;                                                          \
        bandattn_delta_rule_args args = {sizeof args, .should_stop = signal_has_raised, \
                                         .user = &last_check};                          \
        return run(dict, delta_rule_fields, &args, call_##name);                        \
    }

/* An interruption would leave a state that is updated in place half written. */
static const bandattn_delta_rule_args *whole_if_in_place(bandattn_delta_rule_args *args) {
    if (args->state.data == args->state_out.data) args->should_stop = NULL;
    return args;
}

DELTA_RULE_CALL(delta_rule, bandattn_delta_rule(context, whole_if_in_place(c), error))
DELTA_RULE_CALL(reference_delta_rule, bandattn_reference_delta_rule(whole_if_in_place(c), error))

/* ---- Append, dequantize, rotary and merge ---- */

CALL(append, bandattn_append_args, bandattn_append(context, c, error))
CALL(dequantize, bandattn_dequantize_args, bandattn_dequantize(context, c, error))
CALL(rotary, bandattn_rotary_args, bandattn_rotary(context, c, error))
CALL(merge, bandattn_merge_args, bandattn_merge(context, c, error))

/* A scale that append computes comes under another key, because it must be writable. */
static PyObject *append(PyObject *Py_UNUSED(module), PyObject *dict) {
#define APPEND(name, kind) FIELD(bandattn_append_args, , name, kind)
    static const field fields[] = {
        APPEND(k_cache, OUTPUT),
        APPEND(v_cache, OUTPUT),
        APPEND(k, INPUT),
        APPEND(v, INPUT),
        APPEND(at, PER_SEQ),
        APPEND(cu_seqlens, INPUT),
        APPEND(block_table, INPUT),
        APPEND(ring, INT32),
        APPEND(k_format, INT32),
        APPEND(v_format, INT32),
        APPEND(k_scale, INPUT),
        APPEND(v_scale, INPUT),
        APPEND(compute_k_scale, INT32),
        APPEND(compute_v_scale, INT32),
        {"k_scale to compute", OUTPUT, offsetof(bandattn_append_args, k_scale)},
        {"v_scale to compute", OUTPUT, offsetof(bandattn_append_args, v_scale)},
        {0}};
    bandattn_append_args args = BANDATTN_APPEND_ARGS_INIT;
    return run(dict, fields, &args, call_append);
}

static PyObject *dequantize(PyObject *Py_UNUSED(module), PyObject *dict) {
#define DEQUANTIZE(name, kind) FIELD(bandattn_dequantize_args, , name, kind)
    static const field fields[] = {DEQUANTIZE(cache, INPUT),
                                   DEQUANTIZE(format, INT32),
                                   DEQUANTIZE(scale, INPUT),
                                   DEQUANTIZE(out, OUTPUT),
                                   {0}};
    bandattn_dequantize_args args = BANDATTN_DEQUANTIZE_ARGS_INIT;
    return run(dict, fields, &args, call_dequantize);
}

static PyObject *rotary(PyObject *Py_UNUSED(module), PyObject *dict) {
#define ROTARY(name, kind) FIELD(bandattn_rotary_args, , name, kind)
    static const field fields[] = {ROTARY(x, INPUT),           ROTARY(out, OUTPUT),
                                   ROTARY(cos, INPUT),         ROTARY(sin, INPUT),
                                   ROTARY(at, PER_SEQ),        ROTARY(cu_seqlens, INPUT),
                                   ROTARY(interleaved, INT32), {0}};
    bandattn_rotary_args args = BANDATTN_ROTARY_ARGS_INIT;
    return run(dict, fields, &args, call_rotary);
}

/* Takes a tuple of all the outs and then as many lses, and a dict of the rest. */
static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *arguments) {
#define MERGE(name, kind) FIELD(bandattn_merge_args, , name, kind)
    static const field fields[] = {
        MERGE(out, OUTPUT), MERGE(lse, OUTPUT), MERGE(sinks, INPUT), {0}};
    PyObject *parts, *dict;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &parts, &PyDict_Type, &dict))
        return NULL;
    bandattn_options options;
    DLDevice device;
    if (!read_device(dict, &options, &device)) return NULL;
    const Py_ssize_t count = PyTuple_Size(parts) / 2;
    bandattn_tensor *tensors = PyMem_Calloc((size_t)count, 2 * sizeof *tensors);
    tensor_ref *held = PyMem_Calloc((size_t)count, 2 * sizeof *held);
    bool acquired = (tensors && held) || PyErr_NoMemory();
    for (Py_ssize_t n = 0; acquired && n < 2 * count; n++)
        acquired = acquire_tensor(n < count ? "outs" : "lses", PyTuple_GetItem(parts, n), false,
                                  device, &tensors[n], &held[n]);

    PyObject *result = NULL;
    if (acquired) {
        bandattn_merge_args args = {sizeof args, (int32_t)count, .outs = tensors,
                                    .lses = tensors + count};
        result = run(dict, fields, &args, call_merge);
    }
    for (Py_ssize_t n = 0; held && n < 2 * count; n++)
        release_tensor(&held[n]);
    PyMem_Free(held);
    PyMem_Free(tensors);
    return result;
}

/* ---- Memory ---- */

/* Takes the address and size of a fresh output. */
static PyObject *advise_huge_pages(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t address, size;
    if (!PyArg_ParseTuple(arguments, "nn", &address, &size)) return NULL;
    ask_for_huge_pages((void *)address, size);
    Py_RETURN_NONE;
}

/* ---- The default context ---- */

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
    return Py_BuildValue("sissz{ssssss}", own.isa_name, own.num_threads, own.threading, own.version,
                         own.gpu == BANDATTN_HIP ? "hip"
                         : own.gpu               ? "cuda"
                                                 : NULL,
                         "f32", own.kernels[0], "f16", own.kernels[1], "bf16", own.kernels[2]);
}

/* {name: (id, bytes in a block)} */
static PyObject *block_formats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
#define CODES(...) "s(ii)"
#define VALUES(name, id, bytes, ...) , #name, id, bytes
    return Py_BuildValue("{" BA_BLOCK_FORMATS(CODES) "}" BA_BLOCK_FORMATS(VALUES));
}

PyMODINIT_FUNC PyInit__core(void);
PyMODINIT_FUNC PyInit__core(void) {
    static PyMethodDef methods[] = {
        {"attention", attention, METH_O, NULL},
        {"check", check, METH_O, NULL},
        {"backward", backward, METH_O, NULL},
        {"reference_backward", reference_backward, METH_O, NULL},
        {"sdpa", sdpa, METH_O, NULL},
        {"step", step, METH_O, NULL},
        {"sdpa_check", sdpa_check, METH_O, NULL},
        {"sdpa_backward", sdpa_backward, METH_O, NULL},
        {"workspace_size", workspace_size, METH_O, NULL},
        {"backward_workspace_size", backward_workspace_size, METH_O, NULL},
        {"append", append, METH_O, NULL},
        {"dequantize", dequantize, METH_O, NULL},
        {"rotary", rotary, METH_O, NULL},
        {"indexer", indexer, METH_O, NULL},
        {"reference_indexer", reference_indexer, METH_O, NULL},
        {"delta_rule", delta_rule, METH_O, NULL},
        {"reference_delta_rule", reference_delta_rule, METH_O, NULL},
        {"merge", merge, METH_VARARGS, NULL},
        {"reference", reference, METH_O, NULL},
        {"weights", weights, METH_O, NULL},
        {"key_ranges", key_ranges, METH_O, NULL},
        {"advise_huge_pages", advise_huge_pages, METH_VARARGS, NULL},
        {"set_num_threads", set_num_threads, METH_VARARGS, NULL},
        {"block_formats", block_formats, METH_NOARGS, NULL},
        {"info", info, METH_NOARGS, NULL},
        {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "bandattn._core",
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, route_methods) < 0 ||
                   PyModule_AddFunctions(module, tally_methods) < 0 ||
                   PyModule_AddIntMacro(module, HUGE_PAGE_THRESHOLD) < 0 ||
                   PyModule_AddStringConstant(module, "version", BANDATTN_VERSION) < 0))
        Py_CLEAR(module);
    return module;
}
