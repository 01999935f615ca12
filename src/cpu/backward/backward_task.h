/* One tile of the backward pass.
 *
 * A tile owns its rows of dQ, but all tiles on a KV head add to the same dK and dV. Those tiles
 * form a chain, from the last rows to the first, and add to each key in that order, so no bit
 * depends on the threads. Tiles that run at once form a pipeline over the keys, a block apart. */
#ifndef BA_CPU_BACKWARD_TASK_H
#define BA_CPU_BACKWARD_TASK_H

#include <stdatomic.h>

#include "core/gradients.h"
#include "cpu/blocks/block_iterator.h"
#include "cpu/interrupt.h"
#include "cpu/kernels/backward_kernel.h"

/* A tile's progress: it and those before it are done with the keys before this position. */
typedef _Atomic int64_t ba_progress;
#define BA_FINISHED INT64_MAX

typedef struct ba_chain {
    const ba_sequence *seq;
    int64_t head, tiles;
    _Atomic int64_t taken;   /* how many tiles have been taken */
    ba_progress *progress;   /* per tile */
    struct ba_chain *before; /* one that adds to the same d_mask, and must finish first */
    float *kv_acc;           /* accumulators for dK and dV; set before the first tile runs */
    double *sink_acc;        /* per query head of the group */
} ba_chain;

/* The size of `kv_acc` is the product of these two: the sequence's keys with padding on either
 * side, and the channels of K and V. */
static inline int64_t ba_acc_keys(int64_t slots) { return slots + (int64_t)2 * BA_KEY_PAD; }

static inline int64_t ba_acc_channels(const ba_problem *p) {
    return ba_round_up(p->dim, BA_CHANNEL_PAD) + ba_round_up(p->v_dim, BA_CHANNEL_PAD);
}

/* One thread's view of the call, and its memory. Each array has an entry for each row of a tile. */
typedef struct ba_backward_worker {
    const ba_problem *p;
    const ba_gradients *g;
    const ba_backward_kernel *kernel;
    const ba_mask_summaries *mask_summaries;
    ba_scoring scoring;
    ba_interrupt interrupt;
    ba_row_lists lists;
    char **q_at, **d_out_at, **other_at;
    float *max, *shift, *delta;
    float *running_max, *running_sum; /* of a softmax that is recomputed */
    double *sink_share;
    bool *spoiled;
    void *scratch;
} ba_backward_worker;

void ba_run_backward_tile(const ba_backward_worker *w, const ba_chain *chain, int64_t tile);

#endif
