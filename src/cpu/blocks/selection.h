/* The keys that one list of key_blocks selects.
 *
 * A key's *index* is its place among the selected keys, in the order of their positions. Without
 * key_blocks the index is the position. The band's ranges of positions are also ranges of indices,
 * so blocks, splits and the kernels count in indices, and selected keys fill a block as neighbours
 * do. No index depends on a later block, or on the order of the list. */
#ifndef BA_CPU_SELECTION_H
#define BA_CPU_SELECTION_H

#include "core/problem.h"

typedef struct ba_selection {
    const uint32_t *blocks; /* rising, and without repeats */
    int64_t count, block_keys;
} ba_selection;

/* The selection of query i < q_len and query head h. `room` holds twice a list's entries. */
ba_selection ba_select(const ba_key_blocks *k, const ba_sequence *seq, int64_t i, int64_t h,
                       uint32_t *room);

/* The indices of the selected keys in a range of positions. */
ba_range ba_indices_in(const ba_selection *s, ba_range positions);

/* Writes the position of each of some indices, which must be selected. */
void ba_list_positions(const ba_selection *s, ba_range indices, uint32_t *positions);

/* The index from which blocks and splits are counted. */
static inline int64_t ba_first_index(const ba_problem *p, const ba_sequence *seq) {
    return p->key_blocks.given ? 0 : seq->kv_start;
}

#endif
