/* The step of every prefill kernel. The including file defines, before it:
 *
 *   GROUP_ROWS                        the rows that it multiplies at once: one strip or more
 *   bias_of(step, strip)              room for the mask of a strip of the group
 *   stage(tile, step, k, v)           readies one head's keys and values
 *   turns_of(tile, keys)              how often `attend` calls prefetch_turn
 *   attend(tile, step, row, keys, p)  takes the group from `row` on over the keys
 */
#ifndef BA_CPU_STRIP_STEP_H
#define BA_CPU_STRIP_STEP_H

#include "cpu/kernels/strip.h"

/* Every head has the same ranges, so `row` is one of the first head's. */
INLINE key_span keys_of_group(const ba_tile *tile, const ba_step *step, int row) {
    return keys_in_band(step, row, min_int(GROUP_ROWS, tile->head_rows - row));
}

INLINE bool mask_lets_through(const ba_tile *tile, const ba_step *step, int row, key_span keys) {
    bool seen = false;
    for (int strip = 0; strip < GROUP_ROWS / STRIP_ROWS; strip++)
        seen |=
            load_bias(step, column_at(tile, row + strip * STRIP_ROWS), keys, bias_of(step, strip));
    return seen;
}

static void step_head(const ba_tile *tile, const ba_step *step, int head, prefetcher *ahead) {
    bool staged = false;
    for (int own = 0; own < tile->head_rows; own += GROUP_ROWS) {
        const int row = head * tile->head_rows + own;
        const key_span keys = keys_of_group(tile, step, own);
        if (keys.first >= keys.last) continue;
        if (step->mask.at && !mask_lets_through(tile, step, row, keys)) continue;
        if (!staged) {
            const ba_rows k = rows_of_head(&step->k, head), v = rows_of_head(&step->v, head);
            stage(tile, step, &k, &v);
            staged = true;
        }
        attend(tile, step, row, keys, ahead);
    }
}

static void step_strips(const ba_tile *tile, const ba_step *step) {
    int turns = 0;
    for (int row = 0; row < tile->head_rows; row += GROUP_ROWS) {
        const key_span keys = keys_of_group(tile, step, row);
        if (keys.first < keys.last) turns += turns_of(tile, keys);
    }
    for (int head = 0; head < tile->heads; head++) {
        /* After a head comes the next one, and after the last whatever the caller named. */
        const ba_rows k = rows_of_head(&step->k, head + 1), v = rows_of_head(&step->v, head + 1);
        const ba_ahead next[BA_AHEAD_LISTS] = {
            ba_ahead_of(&k, step->first, step->last, tile->dim),
            ba_ahead_of(&v, step->first, step->last, tile->v_dim)};
        prefetcher ahead = prefetcher_of(head + 1 < tile->heads ? next : step->ahead, turns);
        step_head(tile, step, head, &ahead);
    }
}

#endif
