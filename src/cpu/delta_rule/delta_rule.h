/* The gated delta rule on the CPU. */
#ifndef BA_CPU_DELTA_RULE_H
#define BA_CPU_DELTA_RULE_H

#include "core/delta_rule.h"
#include "cpu/job.h"
#include "runtime/cpu.h"

/* Reads only the head sizes. */
size_t ba_delta_rule_workspace(const ba_delta_rule *p, ba_features allowed, int32_t threads);

/* `problem` is a ba_delta_rule, of which the plan keeps a copy. */
ba_job *ba_plan_delta_rule(const void *problem, ba_features allowed, int32_t threads,
                           void *workspace);

#endif
