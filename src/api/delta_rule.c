/* The entry points of the gated delta rule. */
#include "cpu/delta_rule/delta_rule.h"
#include "api/checks/delta_args.h"
#include "api/plan.h"
#include "reference/reference.h"

static bandattn_status prepare(const bandattn_context *context,
                               const bandattn_delta_rule_args *args, ba_delta_rule *p,
                               ba_cpu_call *call, bandattn_error *error) {
    bandattn_context c;
    BA_TRY(ba_resolve_cpu_context(context, "the delta rule", &c, error));
    BA_TRY(ba_check_delta_rule(args, false, p, error));
    *call = (ba_cpu_call){.context = c,
                          .problem = p,
                          .plan = ba_plan_delta_rule,
                          .needed = ba_delta_rule_workspace(p, c.features, c.threads.count),
                          .size_query = "bandattn_delta_rule_workspace_size",
                          .workspace = args->workspace,
                          .workspace_size = args->workspace_size};
    return BANDATTN_OK;
}

bandattn_status bandattn_delta_rule(const bandattn_context *context,
                                    const bandattn_delta_rule_args *args, bandattn_error *error) {
    ba_delta_rule p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_run_call(&call, error);
}

bandattn_status bandattn_delta_rule_workspace_size(const bandattn_context *context,
                                                   const bandattn_delta_rule_args *args,
                                                   uint64_t *size, bandattn_error *error) {
    ba_delta_rule p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_report_workspace_size(call.needed, size, error);
}

bandattn_status bandattn_plan_delta_rule(const bandattn_context *context,
                                         const bandattn_delta_rule_args *args, bandattn_plan **plan,
                                         bandattn_error *error) {
    ba_delta_rule p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_plan_call(&call, plan, error);
}

bandattn_status bandattn_reference_delta_rule(const bandattn_delta_rule_args *args,
                                              bandattn_error *error) {
    ba_delta_rule p;
    BA_TRY(ba_check_delta_rule(args, true, &p, error));
    return ba_reference_status(ba_reference_delta_rule(&p), error);
}
