/* The table between the loop nest and the micro-kernels.
 *
 * A row is one (token, head) pair, so the heads of a group share each key that is loaded. A tile
 * is a run of rows on one KV head, and a step takes a tile over one block of keys. A kernel neither
 * allocates nor starts threads, and knows nothing of positions, pages or alignments. */
#ifndef BA_CPU_KERNEL_H
#define BA_CPU_KERNEL_H

#include "core/scoring.h"

#define BA_MAX_BLOCK 256
#define BA_ROW_PAD 32     /* arrays with an entry per row repeat the last row up to a multiple */
#define BA_CHANNEL_PAD 32 /* packed queries and outputs have room for a multiple */

/* Element e of row i is at at[i] + offset + e * step. */
typedef struct ba_rows {
    char *const *at;
    ptrdiff_t offset, step;
    int32_t dtype;
} ba_rows;

typedef struct ba_tile {
    int rows, dim, v_dim;
    ba_scoring scoring;
} ba_tile;

/* The online softmax of a tile over some keys. It starts as max = -inf and all else 0. Keys that
 * a row does not see leave the row's bits as they are. */
typedef struct ba_state {
    float *max; /* per row, in the scoring's units */
    float *sum; /* per row: the weights, each relative to max */
    float *out; /* the weighted values, in the kernel's own layout */
} ba_state;

/* Keys are numbered from the start of their block. */
typedef struct ba_step {
    const void *queries;
    ba_state state;
    void *scratch;

    int first, last; /* the keys to visit; no others may be read */
    ba_rows k, v;    /* a row per key */

    /* Per query row, and NULL when not needed. Numbers are floats, as the kernels compare them. */
    const float *lo, *hi;  /* the row sees lo <= key < hi; for none, BA_MAX_BLOCK and 0 */
    const float *slopes;   /* ALiBi, in the scoring's units */
    const float *position; /* of the row, counted like the keys; comes with `slopes` */
    ba_rows mask;          /* an element per key */
    bool mask_is_shared;   /* by all rows, as a padding mask is */

    ba_rows next_k; /* the keys of the step after this one, to prefetch */
    int next_keys;
} ba_step;

typedef struct ba_kernel {
    int block_keys; /* a power of two up to BA_MAX_BLOCK */
    int row_step;   /* it computes a multiple of this many rows; divides BA_ROW_PAD */
    int strip_rows; /* tiles are cut at multiples of this */
    int tile_rows;  /* the most rows that it wants in a tile, at head size 128 */

    size_t (*scratch_bytes)(int dim, int v_dim);
    void (*pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed);
    void (*step)(const ba_tile *tile, const ba_step *step);
    /* Adds a state over other keys. An empty state on either side changes no bit of the other. */
    void (*fold)(const ba_tile *tile, const ba_state *into, const ba_state *from);
    /* Writes out / sum. */
    void (*store)(const ba_tile *tile, const ba_state *state, const ba_rows *out);
    /* Optional: a thread calls them around its steps. */
    void (*enter)(void), (*leave)(void);
} ba_kernel;

/* The vector sources are compiled once per instruction set, with BA_ISA naming it. */
#define BA_JOIN_(a, b) a##_##b
#define BA_JOIN(a, b) BA_JOIN_(a, b)
#define BA_FOR_ISA(name) BA_JOIN(name, BA_ISA)

extern const ba_kernel ba_prefill_portable, ba_decode_portable;
extern const ba_kernel ba_prefill_avx2, ba_decode_avx2;
extern const ba_kernel ba_prefill_avx512, ba_decode_avx512;
extern const ba_kernel ba_prefill_amx;

#endif
