/* Cuts a problem into independent tasks of similar cost. */
#ifndef BA_CPU_PLAN_H
#define BA_CPU_PLAN_H

#include "cpu/dispatch.h"

/* Subtrees of splits in one part of the band: `count` of them, from subtree number `first` on. */
typedef struct ba_pieces {
    int64_t first;
    int count;
} ba_pieces;

/* The tasks of one sequence: for each group of KV heads, each tile, each piece of the keys. */
typedef struct ba_sequence_plan {
    ba_sequence seq;
    const ba_kernel *kernel;
    double cost, task_cost; /* in multiply-adds */
    int64_t tiles, head_groups;
    int tile_rows, task_heads;
    int level; /* a piece has 2^level splits */
    ba_pieces pieces[BA_PARTS];
    int piece_count; /* 1: a task takes all keys, and `level` and `pieces` mean nothing */
    int first_slot;  /* where the pieces leave their results */
    int64_t first_task, tasks;
} ba_sequence_plan;

typedef struct ba_plan {
    ba_sequence_plan *sequences; /* those with the dearest tasks first */
    int64_t tasks;
    int slots;
    int32_t workers;
} ba_plan;

typedef struct ba_task {
    const ba_sequence_plan *plan;
    bool padding; /* it only clears the rows past q_len */
    int64_t first_head, first_row;
    int heads, rows;
    int piece;
    int first_slot;          /* of its tile's pieces */
    ba_range keys[BA_PARTS]; /* it takes no others */
} ba_task;

/* Bounds on what any task holds. They depend on sizes alone and grow with them. */
typedef struct ba_plan_limits {
    int rows;  /* over all its heads, with padding; a multiple of BA_ROW_PAD */
    int slots; /* for the whole call */
} ba_plan_limits;

ba_plan_limits ba_limits_of(const ba_problem *p, const ba_kernels *kernels, int32_t threads);

/* `sequences` has room for ba_sequence_count. */
ba_plan ba_make_plan(const ba_problem *p, const ba_kernels *kernels, int32_t threads,
                     ba_sequence_plan *sequences);

/* Task `index` of the sequence's own. */
ba_task ba_task_of(const ba_problem *p, const ba_sequence_plan *plan, int64_t index);

/* The first leaf of a piece, in the fold tree. */
int64_t ba_piece_leaf(const ba_sequence_plan *plan, int piece);

#endif
