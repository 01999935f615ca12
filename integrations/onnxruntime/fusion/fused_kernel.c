#include "fusion/fused_kernel.h"

#include <stdlib.h>

#include "common/graph.h"
#include "fusion/written_out.h"
#include "provider/fallback.h"

typedef struct kernel {
    OrtNodeComputeInfo base;
    pattern pattern;                    /* without its names */
    size_t indices[MAX_PATTERN_INPUTS]; /* of the pattern's inputs, among the fused node's */
    fallback fallback;
} kernel;

static OrtStatus *attend(node_run *run, const void *own) {
    const kernel *k = own;
    value inputs[MAX_PATTERN_INPUTS];
    for (int n = 0; n < k->pattern.input_count; n++)
        TRY(get_input(run->context, k->indices[n], &inputs[n]));
    return attend_written_out(run, &k->pattern, inputs);
}

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the runtime fixes these signatures */
// NOLINTBEGIN(misc-unused-parameters)

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *context) {
    return run_or_hand_back(context, attend, base, &((kernel *)base)->fallback);
}

static OrtStatus *no_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context, void **state) {
    *state = NULL;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) {}

// NOLINTEND(misc-unused-parameters)

static OrtStatus *add_fallback(kernel *k, const OrtGraph *graph, const OrtNode *fused, report *r) {
    const OrtNode *nodes[MAX_PATTERN_NODES], *softmax = NULL;
    size_t count;
    TRY(ort->Graph_GetNumNodes(graph, &count));
    TRY(ort->Graph_GetNodes(graph, nodes, COUNT(nodes)));
    for (size_t n = 0; n < count; n++)
        if (is_op(nodes[n], "Softmax")) softmax = nodes[n];
    put_fused_nodes(&k->fallback.model, nodes, count, fused);
    return finish_fallback(&k->fallback, r, type_of(softmax), name_of(softmax));
}

OrtStatus *compile_pattern(const pattern *p, const OrtGraph *graph, const OrtNode *fused, report *r,
                           OrtNodeComputeInfo **result) {
    kernel *k = malloc(sizeof *k);
    if (!k) return out_of_memory();
    *k = (kernel){{PLUGIN_API_VERSION, no_state, compute, release_state}, .pattern = *p};
    OrtStatus *status = NULL;
    for (int n = 0; n < p->input_count && !status; n++) {
        k->pattern.inputs[n] = NULL;
        if ((k->indices[n] = input_index(fused, p->inputs[n])) == MAX_NODE_VALUES)
            status = invalid("the fused node lacks the input %s", p->inputs[n]);
    }
    k->pattern.output = NULL;
    if (!status) status = add_fallback(k, graph, fused, r);
    if (status)
        free_compiled(&k->base);
    else
        *result = &k->base;
    return status;
}

void free_compiled(OrtNodeComputeInfo *compiled) {
    if (compiled) free_fallback(&((kernel *)compiled)->fallback);
    free(compiled);
}
