/* Checks that a paged or ring cache holds the keys that a call needs. */
#ifndef BA_API_CHECKS_CACHE_H
#define BA_API_CHECKS_CACHE_H

#include "api/checks/tensor.h"
#include "core/problem.h"

/* Requires that the table, if any, maps these positions, which lie in the cache, to real pages. */
bandattn_status ba_check_pages(const ba_cache *cache, const ba_sequence *seq, ba_range positions,
                               bandattn_error *error);

/* Requires that every key that a query of the sequence sees can be found. */
bandattn_status ba_check_visible_keys(const ba_problem *p, const ba_sequence *seq,
                                      bandattn_error *error);

#endif
