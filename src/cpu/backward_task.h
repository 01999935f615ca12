/* One tile of the backward pass.
 *
 * A tile owns its rows of dQ. The tiles on one KV head of a sequence form a chain, the latest rows
 * first, and add to each key's dK and dV in that order, so no bit depends on the threads. Tiles
 * that run at once follow each other through the keys, a block apart. */
#ifndef BA_CPU_BACKWARD_TASK_H
#define BA_CPU_BACKWARD_TASK_H

#include <stdatomic.h>

#include "core/gradients.h"
#include "cpu/kernels/backward_kernel.h"
#include "cpu/walk.h"

/* A tile's progress: it and those before it are done with the keys before this position. */
typedef _Atomic int64_t ba_progress;
#define BA_FINISHED INT64_MAX

typedef struct ba_chain {
    const ba_sequence *seq;
    int64_t head, tiles;
    /* The decode kernel rounds its scores otherwise than the backward kernel. With its LSE and its
     * output's delta, a row of dS would not sum to zero, and dQ would gain a multiple of the mean
     * key. So the softmax and delta of such a sequence are computed again. */
    bool recomputes;
    _Atomic int64_t drawn;   /* how many tiles have been taken */
    ba_progress *progress;   /* per tile */
    struct ba_chain *before; /* one that adds to the same d_mask, and must finish first */
    float *key_sums;         /* set before the first tile runs */
    double *sink_sums;       /* per query head of the group */
} ba_chain;

/* The room in `key_sums`: the sequence's slots and a margin on either side, times the channels. */
static inline int64_t ba_summed_keys(int64_t slots) { return slots + (int64_t)2 * BA_KEY_PAD; }

static inline int64_t ba_summed_channels(const ba_problem *p) {
    return ba_round_up(p->dim, BA_CHANNEL_PAD) + ba_round_up(p->v_dim, BA_CHANNEL_PAD);
}

/* One thread's view of the call, and its memory: but for `scratch`, an entry per row of a tile. */
typedef struct ba_backward_worker {
    const ba_problem *p;
    const ba_gradients *g;
    const ba_backward_kernel *kernel;
    ba_scoring scoring;
    ba_row_lists lists;
    char **q_at, **d_out_at, **other_at;
    float *pivot, *shift, *delta, *max, *sum;
    double *sink_share;
    void *scratch;
} ba_backward_worker;

void ba_run_backward_tile(const ba_backward_worker *w, const ba_chain *chain, int64_t tile);

#endif
