/* Template, part of decode_template.h: the functions that a decode kernel's file must define, and
 * the sizes and scratch memory that both products share. */
#ifndef BA_CPU_DECODE_OPERANDS_TEMPLATE_H
#define BA_CPU_DECODE_OPERANDS_TEMPLATE_H

#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/decode/row_softmax.h"
#include "cpu/kernels/decode/stream.h"
#include "runtime/arena.h"

/* c + a * b, as in gemm_template.h. */
INLINE vec multiply_add(vec a, vec b, vec c);

/* VEC words of a row of any type and stride, from channel e on and times a factor. Past n channels
 * they are zero. */
INLINE vec load_words(const ba_rows *rows, int row, int e, int n, vec factor);

/* The same for n channels of some keys or values, into the rows of a panel. */
INLINE void pack_words(const ba_rows *rows, int keys, int e, int n, float *panel, ptrdiff_t stride);

/* Which of DIRECT_TYPES the rows have, or 0. The next two functions load those types straight from
 * the cache. Others are first packed as PANEL_TYPE. */
INLINE int32_t direct_type(const ba_rows *rows);

/* VEC words of a key, from channel e on. Fewer than that, n channels, only with LOADS_TAILS. */
INLINE vec load_key(const ba_rows *k, int key, int e, int n, int32_t type);

/* Two vectors of channels of PER_WORD values, in any order of lanes. */
INLINE void load_values(const ba_rows *v, int key, int e, vec *x, int32_t type);

/* Puts two vectors of the accumulator from that order into the order of the channels. */
INLINE void order_channels(vec *x, int32_t v_dtype);

/* Turns a row's f32 weights into words, in place. */
INLINE void pack_weights(float *weights, index_range keys);

enum {
    /* On each KV head. With more, the prefill kernel is the faster one. */
    MAX_ROWS = VEC == 16 ? 64 : (VEC == 8 ? 28 : 32),
    BUNDLE_KEYS = VEC == 4 ? 16 : 32,
    VEC_CHANNELS = VEC * PER_WORD,
    PANEL_TYPE = PER_WORD == 1 ? BANDATTN_F32 : BANDATTN_BF16,
    DOT_BUNDLE_KEYS = 16,
    DOT_KEYS = 4,
    DOT_ROWS = STRIP_ACCUMULATORS / DOT_KEYS,
    KEY_VECS = BUNDLE_KEYS / VEC,
    SCORE_ROWS = DECODE_ACCUMULATORS / KEY_VECS,
    VALUE_KEYS = 2, /* in one iteration of P V */
    VALUE_SLAB = 2 * VEC,
    VALUE_ROWS = DECODE_ACCUMULATORS / 2,
};

/* Each micro-kernel is a function of its own for each count of rows, and is called through a table.
 * Inlined into one function, they make the compiler spill accumulators. */
#define UP_TO_6_ROWS(X, ...) \
    X(1, __VA_ARGS__)        \
    X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define UP_TO_12_ROWS(X, ...)    \
    UP_TO_6_ROWS(X, __VA_ARGS__) \
    X(7, __VA_ARGS__)            \
    X(8, __VA_ARGS__) X(9, __VA_ARGS__) X(10, __VA_ARGS__) X(11, __VA_ARGS__) X(12, __VA_ARGS__)
#define MICRO_KERNEL(rows, name, type_name) with_variant(name, type_name##_rows##rows)
#define TABLE_ENTRY(rows, ...) [rows] = MICRO_KERNEL(rows, __VA_ARGS__),

/* Calls function(..., type, scaled) with a constant for whether the rows come with scales, so that
 * their loads have no branch on it. */
#define WITH_SCALING(cache, type, function, ...)                                   \
    (ba_takes_scale(type) && (cache)->scale.at ? function(__VA_ARGS__, type, true) \
                                               : function(__VA_ARGS__, type, false))

INLINE ba_rows with_scaling(ba_rows rows, const bool scaled) {
    if (!scaled) rows.scale.at = NULL;
    return rows;
}

/* Rows go through a micro-kernel in passes of about the same size, and each prefetches its share.
 */
