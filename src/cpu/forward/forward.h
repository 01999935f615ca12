/* The CPU back end's forward pass. */
#ifndef BA_CPU_FORWARD_H
#define BA_CPU_FORWARD_H

#include "core/problem.h"
#include "cpu/job.h"
#include "runtime/cpu.h"

/* Reads only the problem's sizes and `compute`. */
size_t ba_forward_workspace(const ba_problem *p, ba_features allowed, int32_t threads);

/* `problem` is a ba_problem, of which the plan keeps a copy. */
ba_job *ba_plan_forward(const void *problem, ba_features allowed, int32_t threads, void *workspace);

/* Makes `index` the next task that is taken, and the last. Tests use this to choose the order of
 * the tasks. Returns false if there is no such task. */
bool ba_select_task(ba_job *base, int64_t index);

#endif
