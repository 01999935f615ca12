/* A tile's rows, and its walk over the blocks of keys that they see. The forward and the backward
 * pass both go through here, so they cannot disagree about a key. */
#ifndef BA_CPU_WALK_H
#define BA_CPU_WALK_H

#include "cpu/kernels/kernel.h"
#include "runtime/arena.h"

typedef struct ba_row {
    int32_t token; /* counted from the tile's first */
    int32_t head;  /* of the queries */
} ba_row;

/* A thread's memory for a walk: an entry in each for every row of a tile. */
typedef struct ba_row_lists {
    ba_row *rows;
    ba_range *keys; /* by token: what it sees of the current part of the band */
    char **mask_at;
    float *lo, *hi, *slopes, *position;
    uint32_t *draw_head, *draw_position;
} ba_row_lists;

ba_row_lists ba_take_row_lists(ba_arena *arena, int rows);

typedef struct ba_walk {
    const ba_problem *p;
    const ba_sequence *seq;
    const ba_row_lists *lists;
    int64_t first_head, first_row;
    int heads, rows; /* KV heads, and the real rows on each */
    int row_step, block_keys;
    /* Set by ba_start_walk. */
    ba_tile tile;
    int64_t first_token;
    int tokens;
} ba_walk;

/* Names each row of the tile. Padding repeats a head's last row. */
void ba_start_walk(ba_walk *w, const ba_scoring *scoring);

/* The tile's rows in a (B, token, head, channel) tensor. */
ba_rows ba_rows_in(const ba_walk *w, const ba_view *t, char **at);

/* The same in a (B, head, token, key) tensor. */
ba_rows ba_rows_in_matrix(const ba_walk *w, const ba_view *t, char **at);

/* Takes the addresses from the rows that only pad. */
void ba_drop_padding(const ba_walk *w, char **at);

/* What all steps of the tile share, but for the kernel's memory. */
ba_step ba_first_step(const ba_walk *w);

/* What the tile sees of one part of the band. */
typedef struct ba_sight {
    ba_range any, all; /* seen by some token, and by every one */
} ba_sight;

/* Also leaves each token's own range in the lists. No key outside `allowed` counts. */
ba_sight ba_look_at(const ba_walk *w, int part, ba_range allowed);

typedef struct ba_block {
    int64_t start;
    int first, last; /* equal if there is no block */
    char *k[BA_MAX_BLOCK], *v[BA_MAX_BLOCK];
} ba_block;

/* Finds the first block with a key from position j on that some token sees. */
void ba_find_block(const ba_walk *w, const ba_sight *s, int64_t j, ba_block *b);

/* Points the step at a block, and has it prefetch the next. */
void ba_place_step(const ba_walk *w, const ba_sight *s, const ba_block *b, const ba_block *next,
                   ba_step *step);

#endif