typedef struct passes {
    int count, rows;
} passes;

INLINE passes passes_over(int rows, int most) {
    const int count = (rows + most - 1) / most;
    return (passes){count, (rows + count - 1) / count};
}

INLINE ptrdiff_t padded(int channels) { return round_up(channels, BA_CHANNEL_PAD); }

/* The accumulator is [head][slab][row][channel of the slab], so that a micro-kernel finds its part
 * at constant offsets. `row` counts within the head. */
INLINE ptrdiff_t acc_offset(const ba_tile *tile, int head, int row, int e) {
    return (head * padded(tile->v_dim) + e) * tile->head_rows + (ptrdiff_t)row * VALUE_SLAB;
}

/* The first channel of the slab whose place in the accumulator is e. Where the head size is not a
 * multiple of a slab, the last one overlaps the one before, so that it too is loaded whole. */
INLINE int slab_start(int v_dim, int e) { return min_int(e, max_int(v_dim - VALUE_SLAB, 0)); }

typedef struct scratch {
    float *panel;    /* a bundle of keys or values, packed */
    float *scores;   /* [row][key] of the block, and later the weights */
    float *products; /* P V of this block alone, laid out like the accumulator */
    ba_prefetch_list lists[STREAM_LISTS];
    float *rescale; /* [row] */
} scratch;

INLINE scratch lay_out(ba_arena *arena, int rows, int dim, int v_dim) {
    scratch s = {0};
    s.panel = ba_take(arena, max_int(BA_DEPTH * BUNDLE_KEYS, DOT_BUNDLE_KEYS * (int)padded(dim)),
                      sizeof(float));
    s.scores = ba_take(arena, (int64_t)rows * BLOCK_KEYS, sizeof(float));
    s.products = ba_take(arena, rows * padded(v_dim), sizeof(float));
    s.rescale = ba_take(arena, round_up(rows, BA_ROW_PAD), sizeof(float));
    return s;
}

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    ba_arena arena = {0};
    lay_out(&arena, rows, dim, v_dim);
    return arena.used;
}

INLINE int32_t direct_key_type(const ba_tile *tile, const ba_step *step) {
    return LOADS_TAILS || tile->dim % VEC_CHANNELS == 0 ? direct_type(&step->k) : 0;
}

/* Room for a bundle's addresses. */
typedef struct bundle_room {
    char *at[BUNDLE_KEYS], *scale_at[BUNDLE_KEYS];
} bundle_room;

/* The rows of `count` keys from j on. Keys outside the step repeat the nearest one inside. */
INLINE ba_rows bundle_rows(const ba_step *step, ba_rows rows, int j, int count, bundle_room *room) {
    if (j >= step->begin && j + count <= step->end) {
        rows.at += j;
        if (rows.scale.at) rows.scale.at += j;
        return rows;
    }
    for (int i = 0; i < count; i++) {
        const int key = min_int(max_int(j + i, step->begin), step->end - 1);
        room->at[i] = rows.at[key];
        if (rows.scale.at) room->scale_at[i] = rows.scale.at[key];
    }
    rows.at = room->at;
    if (rows.scale.at) rows.scale.at = room->scale_at;
    return rows;
}

/* Packs some channels of a bundle, from e on, as rows of PANEL_TYPE with `width` channels each. */
static __attribute__((noinline)) ba_rows with_isa(pack_bundle)(const ba_rows *rows, int keys, int e,
                                                               int channels, int width,
                                                               float *panel, bundle_room *room) {
    const ptrdiff_t stride = width / PER_WORD;
    const int n = min_int(channels, width);
    pack_words(rows, keys, e, n, panel, stride);
    for (int key = 0; key < keys; key++) {
        float *row = panel + key * stride;
        for (int word = round_up(n, VEC_CHANNELS) / PER_WORD; word < stride; word += VEC)
            vec_store(row + word, vec_splat(0));
        room->at[key] = (char *)row;
    }
    return (ba_rows){.at = room->at, .stride = ba_dtype_size(PANEL_TYPE), .dtype = PANEL_TYPE};
}

#endif
