/* The table of functions through which the forward loop nest calls a kernel.
 *
 * A row is one (query token, query head) pair, so under GQA the heads of a group share each key
 * that is loaded. A tile is the same range of rows on one or more KV heads. A step is one update of
 * the online softmax: one tile over one block of keys. A kernel neither allocates nor starts
 * threads, and knows nothing of pages or of how the mask is aligned. */
#ifndef BA_CPU_KERNEL_H
#define BA_CPU_KERNEL_H

#include "core/scoring.h"

#define BA_MAX_BLOCK 256
#define BA_ROW_PAD 32     /* arrays with an entry per row are padded to a multiple of this */
#define BA_CHANNEL_PAD 32 /* and so are the channels of packed Q and the accumulator */

/* The decode and prefill kernels of an instruction set can give a row the same bits, because they
 * agree on the order of each sum. A score is summed over BA_DEPTH words of Q at a time, from zero,
 * and those sums are added in turn. The weights of a block are summed as four interleaved sums,
 * with key j in sum j mod 4, and then as (0 + 1) + (2 + 3). P V is summed over a block from zero,
 * key by key. */
#define BA_DEPTH 128 /* a strip's share of Q then stays in L1 */
#define BA_WEIGHT_SUMS 4

/* With fewer rows on a KV head, and without `invariant`, the decode kernel may sum in another
 * order. */
#define BA_FEW_ROWS 16

/* Element e of row i is at at[i] + offset + e * stride. Keys and values may be in any format of
 * core/kv_format.h, and the scales of int8 and fp8 are addressed in the same way. */
typedef struct ba_rows {
    char *const *at;
    ptrdiff_t offset, stride;
    int32_t dtype;
    ptrdiff_t head_stride; /* keys and values: to the tile's next head */
    struct {
        char *const *at; /* NULL if there are none */
        ptrdiff_t offset, stride;
        int32_t dtype;
        ptrdiff_t head_stride;
    } scale;
} ba_rows;

/* Rows of a cache on one head. The two lists have their addresses on head 0. */
static inline ba_rows ba_cache_rows(const ba_view *cache, char *const *at, const ba_view *scale,
                                    char *const *scale_at, int64_t head) {
    return (ba_rows){at,
                     head * cache->stride[2],
                     cache->stride[3],
                     cache->dtype,
                     cache->stride[2],
                     {scale->dtype ? scale_at : NULL, head * scale->stride[2], scale->stride[3],
                      scale->dtype, scale->stride[2]}};
}

/* A step prefetches the next step's keys and values, on its first head. Near the end of a task it
 * also prefetches some rows of the output and of the next task's queries. */
enum { BA_OUTPUTS, BA_NEXT_QUERIES, BA_NEXT_KEYS, BA_NEXT_VALUES, BA_PREFETCH_LISTS };

/* Memory to prefetch: `bytes` from at[i] + offset on, for i < rows. */
typedef struct ba_prefetch_list {
    char *const *at;
    ptrdiff_t offset;
    int rows, bytes;
} ba_prefetch_list;

static inline ba_prefetch_list ba_prefetch_list_of(const ba_rows *rows, int begin, int end,
                                                   int channels) {
    const bool dense = rows->stride == ba_dtype_size(rows->dtype);
    return (ba_prefetch_list){rows->at + begin, rows->offset, dense ? end - begin : 0,
                              ba_row_bytes(rows->dtype, channels)};
}

typedef struct ba_tile {
    int heads;
    int head_rows; /* a multiple of the kernel's row_multiple */
    int rows;      /* heads * head_rows */
    int dim, v_dim;
    int32_t k_dtype, v_dtype;
    bool v_in_k; /* each value is the first channels of its key, as in MLA */
    ba_scoring scoring;
    bool invariant; /* a row must get the bits that the prefill kernel would give it */
} ba_tile;

/* The state of the online softmax of a tile over some keys. It starts as max = -inf and all else 0.
 * Keys that a row does not see leave the row's bits as they are. */
typedef struct ba_state {
    float *max; /* per row, in the scoring's units */
    float *sum; /* per row: the sum of the weights, each relative to max */
    float *acc; /* the accumulator of the output, in the kernel's own layout */
} ba_state;

/* What a step's dropout mask depends on. */
typedef struct ba_step_dropout {
    const ba_dropout *params;        /* NULL if there is none */
    const uint32_t *head, *position; /* per row */
    uint32_t sequence, start;        /* `start` is the position of the block's key 0 */
    ba_rows given; /* the caller's mask, with a byte for each position, or no rows */
} ba_step_dropout;

