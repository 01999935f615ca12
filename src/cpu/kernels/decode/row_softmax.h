/* The decode kernel's online softmax, with a key in each lane. */
#ifndef BA_CPU_ROW_SOFTMAX_H
#define BA_CPU_ROW_SOFTMAX_H

#include "cpu/kernels/common/softmax.h"

enum { BLOCK_KEYS = 128 }; /* as in the prefill kernels whose bits it matches */

/* Also hides the lanes of `keys` that lie outside the step. */
INLINE void modify_row_scores(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                              float *scores) {
    const ba_scoring scoring = tile->scoring;
    const bool modified = modifies_scores(tile, step);
    const vec bias_scale =
        vec_splat(step->bias_scales ? step->bias_scales[row] : scoring.bias_scale);
    const vec lo = vec_splat(step->lo ? step->lo[row] : (float)step->begin);
    const vec hi = vec_splat(step->lo ? step->hi[row] : (float)step->end);
    float bias[BLOCK_KEYS + VEC];
    if (step->mask.at) {
        /* No element outside the step may be read, so these loads start at its first key. */
        memset(bias, 0, sizeof bias);
        for (int j = step->begin; j < step->end; j += VEC)
            vec_store(bias + j, row_load(&step->mask, row, j, step->end - j));
    }
    for (int j = keys.begin; j < keys.end; j += VEC) {
        const vec key = vec_count_from((float)j);
        vec x = modified ? score_of_dot(&scoring, vec_load(scores + j)) : vec_load(scores + j);
        if (step->slopes)
            x = score_with_alibi(x, vec_splat(step->slopes[row]), vec_splat(step->position[row]),
                                 step->key_offsets ? vec_load(step->key_offsets + j) : key);
        if (step->mask.at) x = score_with_bias(x, vec_load(bias + j), bias_scale);
        vec_store(scores + j, score_in_band(x, key, lo, hi));
    }
}

INLINE float max_of_row(const float *scores, index_range keys, float old_max) {
    vec max[2] = {vec_splat(old_max), vec_splat(old_max)};
    for (int j = keys.begin; j < keys.end; j += 2 * VEC) {
        max[0] = vec_max(vec_load(scores + j), max[0]);
        max[1] = vec_max(vec_load(scores + j + VEC), max[1]);
    }
    return vec_reduce_max(vec_max(max[0], max[1]));
}

/* In the order that BA_WEIGHT_SUMS describes. */
INLINE float sum_of_row(const float *weights, index_range keys) {
    typedef float four_sums __attribute__((vector_size(BA_WEIGHT_SUMS * sizeof(float))));
    four_sums sum = {0}, next;
#pragma GCC unroll 8
    for (int j = keys.begin; j < keys.end; j += BA_WEIGHT_SUMS) {
        memcpy(&next, weights + j, sizeof next);
        sum += next;
    }
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

/* Turns dot products into weights in place, and updates each row's maximum and sum. `keys` are the
 * step's, rounded out to pairs of vectors. Each loop goes over all rows, so that their chains of
 * dependent operations overlap. */
static __attribute__((noinline, unused)) void
with_isa(softmax_rows)(const ba_tile *tile, const ba_step *step, index_range keys, float *scores,
                       float *rescale) {
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    const bool modified =
        modifies_scores(tile, step) || step->lo || keys.begin < step->begin || keys.end > step->end;
    for (int first = 0; first < tile->rows; first += VEC) {
        const int rows = min_int(VEC, tile->rows - first);
        float *max = step->state.max + first, *own = scores + (ptrdiff_t)first * BLOCK_KEYS,
              sums[VEC] = {0};
        const vec old_max = vec_load(max);
        for (ptrdiff_t r = 0; r < rows; r++) {
            if (modified) modify_row_scores(tile, step, first + (int)r, keys, own + r * BLOCK_KEYS);
            max[r] = max_of_row(own + r * BLOCK_KEYS, keys, max[r]);
        }
        for (ptrdiff_t r = 0; r < rows; r++) {
            const vec row_max = finite_max(vec_splat(max[r]));
            float *row = own + r * BLOCK_KEYS;
#pragma GCC unroll 2
            for (int j = keys.begin; j < keys.end; j += VEC)
                vec_store(row + j, weight_of(vec_load(row + j), row_max, to_log2));
        }
        for (ptrdiff_t r = 0; r < rows; r++)
            sums[r] = sum_of_row(own + r * BLOCK_KEYS, keys);
        const vec factor = weight_of(old_max, finite_max(vec_load(max)), to_log2);
        vec_store(rescale + first, factor);
        vec_store(step->state.sum + first,
                  vec_fma(vec_load(step->state.sum + first), factor, vec_load(sums)));
    }
}

/* The factors of two states' accumulators in a merge, for VEC rows at a time. */
typedef struct merge_factors {
    float own[VEC], other[VEC];
} merge_factors;

/* Merges the channels [at, at + count) of a row's accumulator. */
INLINE void merge_channels(const ba_state *into, const ba_state *from, const merge_factors *f,
                           int row, ptrdiff_t at, ptrdiff_t count) {
    const vec a = vec_splat(f->own[row % VEC]), b = vec_splat(f->other[row % VEC]);
    for (const ptrdiff_t end = at + count; at < end; at += VEC)
        vec_store(into->acc + at,
                  vec_fma(vec_load(into->acc + at), a, vec_mul(vec_load(from->acc + at), b)));
}

/* Call it for each row in turn, before merge_channels. */
INLINE void merge_row_sums(const ba_tile *tile, const ba_state *into, const ba_state *from, int row,
                           merge_factors *f) {
    if (row % VEC) return;
    vec a, b;
    merge_max_and_sum(tile, into, from, row, &a, &b);
    vec_store(f->own, a);
    vec_store(f->other, b);
}

#endif
