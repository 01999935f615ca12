#ifndef BA_CPU_TASK_H
#define BA_CPU_TASK_H

#include <stdatomic.h>

#include "cpu/plan.h"

typedef struct ba_shared {
    const ba_problem *problem;
    ba_scoring scoring;
    int64_t state_floats; /* room for the states of all heads of a task */
    float *slots;         /* the states that pieces leave */
    _Atomic int *arrived; /* at a tile's first slot: how many of its pieces are done */
} ba_shared;

/* One thread's memory. The first six have an entry for each row of a task. */
typedef struct ba_worker {
    ba_range *keys;
    char **row_at; /* of q, then of the mask, then of out */
    float *lo, *hi, *slopes, *position;
    void *scratch;
    float *queries;
    float *states; /* one for each level of the fold tree */
} ba_worker;

void ba_run_task(const ba_shared *shared, const ba_worker *worker, const ba_task *task);

#endif
