/* The rows of one tile: which query token and head each is, and where it lies in a tensor. */
#ifndef BA_CPU_TILE_ROWS_H
#define BA_CPU_TILE_ROWS_H

#include "cpu/blocks/mask_summary.h"
#include "cpu/blocks/selection.h"
#include "cpu/blocks/tiling.h"
#include "cpu/kernels/kernel.h"

typedef struct ba_row {
    int32_t token; /* counted from the tile's first */
    int32_t head;  /* of the queries */
} ba_row;

/* A thread's arrays with one entry for each row of a tile. ba_step says what most of them hold. */
typedef struct ba_row_lists {
    ba_row *rows;
    ba_range *keys; /* by token: its range of visible indices in the current part of the band */
    char **mask_at, **dropout_mask_at;
    float *lo, *hi, *slopes, *position, *bias_scales;
    uint32_t *dropout_head, *dropout_position;
    /* Only with key_blocks. */
    uint32_t *blocks;     /* room for the tile's selection */
    float *gathered_mask; /* BA_MAX_BLOCK for each row */
    char **gathered_at;
    float *key_offsets; /* BA_MAX_BLOCK in all */
} ba_row_lists;

ba_row_lists ba_take_row_lists(ba_arena *arena, const ba_problem *p, int rows);

typedef struct ba_tile_rows {
    const ba_problem *p;
    const ba_sequence *seq;
    const ba_row_lists *lists;
    const ba_mask_summaries *mask_summaries;
    int64_t first_head;
    int heads;           /* KV heads */
    ba_tile_place place; /* of the real rows on each */
    int row_multiple, block_keys;
    /* Set by ba_list_rows. */
    ba_tile tile;
    int64_t first_token;
    int tokens;
    ba_selection selection; /* with key_blocks */
} ba_tile_rows;

/* Lists the token and head of each row, and the keys that they select. Each KV head is padded to a
 * multiple of `row_multiple` rows by repeating its last row. */
void ba_list_rows(ba_tile_rows *t, const ba_scoring *scoring);

/* The tile's rows in a (B, token, head, channel) tensor. Their addresses go to `at`. */
ba_rows ba_rows_in(const ba_tile_rows *t, const ba_view *tensor, char **at);

/* The same for a (B, head, token, key) tensor. */
ba_rows ba_rows_in_matrix(const ba_tile_rows *t, const ba_view *tensor, char **at);

/* Sets the addresses of the padding rows to NULL, so that nothing is stored for them. */
void ba_drop_padding(const ba_tile_rows *t, char **at);

/* A step with the fields that are the same for every block: mask rows, slopes and dropout. */
ba_step ba_first_step(const ba_tile_rows *t);

#endif
