/* Template, part of decode_template.h: S = Q K^T with a key in each lane.
 *
 * A slab of BA_DEPTH words of a bundle of keys is transposed, once for all rows, into a panel that
 * stays in L1. The queries are packed as [head][word][row], and broadcast. No lanes are reduced,
 * and each score is summed in the prefill kernel's order. */
#ifndef BA_CPU_DECODE_QK_TRANSPOSED_TEMPLATE_H
#define BA_CPU_DECODE_QK_TRANSPOSED_TEMPLATE_H

#include "cpu/kernels/decode/operands_template.h"

/* One pass over a slab. The pointers are at its first row. */
typedef struct key_pass {
    const float *panel; /* [word][key] */
    int words, head_rows;
    const float *queries;
    float *scores;
    bool adds; /* the scores already hold the sum over earlier slabs */
    bool wide; /* a word of the bundle is two cache lines in the cache, and not one */
} key_pass;

INLINE void qk_micro_kernel(const key_pass *p, stream *given, const int rows) {
    if (rows > SCORE_ROWS) return;
    const float *q = p->queries;
    const ptrdiff_t q_stride = p->head_rows;
    const bool wide = p->wide;
    stream ahead = *given;
    vec acc[SCORE_ROWS * KEY_VECS];
    UNROLL
    for (int i = 0; i < rows * KEY_VECS; i++)
        acc[i] = vec_splat(0);
    for (const float *k = p->panel, *end = k + (ptrdiff_t)p->words * BUNDLE_KEYS; k != end;
         k += BUNDLE_KEYS, q += q_stride) {
        vec keys[KEY_VECS];
        prefetch_stream(&ahead, 1);
        if (wide) prefetch_stream(&ahead, 1);
        UNROLL
        for (ptrdiff_t v = 0; v < KEY_VECS; v++)
            keys[v] = vec_load(k + v * VEC);
        UNROLL
        for (int r = 0; r < rows; r++) {
            const vec x = vec_splat(q[r]);
            UNROLL
            for (int v = 0; v < KEY_VECS; v++)
                acc[r * KEY_VECS + v] = multiply_add(keys[v], x, acc[r * KEY_VECS + v]);
        }
    }
    *given = ahead;
    float *scores = p->scores;
    const bool adds = p->adds;
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)rows * KEY_VECS; i++) {
        float *to = scores + i / KEY_VECS * BLOCK_KEYS + i % KEY_VECS * VEC;
        vec_store(to, adds ? vec_add(vec_load(to), acc[i]) : acc[i]);
    }
}

#define DEFINE_KEY_PASS(rows, name)                                                           \
    static void MICRO_KERNEL(rows, qk_micro_kernel, name)(const key_pass *p, stream *ahead) { \
        qk_micro_kernel(p, ahead, rows);                                                      \
    }
UP_TO_12_ROWS(DEFINE_KEY_PASS, panel)

INLINE void key_passes(key_pass p, passes pass, stream *ahead) {
    static void (*const table[])(const key_pass *,
                                 stream *) = {UP_TO_12_ROWS(TABLE_ENTRY, qk_micro_kernel, panel)};
    for (int left = p.head_rows; left > 0; left -= pass.rows) {
        table[min_int(left, pass.rows)](&p, ahead);
        p.queries += pass.rows;
        p.scores += (ptrdiff_t)pass.rows * BLOCK_KEYS;
    }
}

/* A transposition takes about half as long as a pass over the same words. */
INLINE int transpose_prefetches(int32_t type) { return lines_in(VEC * VEC_CHANNELS / 2, type); }

