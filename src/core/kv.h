/* Where keys and values are stored. */
#ifndef BA_CORE_KV_H
#define BA_CORE_KV_H

#include "core/problem.h"

/* Head 0 of the key or value at position j, in `cache`, which is the problem's k or v. */
BA_INLINE char *ba_kv_at(const ba_view *cache, const ba_sequence *seq, int64_t j) {
    return ba_at(cache, seq->index, j - seq->kv_origin, 0, 0);
}

/* The same for `count` positions from j on. */
BA_INLINE void ba_kv_rows(const ba_view *cache, const ba_sequence *seq, int64_t j, int count,
                          char **rows) {
    char *first = ba_kv_at(cache, seq, j);
    const int64_t step = cache->stride[1];
    for (int i = 0; i < count; i++)
        rows[i] = first + i * step;
}

#endif
