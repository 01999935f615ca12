/* Template, part of decode_template.h: S = Q K^T as dot products, with a channel in each lane.
 *
 * Keys are converted in registers, straight from the cache, and a bundle of them goes through every
 * head before the next. The queries are packed as [head][vector][row][lane]. */
#ifndef BA_CPU_DECODE_QK_DOTS_TEMPLATE_H
#define BA_CPU_DECODE_QK_DOTS_TEMPLATE_H

#include "cpu/kernels/decode/operands_template.h"

/* The reduction of a dot product costs about 3 operations for each row, and a transposition about 4
 * for each vector of a key. */
INLINE bool uses_dots(const ba_tile *tile) {
    return !tile->invariant && tile->head_rows < BA_FEW_ROWS &&
           4 * tile->head_rows * VEC_CHANNELS <= 5 * tile->dim;
}

/* One pass over a bundle of K. The pointers are at its first row, on its first head. */
typedef struct dot_pass {
    ba_rows k;
    int keys; /* a multiple of DOT_KEYS */
    int heads, head_rows, dim;
    const float *queries;
    float *scores;
} dot_pass;

/* The channels of a key in one iteration. The vectors of a block share the work on its scale. */
INLINE int dot_channels(int32_t type) {
    return ba_has_blocks(type) ? BA_BLOCK_CHANNELS : VEC_CHANNELS;
}

INLINE int dot_prefetches(int32_t type) { return lines_in(DOT_KEYS * dot_channels(type), type); }

INLINE void add_dots(vec *acc, const float *q, ptrdiff_t q_stride, const ba_rows *k, int key, int d,
                     int n, const int rows, const int32_t type) {
    UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
        UNROLL
        for (ptrdiff_t i = 0; i < dot_channels(type) / VEC_CHANNELS; i++) {
            const vec x = ba_has_blocks(type) ? vec_load_block(block_at(k, key + j, d, type),
                                                               (size_t)i * VEC, VEC, type)
                                              : load_key(k, key + j, d, n, type);
            UNROLL
            for (ptrdiff_t r = 0; r < rows; r++)
                acc[r * DOT_KEYS + j] =
                    multiply_add(x, vec_load(q + i * q_stride + r * VEC), acc[r * DOT_KEYS + j]);
        }
    }
}

/* The scores of DOT_KEYS keys on one head. */
INLINE void dot_micro_kernel(const dot_pass *p, const ba_rows *k, int key, const float *q,
                             float *scores, stream *ahead, const int rows, const int32_t type) {
    const ptrdiff_t q_stride = (ptrdiff_t)p->head_rows * VEC;
    vec acc[DOT_ROWS * DOT_KEYS];
    UNROLL
    for (int i = 0; i < rows * DOT_KEYS; i++)
        acc[i] = vec_splat(0);
    const int channels = dot_channels(type);
    int d = 0;
    for (; d + channels <= p->dim; d += channels, q += channels / VEC_CHANNELS * q_stride) {
        prefetch_stream(ahead, dot_prefetches(type));
        add_dots(acc, q, q_stride, k, key, d, channels, rows, type);
    }
    if (LOADS_TAILS && !ba_has_blocks(type) && d < p->dim) {
        prefetch_stream(ahead, dot_prefetches(type));
        add_dots(acc, q, q_stride, k, key, d, (p->dim - d) & (VEC_CHANNELS - 1), rows, type);
    }
    UNROLL
    for (ptrdiff_t r = 0; r < rows; r++) {
        const vec *own = acc + r * DOT_KEYS;
        vec_sum4(scores + r * BLOCK_KEYS + key, own[0], own[1], own[2], own[3]);
    }
}

