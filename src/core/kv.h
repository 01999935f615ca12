/* Where keys and values are stored. */
#ifndef BA_CORE_KV_H
#define BA_CORE_KV_H

#include "core/problem.h"

/* Head 0 of the key or value at position j, in `cache`, which is the problem's k or v. */
BA_INLINE char *ba_kv_at(const ba_view *cache, const ba_sequence *seq, int64_t j) {
    return ba_at(cache, seq->index, j - seq->kv_origin, 0, 0);
}

#endif
