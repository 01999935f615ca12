/* The general path: a call that a kernel refuses, or whose result it doubts, is handed back to the
 * runtime's own kernels.
 *
 * A provider cannot give a node up once the session has loaded. So it keeps a model of the nodes
 * that it took, and runs that in a session of its own. */
#ifndef PLUGIN_FALLBACK_H
#define PLUGIN_FALLBACK_H

#include "common/run.h"
#include "provider/model_proto.h"
#include "provider/report.h"

typedef struct fallback {
    proto model; /* without its inputs, whose types each call has */
    report *report;
    char *type, *name; /* of the node, for the report */
    _Atomic bool was_used;
} fallback;

/* For one whose model is written. It copies the type and the name, and reports the node as taken.
 */
OrtStatus *finish_fallback(fallback *f, report *r, const char *type, const char *name);
void free_fallback(fallback *f);

/* Runs `function`, and then the runtime's kernels if need be. Where they cannot run the call
 * either, as in bf16, its own result or error stands. */
OrtStatus *run_or_hand_back(OrtKernelContext *context, node_function *function, const void *kernel,
                            fallback *f);

#endif
