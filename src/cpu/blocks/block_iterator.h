/* The block iterator: visits, in order, the blocks of keys that some row of a tile sees. The
 * forward and the backward pass both go through here, so they cannot disagree about a key.
 *
 *     ba_begin_blocks(&it, &rows, part, allowed);
 *     while (ba_next_block(&it, &step))
 *         kernel->step(&rows.tile, &step);
 *
 * The band, key_range and the dense mask together make each block one of three kinds:
 *
 *   skipped   no row sees any key of it; it is not visited
 *   full      every row sees every key, without a bias; the kernel does no mask work
 *   partial   the step has each row's range of keys, and the mask too if ranges cannot express it
 *
 * A key that no row of the tile sees is never read, even in the middle of a partial block. Keys are
 * counted by their indices, as in selection.h, so with key_blocks a block holds only selected keys.
 */
#ifndef BA_CPU_BLOCK_ITERATOR_H
#define BA_CPU_BLOCK_ITERATOR_H

#include "cpu/blocks/tile_rows.h"

typedef struct ba_block {
    int64_t start;  /* the index of its key 0 */
    int begin, end; /* the keys to visit; equal if there is no block */
    bool masked;    /* the kernel must apply the dense mask */
    bool has_holes; /* no row sees some of those keys: those that `visible` lacks */
    uint64_t visible[BA_MAX_BLOCK / BA_WORD_BITS];
    const uint32_t *positions; /* NULL without key_blocks, and else `listed` */
    uint32_t listed[BA_MAX_BLOCK];
    char *k[BA_MAX_BLOCK], *v[BA_MAX_BLOCK];
    char *k_scale[BA_MAX_BLOCK], *v_scale[BA_MAX_BLOCK]; /* listed only if the cache has them */
} ba_block;

static inline int64_t ba_position_of(const ba_block *b, int key) {
    return b->positions ? b->positions[key] : b->start + key;
}

/* Whether any row sees a key from `begin` to `end`. */
static inline bool ba_is_visible(const ba_block *b, int key) {
    return !b->has_holes || b->visible[key / BA_WORD_BITS] >> key % BA_WORD_BITS & 1;
}

typedef struct ba_block_iterator {
    const ba_tile_rows *rows;
    ba_range any, all;           /* the union and the intersection of the tokens' visible ranges */
    bool gaps;                   /* some keys inside `any` may be in no token's range */
    uint64_t visible, irregular; /* segments, as in ba_mask_summary, over all tokens */
    ba_block *block, *next;      /* it finds each block one step early, for the prefetch */
    ba_block storage[2];
} ba_block_iterator;

/* Starts on one part of the band. Indices outside `allowed` count as hidden. */
void ba_begin_blocks(ba_block_iterator *it, const ba_tile_rows *rows, int part, ba_range allowed);

/* Moves on and points `step` at the new block. Returns false if there is none. */
bool ba_next_block(ba_block_iterator *it, ba_step *step);

#endif
