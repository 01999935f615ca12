/* Running a checked call on the CPU, at once or as a plan, for every operator that has both. */
#ifndef BA_API_PLAN_H
#define BA_API_PLAN_H

#include "api/workspace.h"
#include "cpu/job.h"

typedef struct ba_cpu_call {
    bandattn_context context;
    const void *problem;
    ba_job *(*plan)(const void *problem, ba_features allowed, int32_t threads, void *workspace);
    size_t needed;
    const char *size_query; /* the function that reports `needed` */
    void *workspace;
    uint64_t workspace_size;
} ba_cpu_call;

/* ba_resolve_context for what only the CPU has, which `what` names. */
bandattn_status ba_resolve_cpu_context(const bandattn_context *given, const char *what,
                                       bandattn_context *context, bandattn_error *error);

bandattn_status ba_run_call(const ba_cpu_call *call, bandattn_error *error);
bandattn_status ba_plan_call(const ba_cpu_call *call, bandattn_plan **plan, bandattn_error *error);

#endif
