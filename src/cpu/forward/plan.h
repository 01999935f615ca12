/* The forward planner: divides a problem into independent tasks of similar cost.
 *
 * A task is one tile of rows over some keys. An expensive tile is also divided along the keys
 * (split-KV), so that several threads can share it. Each of its tasks then takes one run of splits
 * and leaves a partial result, and the tasks merge those in pairs as they finish. */
#ifndef BA_CPU_PLAN_H
#define BA_CPU_PLAN_H

#include "cpu/blocks/mask_summary.h"
#include "cpu/blocks/selection.h"
#include "cpu/dispatch.h"

/* The runs of splits in one part of the band: `count` of them, from run number `first` on. A run is
 * a subtree of the merge tree. */
typedef struct ba_split_runs {
    int64_t first;
    int count;
} ba_split_runs;

/* The tasks of one sequence: one for each set of KV heads, each tile and each run of splits. */
typedef struct ba_sequence_plan {
    ba_sequence seq;
    const ba_kernel *kernel;
    ba_range mask_span;     /* the mask hides every key outside it */
    int64_t most_keys;      /* that the mask or a list of key_blocks leaves visible */
    double cost, task_cost; /* in multiply-adds */
    int64_t tiles, head_sets;
    int tile_rows, task_heads;
    int split_keys;
    int level; /* a run has 2^level splits */
    ba_split_runs runs[BA_PARTS];
    int run_count;     /* 1: a task takes all keys, and `level` and `runs` mean nothing */
    int first_partial; /* the index of its first partial result */
    int64_t first_task, tasks;
} ba_sequence_plan;

typedef struct ba_plan {
    ba_sequence_plan *sequences; /* those with the most expensive tasks first */
    int64_t tasks;
    int partials;
    int32_t workers;
} ba_plan;

typedef struct ba_task {
    const ba_sequence_plan *plan;
    bool padding; /* it only clears the rows past q_len */
    int64_t first_head;
    int heads;
    ba_tile_place place;
    int run;
    int first_partial;       /* of its tile */
    ba_range keys[BA_PARTS]; /* the indices that it takes */
} ba_task;

/* Bounds on what any task holds. They depend on sizes alone and grow with them. */
typedef struct ba_plan_limits {
    int rows;     /* over all its heads, with padding; a multiple of BA_ROW_PAD */
    int partials; /* partial results in the whole call */
} ba_plan_limits;

ba_plan_limits ba_limits_of(const ba_problem *p, const ba_kernels *kernels, int32_t threads);

/* `sequences` has room for ba_sequence_count. */
ba_plan ba_make_plan(const ba_problem *p, const ba_kernels *kernels, int32_t threads,
                     const ba_mask_summaries *mask_summaries, ba_sequence_plan *sequences);

/* A task, by its index within the sequence. */
ba_task ba_task_of(const ba_problem *p, const ba_sequence_plan *plan, int64_t index);

static inline int64_t ba_split_of(const ba_problem *p, const ba_sequence_plan *plan,
                                  int64_t index) {
    return (index - ba_first_index(p, &plan->seq)) / plan->split_keys;
}

/* The first leaf of a run of splits in the merge tree. */
int64_t ba_run_leaf(const ba_sequence_plan *plan, int run);

#endif
