/* Template, part of decode_template.h: O = rescale * O + P V, with a channel in each lane.
 *
 * Values are converted in registers and weights are broadcast. A bundle of keys goes through every
 * head, a slab of two vectors of channels at a time. */
#ifndef BA_CPU_DECODE_PV_TEMPLATE_H
#define BA_CPU_DECODE_PV_TEMPLATE_H

#include "cpu/kernels/decode/operands_template.h"

/* One pass over a bundle of V. The pointers are at its first row, on its first head and slab. */
typedef struct value_pass {
    ba_rows v;
    int keys; /* a multiple of VALUE_KEYS */
    int heads, head_rows, channels;
    float *products, *acc;
    ptrdiff_t head_floats; /* from head to head of those two */
    const float *rescale, *weights;
    bool first, last; /* of the block's bundles */
} value_pass;

INLINE int pv_prefetches(int32_t type) { return lines_in(VALUE_KEYS * VALUE_SLAB, type); }

/* One slab of one head. The products of a block are summed from zero, and added to the accumulator
 * after its last bundle. */
INLINE void pv_micro_kernel(const value_pass *p, const ba_rows *v, int head, int e, stream *ahead,
                            const int rows, const int32_t type) {
    const ptrdiff_t row = (ptrdiff_t)head * p->head_rows;
    const ptrdiff_t offset = head * p->head_floats + (ptrdiff_t)e * p->head_rows;
    const float *weights = p->weights + row * BLOCK_KEYS;
    float *products = p->products + offset;
    const int channel = slab_start(p->channels, e);
    vec acc[VALUE_ROWS * 2];
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)2 * rows; i++)
        acc[i] = p->first ? vec_splat(0) : vec_load(products + i * VEC);
    for (int key = 0; key < p->keys; key += VALUE_KEYS, weights += VALUE_KEYS / PER_WORD) {
        prefetch_stream(ahead, pv_prefetches(type));
        UNROLL
        for (int word = 0; word < VALUE_KEYS / PER_WORD; word++) {
            vec x[2];
            load_values(v, key + word * PER_WORD, channel, x, type);
            UNROLL
            for (ptrdiff_t r = 0; r < rows; r++) {
                const vec weight = vec_splat(weights[r * BLOCK_KEYS + word]);
                acc[2 * r] = multiply_add(x[0], weight, acc[2 * r]);
                acc[2 * r + 1] = multiply_add(x[1], weight, acc[2 * r + 1]);
            }
        }
    }
    if (p->last) {
        products = p->acc + offset;
        UNROLL
        for (ptrdiff_t i = 0; i < (ptrdiff_t)2 * rows; i++)
            acc[i] =
                vec_fma(vec_load(products + i * VEC), vec_splat(p->rescale[row + i / 2]), acc[i]);
    }
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)2 * rows; i++)
        vec_store(products + i * VEC, acc[i]);
}

INLINE void pv_pass(const value_pass *p, stream *given, const int rows, const int32_t type,
                    const bool scaled) {
    stream ahead = *given;
    ba_rows v = with_scaling(p->v, scaled);
    for (int head = 0; head < p->heads; head++, v = rows_of_head(&v, 1))
        for (int e = 0; e < p->channels; e += VALUE_SLAB)
            pv_micro_kernel(p, &v, head, e, &ahead, rows, type);
    *given = ahead;
}

#define DEFINE_PV_PASS(rows, name, type)                                                \
    static void MICRO_KERNEL(rows, pv_pass, name)(const value_pass *p, stream *ahead) { \
        if ((rows) <= VALUE_ROWS) WITH_SCALING(&p->v, type, pv_pass, p, ahead, rows);   \
    }
#define DEFINE_PV_PASSES(name, type, ...) UP_TO_12_ROWS(DEFINE_PV_PASS, name, type)
#define LIST_PV_PASSES(name, type, ...) [type] = {UP_TO_12_ROWS(TABLE_ENTRY, pv_pass, name)},
DIRECT_TYPES(DEFINE_PV_PASSES)

