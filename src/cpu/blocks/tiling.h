/* How the rows on a KV head are cut into tiles.
 *
 * Rows are counted token by token, with the heads of a GQA group together. All rows of a tile share
 * one list of key_blocks, so the rows of each list are cut on their own. Where each query head has
 * its own lists, the members of the group are tiled one after another, each as a group of one. */
#ifndef BA_CPU_TILING_H
#define BA_CPU_TILING_H

#include "core/problem.h"

/* Row n of the tile is token (first_row + n) / g, and member first_member + (first_row + n) % g of
 * the GQA group, where g is ba_tile_group. */
typedef struct ba_tile_place {
    int64_t first_row, first_member;
    int rows;
} ba_tile_place;

/* `rows` of a tile's rows, from row n on. */
static inline ba_tile_place ba_part_of_tile(ba_tile_place tile, int n, int rows) {
    return (ba_tile_place){tile.first_row + n, tile.first_member, rows};
}

/* The rows of a token in a tile. */
static inline int64_t ba_tile_group(const ba_problem *p) {
    return p->key_blocks.given ? ba_min(p->key_blocks.heads, p->group) : p->group;
}

/* The most rows that share a list, among so many tokens. Without key_blocks, that is all of them.
 */
static inline int64_t ba_rows_per_list(const ba_problem *p, int64_t tokens) {
    return (p->key_blocks.given ? ba_min(tokens, p->key_blocks.queries) : tokens) *
           ba_tile_group(p);
}

/* The first token that shares token i's list. */
static inline int64_t ba_first_of_list(const ba_problem *p, int64_t i) {
    return p->key_blocks.given ? i - i % p->key_blocks.queries : 0;
}

/* The tiles of at most `tile_rows` rows that cover tokens > 0 tokens on a KV head. */
static inline int64_t ba_tile_count(const ba_problem *p, int64_t tokens, int tile_rows) {
    const int64_t group = ba_tile_group(p), rows = tokens * group,
                  shared = ba_rows_per_list(p, tokens);
    return (rows / shared * ba_ceil_div(shared, tile_rows) +
            ba_ceil_div(rows % shared, tile_rows)) *
           (p->group / group);
}

static inline ba_tile_place ba_tile_at(const ba_problem *p, int64_t tokens, int tile_rows,
                                       int64_t tile) {
    const int64_t group = ba_tile_group(p), members = p->group / group;
    const int64_t shared = ba_rows_per_list(p, tokens), tiles = ba_ceil_div(shared, tile_rows);
    const int64_t list = tile / members / tiles;
    const int64_t first = list * shared + tile / members % tiles * tile_rows;
    const int64_t end = ba_min((list + 1) * shared, tokens * group);
    return (ba_tile_place){first, tile % members, (int)ba_min(tile_rows, end - first)};
}

#endif
