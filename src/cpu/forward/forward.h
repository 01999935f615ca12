/* The CPU back end's forward pass. */
#ifndef BA_CPU_FORWARD_H
#define BA_CPU_FORWARD_H

#include "core/problem.h"
#include "runtime/cpu.h"
#include "runtime/threads.h"

/* Reads only the problem's sizes and `compute`. */
size_t ba_forward_workspace(const ba_problem *p, ba_features allowed, int32_t threads);

/* Plans the call, and runs it on `threads`. Returns false if it was interrupted. */
bool ba_forward(const ba_problem *p, ba_features allowed, const ba_threads *threads,
                void *workspace);

/* The same in two steps. The plan lies in the workspace, and has its own copy of the problem. */
bandattn_plan *ba_plan_forward(const ba_problem *p, ba_features allowed, int32_t threads,
                               void *workspace);

/* Takes tasks until none is left, with the memory of worker `thread`. It returns the same. */
bool ba_run_forward(bandattn_plan *j, int32_t thread);

int32_t ba_forward_threads(const bandattn_plan *j);

/* Makes `index` the next task that is taken, and the last. Tests use this to choose the order of
 * the tasks. Returns false if there is no such task. */
bool ba_select_task(bandattn_plan *j, int64_t index);

#endif