/* Keys are numbered from the start of their block. */
typedef struct ba_step {
    const void *queries;
    ba_state state;
    bool acc_is_unset; /* the state is empty, but its accumulator holds anything: see `sets_acc` */
    void *scratch;

    int begin, end; /* the keys to visit; no others may be read */
    ba_rows k, v;   /* a row per key */
    /* Per key of the block, and NULL if the keys are neighbours, as they are without key_blocks. */
    const uint32_t *key_positions;
    const float *key_offsets; /* the same, counted like `position`; comes with `slopes` */

    /* Per query row, and NULL when not needed. Numbers are floats, as the kernels compare them. */
    const float *lo, *hi;     /* the row sees lo <= key < hi; for none, BA_MAX_BLOCK and 0 */
    const float *slopes;      /* ALiBi, in the scoring's units */
    const float *position;    /* of the row, counted like the keys; comes with `slopes` */
    const float *bias_scales; /* in place of the scoring's bias_scale, with mask_scale */
    ba_rows mask;             /* an element per key */
    bool mask_is_shared;      /* by all rows, as a padding mask is */
    ba_step_dropout dropout;

    ba_prefetch_list prefetch[BA_PREFETCH_LISTS];
} ba_step;

/* The end of the run of neighbouring positions that starts at `key`, up to `end`. */
static inline int ba_run_end(const uint32_t *key_positions, int key, int end) {
    if (!key_positions) return end;
    while (++key < end && key_positions[key] == key_positions[key - 1] + 1) {
    }
    return key;
}

/* The room for a tile's packed queries. A kernel that rounds them may keep them in f32 too. */
static inline int64_t ba_query_floats(int rows, int dim) {
    return 2 * ba_round_up(dim, BA_CHANNEL_PAD) * rows;
}

/* Room for the registers that a kernel must give back to its host as it found them. */
typedef struct ba_host_state {
    uint8_t bytes[64];
} ba_host_state;

typedef struct ba_kernel {
    int block_keys;   /* a power of two up to BA_MAX_BLOCK */
    int row_multiple; /* a head's last row is repeated up to a multiple; divides BA_ROW_PAD */
    int strip_rows;   /* tiles are cut at multiples of this */
    int tile_rows;    /* the most rows that it wants on a head, at head size 128 */
    /* Optional, for a kernel so fast that clearing and merging accumulators shows in its time. */
    int long_split_keys; /* the size of a split where there are many rows; a power of two */
    bool sets_acc; /* a step can take `acc_is_unset`, and then writes all of the accumulator */

    size_t (*scratch_bytes)(int rows, int dim, int v_dim);
    void (*pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed);
    void (*step)(const ba_tile *tile, const ba_step *step);
    /* Merges in a state over other keys. An empty state on either side changes no bit of the other.
     */
    void (*merge)(const ba_tile *tile, const ba_state *into, const ba_state *from);
    /* Writes acc / sum, and says whether all of acc is finite. A padding row has no address. */
    bool (*store)(const ba_tile *tile, const ba_state *state, const ba_rows *out);
    /* Optional. A thread calls them around its steps; AMX configures its registers there. */
    void (*enter)(ba_host_state *host), (*leave)(const ba_host_state *host);
} ba_kernel;

/* Converts a row of n channels of the tensor `t` to f32 and back. The f32 array must be padded to
 * a multiple of 16. */
typedef struct ba_converter {
    void (*widen)(const ba_view *t, const char *row, int n, float *to);
    void (*narrow)(const ba_view *t, char *row, int n, const float *from);
    /* The rows begin <= i < end, to the same rows of a panel. */
    void (*dequantize)(const ba_rows *cache, int begin, int end, int n, float *panel,
                       ptrdiff_t stride);
} ba_converter;

/* Kernel sources are compiled once for each instruction set, which BA_ISA names. A function that is
 * not inlined is called NAME__VARIANT: search for NAME, and read in VARIANT what it was compiled
 * for. So a profile shows gemm_nn__vecs2_avx2 or pv_pass__f16_rows4_avx512. What kernels share is
 * compiled once for each kind of vector, which VEC_ISA names. */
#define BA_PASTE_(a, b) a##b
#define BA_PASTE(a, b) BA_PASTE_(a, b)
#define with_isa(name) BA_PASTE(name##__, BA_ISA)
#define with_vec(name) BA_PASTE(name##__, VEC_ISA)
#define with_variant(name, variant) BA_PASTE(name##__##variant##_, BA_ISA)
#define table_for_isa(name) BA_PASTE(name##_, BA_ISA)

extern const ba_kernel ba_prefill_portable, ba_decode_portable;
extern const ba_kernel ba_prefill_avx2, ba_decode_avx2;
extern const ba_kernel ba_prefill_avx512, ba_decode_avx512;
extern const ba_kernel ba_prefill_neon, ba_decode_neon;
extern const ba_kernel ba_decode_avx512_bf16;
extern const ba_kernel ba_prefill_amx, ba_prefill_avx512_bf16, ba_prefill_neon_bf16;
extern const ba_kernel ba_prefill_avx2_int16, ba_prefill_avx_vnni, ba_prefill_avx512_vnni;
extern const ba_kernel ba_decode_avx2_int16, ba_decode_avx_vnni, ba_decode_avx512_vnni;
extern const ba_kernel ba_decode_neon_dot;
extern const ba_converter ba_convert_portable, ba_convert_avx2, ba_convert_avx512, ba_convert_neon;

#endif
