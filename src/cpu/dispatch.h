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

/* A sequence with few rows, or few to each list of key_blocks, runs on the decode kernel, unless it
 * has dropout. From BA_FEW_ROWS on, that kernel wins only where reading many keys takes most of the
 * time. A matrix unit's prefill kernel rounds differently from it, and is the faster one from there
 * on. */
static inline bool ba_runs_on_decode(const ba_problem *p, const ba_kernels *kernels,
                                     const ba_sequence *seq) {
    enum { MANY_KEYS = 256 };
    const int64_t rows = ba_rows_per_list(p, seq->q_len);
    if (p->dropout.on) return false;
    if (!kernels->same_bits) return !p->invariant && rows < BA_FEW_ROWS;
    return rows < BA_FEW_ROWS ||
           (rows <= kernels->decode->tile_rows && seq->kv_len - seq->kv_start >= MANY_KEYS);
}

#endif
