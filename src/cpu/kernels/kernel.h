/* The table between the loop nest and the micro-kernels.
 *
 * A row is one (token, head) pair, so the heads of a group share each key that is loaded. A tile
 * is the same run of rows on one or more KV heads, and a step takes a tile over one block of keys.
 * A kernel neither allocates nor starts threads, and knows nothing of pages or alignments. */
#ifndef BA_CPU_KERNEL_H
#define BA_CPU_KERNEL_H

#include "core/scoring.h"

#define BA_MAX_BLOCK 256
#define BA_ROW_PAD 32     /* arrays with an entry per row have room for a multiple */
#define BA_CHANNEL_PAD 32 /* packed queries and outputs have room for a multiple */

/* Element e of row i is at at[i] + offset + e * step. */
typedef struct ba_rows {
    char *const *at;
    ptrdiff_t offset, step;
    int32_t dtype;
    ptrdiff_t head_step; /* keys and values: to the tile's next head */
} ba_rows;

/* What a step may prefetch: towards the end of a task, a share of its outputs and of the next
 * task's queries; and the next step's keys and values on its first head. */
enum { BA_OUTPUTS, BA_NEXT_QUERIES, BA_NEXT_KEYS, BA_NEXT_VALUES, BA_AHEAD_LISTS };

/* Memory to prefetch: `bytes` from at[i] + offset on, for i < rows. */
typedef struct ba_ahead {
    char *const *at;
    ptrdiff_t offset;
    int rows, bytes;
} ba_ahead;

static inline ba_ahead ba_ahead_of(const ba_rows *rows, int first, int last, int channels) {
    const int size = ba_dtype_size(rows->dtype);
    return (ba_ahead){rows->at + first, rows->offset, rows->step == size ? last - first : 0,
                      channels * size};
}

typedef struct ba_tile {
    int heads;
    int head_rows; /* a multiple of the kernel's row_step */
    int rows;      /* heads * head_rows */
    int dim, v_dim;
    int32_t k_dtype, v_dtype;
    bool v_in_k; /* each value is the first channels of its key, as in MLA */
    ba_scoring scoring;
} ba_tile;

/* The online softmax of a tile over some keys. It starts as max = -inf and all else 0. Keys that
 * a row does not see leave the row's bits as they are. */
typedef struct ba_state {
    float *max; /* per row, in the scoring's units */
    float *sum; /* per row: the weights, each relative to max */
    float *out; /* the weighted values, in the kernel's own layout */
} ba_state;

/* What dropout's draw depends on. */
typedef struct ba_draws {
    const ba_dropout *dropout;       /* NULL if there is none */
    const uint32_t *head, *position; /* per row */
    uint32_t sequence, start;        /* `start` is the position of the block's key 0 */
} ba_draws;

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
    ba_draws draws;

    ba_ahead ahead[BA_AHEAD_LISTS];
} ba_step;

typedef struct ba_kernel {
    int block_keys; /* a power of two up to BA_MAX_BLOCK */
    int row_step;   /* a head's last row is repeated up to a multiple; divides BA_ROW_PAD */
    int strip_rows; /* tiles are cut at multiples of this */
    int tile_rows;  /* the most rows that it wants on a head, at head size 128 */

    size_t (*scratch_bytes)(int rows, int dim, int v_dim);
    void (*pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed);
    void (*step)(const ba_tile *tile, const ba_step *step);
    /* Adds a state over other keys. An empty state on either side changes no bit of the other. */
    void (*fold)(const ba_tile *tile, const ba_state *into, const ba_state *from);
    /* Writes out / sum. A row that only pads has no address. */
    void (*store)(const ba_tile *tile, const ba_state *state, const ba_rows *out);
    /* Optional: a thread calls them around its steps. */
    void (*enter)(void), (*leave)(void);
} ba_kernel;

/* A row of n channels of the tensor `t`, to and from floats with room for a multiple of 16. */
typedef struct ba_converter {
    void (*widen)(const ba_view *t, const char *row, int n, float *to);
    void (*narrow)(const ba_view *t, char *row, int n, const float *from);
} ba_converter;

/* The vector sources are compiled once per instruction set, with BA_ISA naming it. */
#define BA_JOIN_(a, b) a##_##b
#define BA_JOIN(a, b) BA_JOIN_(a, b)
#define BA_FOR_ISA(name) BA_JOIN(name, BA_ISA)

extern const ba_kernel ba_prefill_portable, ba_decode_portable;
extern const ba_kernel ba_prefill_avx2, ba_decode_avx2;
extern const ba_kernel ba_prefill_avx512, ba_decode_avx512;
extern const ba_kernel ba_prefill_neon, ba_decode_neon;
extern const ba_kernel ba_prefill_amx, ba_prefill_avx512_bf16, ba_prefill_neon_bf16;
extern const ba_converter ba_convert_portable, ba_convert_avx2, ba_convert_avx512, ba_convert_neon;

#endif
