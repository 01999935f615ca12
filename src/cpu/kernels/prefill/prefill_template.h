/* Template: the step of the prefill kernels on vector registers. It goes through the tile in
 * strips, skips those that see no key of the block, and paces the prefetch.
 *
 * Parameters. After the include, the including file defines the four functions declared below. */
#ifndef BA_CPU_PREFILL_TEMPLATE_H
#define BA_CPU_PREFILL_TEMPLATE_H

#include "cpu/kernels/common/strip.h"

/* Packs one head's keys and values of the step into the scratch memory. */
INLINE void pack_kv(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v);

/* Takes the strip that starts at `row` over the keys: Q K^T, the online softmax, and P V. */
INLINE void attend(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                   prefetcher *ahead);

/* How often `attend` calls prefetch_some. */
INLINE int prefetch_calls(const ba_tile *tile, index_range keys);

/* The scratch memory for a strip's mask. */
INLINE float *bias_of(const ba_step *step);

/* Every head has the same ranges, so `row` is one of the first head's. */
INLINE index_range keys_of_strip(const ba_tile *tile, const ba_step *step, int row) {
    return keys_in_band(step, row, min_int(STRIP_ROWS, tile->head_rows - row));
}

static void with_isa(step_head)(const ba_tile *tile, const ba_step *step, int head,
                                prefetcher *ahead) {
    bool packed = false;
    for (int own = 0; own < tile->head_rows; own += STRIP_ROWS) {
        const int row = head * tile->head_rows + own;
        const index_range keys = keys_of_strip(tile, step, own);
        if (keys.begin >= keys.end) continue;
        if (step->mask.at && !with_isa(load_bias)(step, column_at(tile, row), keys, bias_of(step)))
            continue;
        if (!packed) {
            const ba_rows k = rows_of_head(&step->k, head), v = rows_of_head(&step->v, head);
            pack_kv(tile, step, &k, &v);
            packed = true;
        }
        attend(tile, step, row, keys, ahead);
    }
}

static void with_isa(prefill_step)(const ba_tile *tile, const ba_step *step) {
    int calls = 0;
    for (int row = 0; row < tile->head_rows; row += STRIP_ROWS) {
        const index_range keys = keys_of_strip(tile, step, row);
        if (keys.begin < keys.end) calls += prefetch_calls(tile, keys);
    }
    for (int head = 0; head < tile->heads; head++) {
        ba_prefetch_list lists[BA_PREFETCH_LISTS];
        prefetcher ahead = prefetcher_on_head(tile, step, head, calls, lists);
        with_isa(step_head)(tile, step, head, &ahead);
    }
}

#endif
