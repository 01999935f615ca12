/* The entry points that take bandattn_args. */
#include "api/checks/args.h"
#include "api/context.h"
#include "api/workspace.h"
#include "cpu/forward/forward.h"
#include "reference/reference.h"
#include "runtime/spare_memory.h"

static size_t workspace_size(const bandattn_context *c, const ba_problem *p) {
    return c->device.kind ? ba_gpu_forward_workspace(p)
                          : ba_forward_workspace(p, c->features, c->threads.count);
}

bandattn_status bandattn_workspace_size(const bandattn_context *context, const bandattn_args *args,
                                        uint64_t *size, bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    return ba_report_workspace_size(workspace_size(&c, &call.problem), size, error);
}

bandattn_status bandattn_attention(const bandattn_context *context, const bandattn_args *args,
                                   bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    BA_TRY(ba_check_contents(&call, error));
    const size_t needed = workspace_size(&c, &call.problem);
    BA_TRY(ba_check_workspace(&call.args, needed, "bandattn_workspace_size", error));
    if (c.device.kind) return ba_gpu_forward(&c.device, &call.problem, call.args.workspace, error);

    void *workspace = call.args.workspace ? call.args.workspace : ba_borrow_memory(needed);
    if (!workspace) return ba_no_workspace(needed, error);
    const bool finished = ba_forward(&call.problem, c.features, &c.threads, workspace);
    if (!call.args.workspace) ba_return_memory(workspace);
    return finished ? BANDATTN_OK : BA_INTERRUPTED();
}

bandattn_status bandattn_plan_attention(const bandattn_context *context, const bandattn_args *args,
                                        bandattn_plan **plan, bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    if (c.device.kind)
        return BA_FAIL(
            BANDATTN_UNSUPPORTED,
            "the context's device is %s: a plan runs on CPU threads. Call bandattn_attention",
            ba_device_name(c.device.kind));
    if (!plan) return BA_BAD_VALUE("plan is NULL: it must point at where the result goes");
    BA_TRY(ba_check_sizes(args, BA_FOR_KERNELS, &call, error));
    BA_TRY(ba_check_contents(&call, error));
    if (!call.args.workspace)
        return BA_BAD_VALUE("workspace is NULL: a plan is kept there. Give as many bytes as "
                            "bandattn_workspace_size reports");
    BA_TRY(ba_check_workspace(&call.args, workspace_size(&c, &call.problem),
                              "bandattn_workspace_size", error));
    *plan = ba_plan_forward(&call.problem, c.features, c.threads.count, call.args.workspace);
    return BANDATTN_OK;
}

bandattn_status bandattn_run_plan(bandattn_plan *plan, int32_t thread, bandattn_error *error) {
    if (!plan) return BA_BAD_VALUE("plan is NULL: it must come from bandattn_plan_attention");
    if (thread < 0 || thread >= ba_forward_threads(plan))
        return BA_BAD_VALUE("thread is %d: it must be 0 to %d, below the context's num_threads",
                            thread, ba_forward_threads(plan) - 1);
    return ba_run_forward(plan, thread) ? BANDATTN_OK : BA_INTERRUPTED();
}

bandattn_status bandattn_check(const bandattn_context *context, const bandattn_args *args,
                               bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    return ba_check_contents(&call, error);
}

bandattn_status bandattn_reference(const bandattn_args *args, bandattn_error *error) {
    ba_call call;
    BA_TRY(ba_check_sizes(args, BA_FOR_REFERENCE, &call, error));
    BA_TRY(ba_check_contents(&call, error));
    return ba_reference_status(ba_reference_attention(&call.problem), error);
}

bandattn_status bandattn_weights(const bandattn_args *args, int32_t kind,
                                 const bandattn_tensor *weights, bandattn_error *error) {
    ba_call call;
    BA_TRY(ba_check_sizes(args, BA_FOR_WEIGHTS, &call, error));
    if (kind != BANDATTN_PROBABILITIES && kind != BANDATTN_SCORES)
        return BA_BAD_VALUE("kind is %d: it must be BANDATTN_PROBABILITIES or BANDATTN_SCORES",
                            kind);
    if (!weights) return BA_BAD_VALUE("weights is NULL: it is required");
    call.args.out = *weights;
    BA_TRY(ba_check_contents(&call, error));
    return ba_reference_status(
        ba_reference_weights(&call.problem, kind, weights->shape[weights->rank - 1]), error);
}
