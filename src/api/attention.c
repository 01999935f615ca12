/* The entry points that take bandattn_args. */
#include "api/checks/args.h"
#include "api/plan.h"
#include "cpu/forward/forward.h"
#include "reference/reference.h"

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

static ba_cpu_call on_cpu(const bandattn_context *c, const ba_call *call) {
    return (ba_cpu_call){.context = *c,
                         .problem = &call->problem,
                         .plan = ba_plan_forward,
                         .needed = workspace_size(c, &call->problem),
                         .size_query = "bandattn_workspace_size",
                         .workspace = call->args.workspace,
                         .workspace_size = call->args.workspace_size};
}

bandattn_status bandattn_attention(const bandattn_context *context, const bandattn_args *args,
                                   bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_check_sizes(args, ba_purpose_on(&c), &call, error));
    BA_TRY(ba_check_contents(&call, error));
    if (!c.device.kind) {
        const ba_cpu_call checked = on_cpu(&c, &call);
        return ba_run_call(&checked, error);
    }
    BA_TRY(ba_check_workspace(call.args.workspace, call.args.workspace_size,
                              workspace_size(&c, &call.problem), "bandattn_workspace_size", error));
    return ba_gpu_forward(&c.device, &call.problem, call.args.workspace, error);
}

bandattn_status bandattn_plan_attention(const bandattn_context *context, const bandattn_args *args,
                                        bandattn_plan **plan, bandattn_error *error) {
    bandattn_context c;
    ba_call call;
    BA_TRY(ba_resolve_cpu_context(context, "a plan", &c, error));
    BA_TRY(ba_check_sizes(args, BA_FOR_KERNELS, &call, error));
    BA_TRY(ba_check_contents(&call, error));
    const ba_cpu_call checked = on_cpu(&c, &call);
    return ba_plan_call(&checked, plan, error);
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
