#include "api/plan.h"

#include "runtime/spare_memory.h"

bandattn_status ba_resolve_cpu_context(const bandattn_context *given, const char *what,
                                       bandattn_context *context, bandattn_error *error) {
    BA_TRY(ba_resolve_context(given, context, error));
    if (!context->device.kind) return BANDATTN_OK;
    return BA_FAIL(BANDATTN_UNSUPPORTED, "the context's device is %s: %s runs only on the CPU",
                   ba_device_name(context->device.kind), what);
}

static bandattn_status check_workspace(const ba_cpu_call *call, bandattn_error *error) {
    return ba_check_workspace(call->workspace, call->workspace_size, call->needed, call->size_query,
                              error);
}

static ba_job *plan_in(const ba_cpu_call *call, void *workspace) {
    return call->plan(call->problem, call->context.features, call->context.threads.count,
                      workspace);
}

bandattn_status ba_run_call(const ba_cpu_call *call, bandattn_error *error) {
    BA_TRY(check_workspace(call, error));
    void *workspace = call->workspace ? call->workspace : ba_borrow_memory(call->needed);
    if (!workspace) return ba_no_workspace(call->needed, error);
    const bool finished = ba_run_job(plan_in(call, workspace), &call->context.threads);
    if (!call->workspace) ba_return_memory(workspace);
    return finished ? BANDATTN_OK : BA_INTERRUPTED();
}

bandattn_status ba_plan_call(const ba_cpu_call *call, bandattn_plan **plan, bandattn_error *error) {
    if (!plan) return BA_BAD_VALUE("plan is NULL: it must point at where the result goes");
    if (!call->workspace)
        return BA_BAD_VALUE(
            "workspace is NULL: a plan is kept there. Give as many bytes as %s reports",
            call->size_query);
    BA_TRY(check_workspace(call, error));
    *plan = plan_in(call, call->workspace);
    return BANDATTN_OK;
}

bandattn_status bandattn_run_plan(bandattn_plan *plan, int32_t thread, bandattn_error *error) {
    if (!plan)
        return BA_BAD_VALUE("plan is NULL: it must come from bandattn_plan_attention or its like");
    if (thread < 0 || thread >= plan->threads)
        return BA_BAD_VALUE("thread is %d: it must be 0 to %d, below the context's num_threads",
                            thread, plan->threads - 1);
    return ba_work_on_job(plan, thread) ? BANDATTN_OK : BA_INTERRUPTED();
}
