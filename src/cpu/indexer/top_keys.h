/* Keeps the best keys of a row as they come, in memory that does not grow with their number.
 *
 * Keys come in the order of their positions, and stay in it. So ties go to the earlier key without
 * a comparison of positions, and the result needs no sorting. */
#ifndef BA_CPU_TOP_KEYS_H
#define BA_CPU_TOP_KEYS_H

#include "core/base.h"

typedef struct ba_candidate {
    uint32_t rank; /* the score's bits, in an order in which larger is better */
    uint32_t position;
} ba_candidate;

typedef struct ba_top_keys {
    ba_candidate *kept;
    int64_t count, top;
    uint32_t to_beat; /* a later key needs a higher rank than this */
} ba_top_keys;

/* The candidates that a list needs room for, if at most `batch` come at a time. */
static inline int64_t ba_top_keys_room(int64_t top, int64_t batch) { return 2 * top + batch; }

ba_top_keys ba_no_keys(ba_candidate *room, int64_t top);

/* The keys at `count` positions from `first` on. One whose score is -inf is never kept. */
void ba_offer_scores(ba_top_keys *list, const float *scores, int64_t first, int count);

/* The result of another list over later keys. */
void ba_offer_candidates(ba_top_keys *list, const ba_candidate *candidates, int64_t count);

/* Leaves only the best `top`. */
void ba_keep_top(ba_top_keys *list);

#endif