INLINE void qk_dot_pass(const dot_pass *given, stream *given_stream, const int rows,
                        const int32_t type, const bool scaled) {
    dot_pass p = *given;
    p.k = with_scaling(p.k, scaled);
    stream ahead = *given_stream;
    for (int head = 0; head < p.heads; head++, p.k = rows_of_head(&p.k, 1)) {
        for (int key = 0; key < p.keys; key += DOT_KEYS)
            dot_micro_kernel(&p, &p.k, key, p.queries, p.scores, &ahead, rows, type);
        p.queries += p.head_rows * padded(p.dim) / PER_WORD;
        p.scores += (ptrdiff_t)p.head_rows * BLOCK_KEYS;
    }
    *given_stream = ahead;
}

#define DEFINE_DOT_PASS(rows, name, type)                                                 \
    static void MICRO_KERNEL(rows, qk_dot_pass, name)(const dot_pass *p, stream *ahead) { \
        if ((rows) <= DOT_ROWS) WITH_SCALING(&p->k, type, qk_dot_pass, p, ahead, rows);   \
    }
#define DEFINE_DOT_PASSES(name, type, ...) UP_TO_6_ROWS(DEFINE_DOT_PASS, name, type)
#define LIST_DOT_PASSES(name, type, ...) [type] = {UP_TO_6_ROWS(TABLE_ENTRY, qk_dot_pass, name)},
DIRECT_TYPES(DEFINE_DOT_PASSES)

INLINE void dot_passes(dot_pass p, passes pass, stream *ahead, int32_t type) {
    static void (*const table[][7])(const dot_pass *, stream *) = {DIRECT_TYPES(LIST_DOT_PASSES)};
    for (int left = p.head_rows; left > 0; left -= pass.rows) {
        table[type][min_int(left, pass.rows)](&p, ahead);
        p.queries += (ptrdiff_t)pass.rows * VEC;
        p.scores += (ptrdiff_t)pass.rows * BLOCK_KEYS;
    }
}

/* A head that cannot be loaded directly is first packed into the panel. */
INLINE void dot_packed_head(dot_pass p, passes pass, int head, float *panel, stream *ahead) {
    bundle_room room;
    const ba_rows k = rows_of_head(&p.k, head);
    const int width = round_up(p.dim, VEC_CHANNELS);
    p.k = with_isa(pack_bundle)(&k, p.keys, 0, p.dim, width, panel, &room);
    p.queries += head * padded(p.dim) * p.head_rows / PER_WORD;
    p.scores += (ptrdiff_t)head * p.head_rows * BLOCK_KEYS;
    p.heads = 1;
    p.dim = width;
    dot_passes(p, pass, ahead, PANEL_TYPE);
}

static __attribute__((noinline)) void with_isa(qk_dots)(const ba_tile *tile, const ba_step *step,
                                                        const scratch *s) {
    const int32_t type = direct_key_type(tile, step);
    const index_range keys = round_out((index_range){step->begin, step->end}, DOT_KEYS);
    const passes pass = passes_over(tile->head_rows, DOT_ROWS);
    const int prefetches = DOT_BUNDLE_KEYS / DOT_KEYS * tile->heads * pass.count *
                           ((tile->dim - 1) / dot_channels(type) + 1) *
                           dot_prefetches(type ? type : PANEL_TYPE);
    for (int j = keys.begin; j < keys.end; j += DOT_BUNDLE_KEYS) {
        const int count = min_int(DOT_BUNDLE_KEYS, keys.end - j);
        bundle_room room;
        const dot_pass p = {.k = bundle_rows(step, step->k, j, count, &room),
                            .keys = count,
                            .heads = tile->heads,
                            .head_rows = tile->head_rows,
                            .dim = tile->dim,
                            .queries = step->queries,
                            .scores = s->scores + j};
        stream ahead = stream_for(s->lists, OWN_KEYS, max_int(j - step->begin, 0), DOT_BUNDLE_KEYS,
                                  prefetches);
        if (type) dot_passes(p, pass, &ahead, type);
        for (int head = 0; !type && head < tile->heads; head++)
            dot_packed_head(p, pass, head, s->panel, &ahead);
    }
}

#endif
