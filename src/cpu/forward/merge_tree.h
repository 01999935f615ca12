/* The order in which split-KV partial results are merged.
 *
 * The keys are divided into splits at fixed indices, and each split has its own online softmax
 * state. The states are merged as the leaves of one fixed binary tree, in which the bits of a
 * split's number give its path. A task may take any subtree, so the work can be divided to suit the
 * threads without changing a bit of the result. Leaves arrive in order and are merged as early as
 * the tree allows, so only one state for each level is alive. */
#ifndef BA_CPU_MERGE_TREE_H
#define BA_CPU_MERGE_TREE_H

#include "cpu/blocks/selection.h"

#define BA_SPLIT_KEYS 512 /* or a kernel's long_split_keys, which is more */
#define BA_PART_SHIFT 32  /* each part of the band is a subtree of the root */

typedef struct ba_merge_tree {
    int depth;
    int64_t leaf[BA_PART_SHIFT];
    float *states[BA_PART_SHIFT];
} ba_merge_tree;

static inline int64_t ba_leaf(int part, int64_t split) {
    return (int64_t)part << BA_PART_SHIFT | split;
}

/* The most states that are alive at once in a cache of `kv_size` slots: one for each bit in the
 * count of splits, one for a run of splits that straddles a higher node, the sink part and the
 * newest. */
static inline int ba_merge_depth(int64_t kv_size) {
    int bits = 0;
    while (kv_size / BA_SPLIT_KEYS >> bits)
        bits++;
    return bits + 3;
}

/* Whether the two newest states meet lower in the tree than the newest and `leaf` do. */
static inline bool ba_merges_before(const ba_merge_tree *tree, int64_t leaf) {
    if (tree->depth < 2) return false;
    const int64_t newest = tree->leaf[tree->depth - 1];
    return (newest ^ tree->leaf[tree->depth - 2]) < (newest ^ leaf);
}

#define BA_NO_MORE_LEAVES INT64_MAX

#endif
