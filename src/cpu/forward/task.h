/* One task of the forward pass, and the memory that it uses. */
#ifndef BA_CPU_TASK_H
#define BA_CPU_TASK_H

#include <stdatomic.h>

#include "cpu/blocks/block_iterator.h"
#include "cpu/forward/plan.h"
#include "cpu/interrupt.h"

#define BA_NOT_ARRIVED (-1)

typedef struct ba_shared {
    const ba_problem *problem;
    ba_mask_summaries mask_summaries;
    int64_t state_floats; /* room for the state of any tile */
    float *partials;      /* the states that split-KV tasks leave */
    /* For the node of the merge tree before each partial: the outer end of the subtree that arrived
     * there first. */
    _Atomic int *arrived;
} ba_shared;

/* One thread's memory. */
typedef struct ba_worker {
    ba_row_lists lists;
    char **q_at, **out_at;
    char **next_at; /* in q, for the next task */
    bool *spoiled;  /* for each row: see redo_spoiled_rows */
    void *scratch;
    float *queries;
    float *states;      /* one for each level of the merge tree */
    ba_scoring scoring; /* worked out in the kernels' floating-point mode */
    ba_interrupt interrupt;
} ba_worker;

/* `next`, which may be NULL, is the worker's following task, whose queries this one prefetches. */
void ba_run_task(const ba_shared *shared, const ba_worker *worker, const ba_task *task,
                 const ba_task *next);

#endif
