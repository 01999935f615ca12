/* Many rows on FMA units: S^T = K Q^T and O^T = V^T P^T, one strip at a time.
 *
 * In this form both products broadcast K or V and load whole vectors of rows, so one micro-kernel
 * serves both and the cache is never transposed. It is widened to f32 once per step, for all the
 * strips of the tile. */
#include "cpu/kernels/draws.h"

#define multiply_add vec_fma
#include "cpu/kernels/product.h"

enum { BLOCK_KEYS = 128, GROUP_ROWS = STRIP_ROWS };

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    float keys[]; /* and then the values */
} scratch;

static size_t scratch_bytes(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) +
           sizeof(float) * BLOCK_KEYS * (size_t)(panel_stride(dim) + panel_stride(v_dim));
}

INLINE float *values_of(const ba_tile *tile, scratch *s) {
    return s->keys + BLOCK_KEYS * panel_stride(tile->dim);
}

INLINE float *bias_of(const ba_step *step, int strip) {
    (void)strip;
    return ((scratch *)step->scratch)->bias;
}

INLINE void stage(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    stage_rows(k, step->first, step->last, tile->dim, s->keys, panel_stride(tile->dim));
    if (!tile->v_in_k)
        stage_rows(v, step->first, step->last, tile->v_dim, values_of(tile, s),
                   panel_stride(tile->v_dim));
}

/* Dot products become weights in place. Returns the factor for the sums so far. */
static __attribute__((noinline)) vec weigh_column(const ba_tile *tile, const ba_step *step,
                                                  column c, key_span keys, const float *bias,
                                                  float *scores) {
    vec decay, sum = vec_splat(0);
    const vec pivot = score_column(tile, step, c, keys, bias, scores, &decay);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    float room[BLOCK_KEYS * VEC];
    const float *factors = factors_of(step, c, keys, room);
#pragma GCC unroll 4
    for (int j = keys.first; j < keys.last; j++) {
        const vec weight = weight_of(vec_load(scores + j * c.width), pivot, to_log2);
        vec_store(scores + j * c.width, after_dropout(weight, factors, j));
        sum = vec_add(sum, weight);
    }
    add_to_sums(step, c, decay, sum);
    return decay;
}

INLINE int turns_of(const ba_tile *tile, key_span keys) {
    return product_turns(keys.last - keys.first, tile->dim, tile->v_dim);
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, key_span keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    const ptrdiff_t k_stride = panel_stride(tile->dim);
    const ptrdiff_t v_stride = tile->v_in_k ? k_stride : panel_stride(tile->v_dim);
    const int count = keys.last - keys.first;
    float decay[STRIP_ROWS], *scores = s->scores + keys.first * strip.width;
    dot_lines(scores, s->keys + keys.first * k_stride, k_stride, count, tile->dim,
              (const float *)step->queries + column_offset(strip, tile->dim), strip.width, false,
              ahead);
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        vec_store(decay + c.lane, weigh_column(tile, step, c, keys, s->bias, s->scores + c.lane));
    sum_values(step->state.out + column_offset(strip, tile->v_dim), decay,
               (tile->v_in_k ? s->keys : values_of(tile, s)) + keys.first * v_stride, v_stride,
               tile->v_dim, scores, count, strip.width, ahead);
}

#include "cpu/kernels/strip_step.h"

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        load_column(q, c, 0, tile->dim, vec_splat(tile->scoring.q_scale),
                    (float *)packed + column_offset(c, tile->dim));
    }
}

const ba_kernel BA_FOR_ISA(ba_prefill) = {
    .block_keys = BLOCK_KEYS,
    .row_step = VEC,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 256,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = step_strips,
    .fold = fold_strips,
    .store = store_strips,
};
