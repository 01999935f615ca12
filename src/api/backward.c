/* The entry points for gradients. */
#include <stdlib.h>

#include "api/checks/gradients.h"
#include "api/context.h"
#include "api/workspace.h"
#include "cpu/backward/backward.h"
#include "reference/reference.h"

static size_t workspace_size(const bandattn_context *c, const ba_problem *p) {
    return c->device.kind ? ba_gpu_backward_workspace(p)
                          : ba_backward_workspace(p, c->features, c->threads.count);
}

bandattn_status bandattn_backward_workspace_size(const bandattn_context *context,
                                                 const bandattn_args *args, uint64_t *size,
                                                 bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    BA_TRY(ba_check_differentiable(&call, error));
    return ba_report_workspace_size(workspace_size(&c, &call.problem), size, error);
}

bandattn_status bandattn_backward(const bandattn_context *context, const bandattn_args *args,
                                  const bandattn_gradients *gradients, bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    ba_gradients g;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    BA_TRY(ba_check_contents(&call, error));
    BA_TRY(ba_check_gradients(&call, gradients, &g, error));
    const size_t needed = workspace_size(&c, &call.problem);
    BA_TRY(ba_check_workspace(call.args.workspace, call.args.workspace_size, needed,
                              "bandattn_backward_workspace_size", error));
    if (c.device.kind)
        return ba_gpu_backward(&c.device, &call.problem, &g, call.args.workspace, error);

    /* This workspace grows with the lengths, so it is not kept as the forward pass's is. */
    void *workspace = call.args.workspace ? call.args.workspace : malloc(needed);
    if (!workspace) return ba_no_workspace(needed, error);
    const bool finished = ba_backward(&call.problem, &g, c.features, &c.threads, workspace);
    if (!call.args.workspace) free(workspace);
    return finished ? BANDATTN_OK : BA_INTERRUPTED();
}

bandattn_status bandattn_reference_backward(const bandattn_args *args,
                                            const bandattn_gradients *gradients,
                                            bandattn_error *error) {
    ba_call call;
    ba_gradients g;
    BA_TRY(ba_check_sizes(args, BA_FOR_REFERENCE, &call, error));
    BA_TRY(ba_check_contents(&call, error));
    BA_TRY(ba_check_gradients(&call, gradients, &g, error));
    return ba_reference_status(ba_reference_backward(&call.problem, &g), error);
}
