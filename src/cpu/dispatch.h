/* Chooses the kernels for a CPU and a compute type. */
#ifndef BA_CPU_DISPATCH_H
#define BA_CPU_DISPATCH_H

#include "cpu/blocks/tiling.h"
#include "cpu/kernel_table.h"

/* The last row of the table that a call would use. `allowed` are the context's features. */
const ba_kernel_row *ba_last_row(ba_features allowed, int32_t compute);

/* The kernels of that row, and where it has none, of the rows before it. */
ba_kernels ba_choose_kernels(ba_features allowed, int32_t compute);

/* The same, with the decode kernel that suits the problem's cache. */
ba_kernels ba_choose_forward_kernels(ba_features allowed, const ba_problem *p);

/* Which of those a sequence runs on. That depends on its own problem alone. */
const ba_kernel *ba_kernel_for(const ba_problem *p, const ba_kernels *kernels,
                               const ba_sequence *seq);

#endif
