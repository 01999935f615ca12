/* One task of the indexer: a tile of tokens on one KV head, over all of their keys or a split. */
#ifndef BA_CPU_INDEXER_TASK_H
#define BA_CPU_INDEXER_TASK_H

#include "core/indexer.h"
#include "cpu/blocks/tile_rows.h"
#include "cpu/indexer/top_keys.h"
#include "cpu/interrupt.h"
#include "cpu/kernels/indexer/indexer_kernel.h"

/* What the workers of a call share. */
typedef struct ba_indexer_shared {
    ba_indexer problem;
    const ba_indexer_kernel *kernel;
    const ba_converter *convert;
    ba_mask_summaries mask_summaries;
    int tile_tokens;
    int64_t top; /* the most keys that a list can have */
    /* A split leaves a list for each of its tokens, and counts itself at its tile's first. */
    ba_top_keys *partial_lists;
    ba_candidate *partial_room;
    _Atomic int64_t *arrived;
} ba_indexer_shared;

typedef struct ba_indexer_worker {
    ba_row_lists rows;
    ba_indexer_operands operands;
    void *scratch;
    ba_top_keys *lists;
    ba_candidate *room;
    ba_interrupt interrupt;
} ba_indexer_worker;

typedef struct ba_indexer_task {
    const ba_sequence *seq;
    int64_t head, first_token;
    int64_t split, splits;
    int64_t first_partial; /* of its tile */
} ba_indexer_task;

ba_indexer_worker ba_take_indexer_worker(const ba_indexer_shared *shared, ba_arena *arena);

void ba_run_indexer_task(const ba_indexer_shared *shared, const ba_indexer_worker *w,
                         const ba_indexer_task *task);

/* Covers what the queries begin <= i < end see. */
static inline ba_range ba_indexer_span(const ba_problem *p, const ba_sequence *seq, int64_t begin,
                                       int64_t end) {
    return ba_range_union(ba_band_span(&p->band, seq, BA_SINK_PART, begin, end),
                          ba_band_span(&p->band, seq, BA_MAIN_PART, begin, end));
}

#endif
