#include "provider/fallback.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/graph.h"
#include "tally/tally.h"

/* For less input than this, starting threads would cost more than they save. */
enum { PARALLEL_BYTES = 1 << 19 };
enum { LOG_NOTHING = ORT_LOGGING_LEVEL_FATAL };

OrtStatus *finish_fallback(fallback *f, report *r, const char *type, const char *name) {
    f->report = r;
    f->type = strdup(type);
    f->name = strdup(name);
    if (f->model.failed || !f->type || !f->name) return out_of_memory();
    return report_taken(r, type, name);
}

void free_fallback(fallback *f) {
    free(f->model.data);
    free(f->type);
    free(f->name);
}

/* The inputs or the outputs that a call has. */
typedef struct ports {
    size_t count, index[MAX_NODE_VALUES];
    port_name text[MAX_NODE_VALUES];
    const char *names[MAX_NODE_VALUES];
    OrtValue *tensors[MAX_NODE_VALUES];
} ports;

static OrtValue **add_port(ports *p, size_t index, port_name name) {
    const size_t n = p->count++;
    p->index[n] = index;
    p->text[n] = name;
    p->names[n] = p->text[n].text;
    return &p->tensors[n];
}

/* A session lasts for one call, so that none of its threads or memory is kept for each node. */
typedef struct call {
    proto model;
    ports in, out;
    size_t input_bytes;
    OrtSessionOptions *options;
    OrtSession *session;
} call;

static OrtStatus *gather_inputs(node_run *run, call *c) {
    size_t count;
    TRY(ort->KernelContext_GetInputCount(run->context, &count));
    for (size_t n = 0; n < count && n < MAX_NODE_VALUES; n++) {
        value x;
        TRY(get_input(run->context, n, &x));
        if (!x.given) continue;
        put_graph_input(&c->model, n, x.type);
        c->input_bytes += x.bytes;
        TRY(ort->CreateTensorWithDataAsOrtValue(cpu_memory, x.data, x.bytes, x.shape, x.rank,
                                                x.type, add_port(&c->in, n, input_name(n))));
    }
    return c->model.failed ? out_of_memory() : NULL;
}

static OrtStatus *open_session(const node_run *run, call *c) {
    int threads = 1;
    if (c->input_bytes >= PARALLEL_BYTES) TRY(count_threads(run, &threads));
    TRY(ort->CreateSessionOptions(&c->options));
    TRY(ort->SetIntraOpNumThreads(c->options, threads));
    TRY(ort->SetSessionLogSeverityLevel(c->options, LOG_NOTHING));
    TRY(ort->DisableCpuMemArena(c->options));
    return create_own_session(c->model.data, c->model.size, c->options, &c->session);
}

static OrtStatus *run_session(node_run *run, const fallback *f, call *c) {
    put_proto(&c->model, &f->model);
    TRY(gather_inputs(run, c));
    TRY(open_session(run, c));
    for (size_t n = 0; n < MAX_NODE_VALUES; n++)
        if (f->model.outputs >> n & 1) add_port(&c->out, n, output_name(n));
    return ort->Run(c->session, NULL, c->in.names, (const OrtValue *const *)c->in.tensors,
                    c->in.count, c->out.names, c->out.count, c->out.tensors);
}

static OrtStatus *copy_outputs(OrtKernelContext *context, const ports *out) {
    for (size_t n = 0; n < out->count; n++) {
        value from, to;
        TRY(describe(out->tensors[n], &from));
        TRY(make_output(context, out->index[n], from.shape, from.rank, &to));
        if (to.type != from.type) return invalid("the runtime gave an output another type");
        if (from.bytes) memcpy(to.data, from.data, from.bytes);
    }
    return NULL;
}

static void close_call(call *c) {
    for (size_t n = 0; n < MAX_NODE_VALUES; n++) {
        ort->ReleaseValue(c->in.tensors[n]);
        ort->ReleaseValue(c->out.tensors[n]);
    }
    ort->ReleaseSession(c->session);
    ort->ReleaseSessionOptions(c->options);
    free(c->model.data);
}

typedef struct attempt {
    node_function *function;
    const void *kernel;
    fallback *fallback;
} attempt;

static void count_taken(const fallback *f, int64_t start) {
    if (strcmp(f->type, "TensorScatter") != 0) ba_count_taken(BA_HOST_ONNX_RUNTIME);
    ba_add_time_since(BA_HOST_ONNX_RUNTIME, start);
}

static OrtStatus *try_both(node_run *run, const void *data) {
    const attempt *a = data;
    fallback *f = a->fallback;
    const int64_t start = ba_nanoseconds_now();
    OrtStatus *refusal = a->function(run, a->kernel), *status = NULL;
    if (!refusal && !run->doubt) count_taken(f, start);
    if (refusal ? run->is_unsafe : !run->doubt) return refusal;
    free_since(run, NULL);
    const char *why = refusal ? message_of(refusal) : run->doubt;
    call c = {0};
    OrtStatus *failure = run_session(run, f, &c);
    if (!failure) status = copy_outputs(run->context, &c.out);
    if (!failure && !status && !atomic_exchange(&f->was_used, true))
        status = report_handed_back(f->report, f->type, f->name, why);
    if (!failure)
        ba_count_left(BA_HOST_ONNX_RUNTIME, refusal ? "refused" : why, refusal ? why : NULL);
    if (failure && !refusal) count_taken(f, start);
    if (failure && refusal)
        status = invalid("%s. The runtime's own kernels fail too: %s", why, message_of(failure));
    close_call(&c);
    succeeded(refusal);
    succeeded(failure);
    return status;
}

OrtStatus *run_or_hand_back(OrtKernelContext *context, node_function *function, const void *kernel,
                            fallback *f) {
    return run_node(context, try_both, &(attempt){function, kernel, f});
}