/* VEC words of VEC keys become VEC lines of the panel. A `type` of 0 takes any cache, slowly. */
INLINE void transpose_square(const ba_rows *k, int key, int e, int n, float *lines, stream *ahead,
                             const int32_t type) {
    vec x[VEC];
    if (type) {
        UNROLL
        for (int i = 0; i < VEC; i++)
            x[i] = load_key(k, key + i, e, n, type);
    } else {
        for (int i = 0; i < VEC; i++)
            x[i] = load_words(k, key + i, e, n, vec_splat(1));
    }
    prefetch_stream(ahead, transpose_prefetches(type ? type : PANEL_TYPE));
    vec_transpose(x);
    UNROLL
    for (ptrdiff_t i = 0; i < VEC; i++)
        vec_store(lines + i * BUNDLE_KEYS, x[i]);
}

INLINE void transpose_keys(const ba_rows *given, index_range slab, float *panel,
                           stream *given_stream, const int32_t type, const bool scaled) {
    const ba_rows k = type ? with_scaling(*given, scaled) : *given;
    stream ahead = *given_stream;
    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        float *lines = panel + key;
        int e = slab.begin;
        for (; e + VEC_CHANNELS <= slab.end;
             e += VEC_CHANNELS, lines += (ptrdiff_t)VEC * BUNDLE_KEYS)
            transpose_square(&k, key, e, VEC_CHANNELS, lines, &ahead, type);
        if ((LOADS_TAILS || !type) && e < slab.end)
            transpose_square(&k, key, e, (slab.end - e) & (VEC_CHANNELS - 1), lines, &ahead, type);
    }
    *given_stream = ahead;
}

#define DEFINE_TRANSPOSE(name, type, ...)                                              \
    static void with_variant(transpose_keys, name)(const ba_rows *k, index_range slab, \
                                                   float *panel, stream *ahead) {      \
        WITH_SCALING(k, type, transpose_keys, k, slab, panel, ahead);                  \
    }
#define LIST_TRANSPOSE(name, type, ...) [type] = with_variant(transpose_keys, name),
DEFINE_TRANSPOSE(any, 0, )
DIRECT_TYPES(DEFINE_TRANSPOSE)

static __attribute__((noinline)) void
with_isa(qk_transposed)(const ba_tile *tile, const ba_step *step, const scratch *s) {
    static void (*const transpose[])(const ba_rows *, index_range, float *, stream *) = {
        LIST_TRANSPOSE(any, 0, ) DIRECT_TYPES(LIST_TRANSPOSE)};
    const int dim = tile->dim, rows = tile->head_rows, words = (dim - 1) / PER_WORD + 1;
    const int32_t type = direct_key_type(tile, step), loaded = type ? type : PANEL_TYPE;
    const bool wide = lines_in(BUNDLE_KEYS * PER_WORD, loaded) > 1;
    const passes pass = passes_over(rows, SCORE_ROWS);
    const int prefetches =
        tile->heads * (words * pass.count * (1 + wide) +
                       ((words - 1) / VEC + 1) * KEY_VECS * transpose_prefetches(loaded));
    for (int j = step->begin / BUNDLE_KEYS * BUNDLE_KEYS; j < step->end; j += BUNDLE_KEYS) {
        bundle_room room;
        ba_rows k = bundle_rows(step, step->k, j, BUNDLE_KEYS, &room);
        stream ahead =
            stream_for(s->lists, OWN_KEYS, max_int(j - step->begin, 0), BUNDLE_KEYS, prefetches);
        for (ptrdiff_t head = 0; head < tile->heads; head++, k = rows_of_head(&k, 1)) {
            for (int d = 0; d < dim; d += BA_DEPTH * PER_WORD) {
                const index_range slab = {d, min_int(d + BA_DEPTH * PER_WORD, dim)};
                transpose[type](&k, slab, s->panel, &ahead);
                const key_pass p = {.panel = s->panel,
                                    .words = (slab.end - d - 1) / PER_WORD + 1,
                                    .head_rows = rows,
                                    .queries = (const float *)step->queries +
                                               (head * padded(dim) + d) / PER_WORD * rows,
                                    .scores = s->scores + head * rows * BLOCK_KEYS + j,
                                    .adds = d > 0,
                                    .wide = wide};
                key_passes(p, pass, &ahead);
            }
        }
    }
}

#endif