INLINE void pv_passes(value_pass p, passes pass, stream *ahead, int32_t type) {
    static void (*const table[][13])(const value_pass *, stream *) = {DIRECT_TYPES(LIST_PV_PASSES)};
    for (int left = p.head_rows; left > 0; left -= pass.rows) {
        table[type][min_int(left, pass.rows)](&p, ahead);
        p.products += (ptrdiff_t)pass.rows * VALUE_SLAB;
        p.acc += (ptrdiff_t)pass.rows * VALUE_SLAB;
        p.rescale += pass.rows;
        p.weights += (ptrdiff_t)pass.rows * BLOCK_KEYS;
    }
}

/* A slab that cannot be loaded directly is first packed into the panel. */
INLINE void pv_packed_slab(const ba_tile *tile, value_pass p, passes pass, int head, int e,
                           float *panel, stream *ahead) {
    bundle_room room;
    const ba_rows v = rows_of_head(&p.v, head);
    p.v = with_isa(pack_bundle)(&v, p.keys, slab_start(tile->v_dim, e), tile->v_dim, VALUE_SLAB,
                                panel, &room);
    for (ptrdiff_t at = 0; PER_WORD == 1 && at < (ptrdiff_t)p.keys * VALUE_SLAB; at += VALUE_SLAB) {
        vec x[2] = {vec_load(panel + at), vec_load(panel + at + VEC)};
        if (!vec_pair_order(x, v.dtype)) break;
        vec_store(panel + at, x[0]);
        vec_store(panel + at + VEC, x[1]);
    }
    p.heads = 1;
    p.channels = VALUE_SLAB;
    p.products += acc_offset(tile, head, 0, e);
    p.acc += acc_offset(tile, head, 0, e);
    p.rescale += (ptrdiff_t)head * p.head_rows;
    p.weights += (ptrdiff_t)head * p.head_rows * BLOCK_KEYS;
    pv_passes(p, pass, ahead, PANEL_TYPE);
}

/* Each bundle loads and stores the products once, so many rows want a long one. But where the heads
 * of a token take many bytes, the rows of a long bundle collide in L1. That costs most if a slab is
 * less than a cache line. */
INLINE int keys_in_bundle(int rows, int v_dim, int token_bytes) {
    const int many_rows = VEC == 16 && (PER_WORD == 2 || v_dim < 128) ? 6 : 12; /* as measured */
    if (token_bytes <= 512 || rows > many_rows) return BUNDLE_KEYS;
    return rows > 2 ? 16 : 8;
}

static __attribute__((noinline)) void with_isa(pv_product)(const ba_tile *tile, const ba_step *step,
                                                           const scratch *s) {
    const int v_dim = tile->v_dim, slabs = (v_dim - 1) / VALUE_SLAB + 1;
    const int32_t type = v_dim >= VALUE_SLAB ? direct_type(&step->v) : 0;
    const index_range keys = round_out((index_range){step->begin, step->end}, VALUE_KEYS);
    const int bundle = keys_in_bundle(tile->head_rows, v_dim, s->lists[OWN_VALUES].bytes);
    const passes pass = passes_over(tile->head_rows, VALUE_ROWS);
    const int prefetches = tile->heads * pass.count * bundle / VALUE_KEYS * slabs *
                           pv_prefetches(type ? type : PANEL_TYPE);
    for (int j = keys.begin & -bundle; j < keys.end; j += bundle) {
        const int begin = max_int(j, keys.begin), end = min_int(j + bundle, keys.end);
        bundle_room room;
        const value_pass p = {.v = bundle_rows(step, step->v, begin, end - begin, &room),
                              .keys = end - begin,
                              .heads = tile->heads,
                              .head_rows = tile->head_rows,
                              .channels = v_dim,
                              .products = s->products,
                              .acc = step->state.acc,
                              .head_floats = acc_offset(tile, 1, 0, 0),
                              .rescale = s->rescale,
                              .weights = s->scores + begin / PER_WORD,
                              .first = begin == keys.begin,
                              .last = end == keys.end};
        stream ahead =
            stream_for(s->lists, OWN_VALUES, max_int(j - step->begin, 0), bundle, prefetches);
        if (type) pv_passes(p, pass, &ahead, type);
        for (int head = 0; !type && head < tile->heads; head++)
            for (int e = 0; e < v_dim; e += VALUE_SLAB)
                pv_packed_slab(tile, p, pass, head, e, s->panel, &ahead);
    }
}

#endif
