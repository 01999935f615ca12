/* One checked call of the indexer. */
#ifndef BA_CORE_INDEXER_H
#define BA_CORE_INDEXER_H

#include "core/problem.h"

typedef struct ba_indexer {
    /* Which keys a token sees, and where they lie, are as in attention with one query head on each
     * KV head. Only `q` has all heads, there are no values, and `out` is the optional scores. */
    ba_problem keys;
    int64_t group;           /* the heads whose products make one score */
    ba_view weights;         /* (B, token, H) */
    ba_view key_blocks;      /* (B, Hk, token, top), if they are wanted */
    int64_t top, score_keys; /* the last axes of the two outputs, or 0 */
} ba_indexer;

#endif
