/* The int16 kernel's online softmax, and the rounding of its weights. */
#ifndef BA_CPU_ROUND_WEIGHTS_H
#define BA_CPU_ROUND_WEIGHTS_H

#include "cpu/kernels/common/dither.h"
#include "cpu/kernels/common/dropout_mask.h"
#include "cpu/kernels/int16/round_operands.h"

/* Per row of a strip. */
typedef struct strip_weights {
    float rescale[STRIP_ROWS];
    float factor[STRIP_ROWS], scale[STRIP_ROWS]; /* to codes and back; 0 for a row without any */
    float in_f32[STRIP_ROWS];                    /* 1 for a row that takes the block through f32 */
    bool has_codes, has_row_in_f32;
    /* The weights that are added by themselves: see DOMINANT_SHARE. */
    struct {
        int lane, key;
        float weight;
    } dominant[STRIP_ROWS];
    int dominant_count;
} strip_weights;

/* Frameworks hide a key with the lowest number of its type, so such a key counts as not seen. */
#define HIDING_BIAS (-60000.0f)

/* 1 in the lanes whose row sees every key from `first` to the end of its bundle, and else 0. */
INLINE vec sees_bundle(const ba_step *step, column c, int first, const float *bias) {
    const vec zero = vec_splat(0);
    vec sees = vec_splat(1);
    if (step->lo) {
        sees = vec_if_less(vec_splat((float)first), vec_load(step->lo + c.row), zero, sees);
        sees = vec_if_less(vec_load(step->hi + c.row), vec_splat((float)(first + BUNDLE_KEYS)),
                           zero, sees);
    }
    for (int j = first; step->mask.at && j < first + BUNDLE_KEYS; j++)
        sees = vec_if_less(step->mask_is_shared ? vec_splat(bias[j])
                                                : vec_load(bias + j * c.width + c.lane),
                           vec_splat(HIDING_BIAS), zero, sees);
    return sees;
}

/* 1 in the lanes whose row may use the block's codes of V, and else 0. `peak_scale` is its largest
 * scaled weight over its largest weight. */
INLINE vec trusts_codes(const ba_step *step, column c, index_range keys, const float *bias,
                        const block_scales *block, vec peak_scale) {
    vec any = vec_splat(0), spoiled = any;
    for (int first = round_up(keys.begin, BUNDLE_KEYS); first + BUNDLE_KEYS <= keys.end;
         first += BUNDLE_KEYS) {
        const int n = first / BUNDLE_KEYS;
        const vec sees = sees_bundle(step, c, first, bias);
        const vec limit =
            vec_splat(block->has_small_channel[n] ? 0 : OUTLIER_SCALE * block->typical_scale[n]);
        any = vec_max(any, sees);
        spoiled = vec_if_less(peak_scale, limit, spoiled, vec_max(spoiled, sees));
    }
    return vec_sub(any, spoiled);
}

/* Moves the weight whose scaled one is `peak` to the list, in the lanes where that is not +inf. */
static __attribute__((noinline)) void with_isa(take_dominant)(column c, index_range keys, vec peak,
                                                              const block_scales *block,
                                                              float *weights, strip_weights *w) {
    vec found = vec_splat(-1), key = vec_splat((float)keys.begin);
    for (int j = keys.begin; j < keys.end; j++, key = vec_add(key, vec_splat(1))) {
        const vec scaled =
            vec_mul(vec_load(weights + j * c.width), vec_splat(block->value_scales[j]));
        found = max_of_magnitudes(found, vec_if_less(scaled, peak, vec_splat(-1), key));
    }
    float keys_found[VEC], peaks[VEC];
    vec_store(keys_found, found);
    vec_store(peaks, peak);
    for (int lane = 0; lane < VEC; lane++) {
        if (peaks[lane] == INFINITY) continue;
        const int j = (int)keys_found[lane], n = w->dominant_count++;
        w->dominant[n].lane = c.lane + lane;
        w->dominant[n].key = j;
        w->dominant[n].weight = weights[j * c.width + lane];
        weights[j * c.width + lane] = 0;
    }
}

/* Turns a column's dot products into f32 weights in place, and chooses the scale of their codes.
 * The softmax's sum is of the weights before they are rounded. */
static __attribute__((noinline)) void with_isa(softmax_column)(const ba_tile *tile,
                                                               const ba_step *step, column c,
                                                               index_range keys, const float *bias,
                                                               const block_scales *block,
                                                               float *scores, strip_weights *w) {
    const vec zero = vec_splat(0), to_log2 = vec_splat(tile->scoring.to_log2);
    vec rescale, sum[2] = {0}, scaled_sum[2] = {0}, peak[2] = {0}, heaviest = zero;
    const vec row_max = update_row_max(tile, step, c, keys, bias, scores, &rescale);
    const index_range all = round_out(keys, 2);
    fill_padding(c, keys, all, scores, -INFINITY);
    float room[BLOCK_KEYS * VEC];
    const float *keep = dropout_mask_of(step, c, all, room);
#pragma GCC unroll 2
    for (int j = all.begin; j < all.end; j += 2) {
        UNROLL
        for (int i = 0; i < 2; i++) {
            vec weight = weight_of(vec_load(scores + (j + i) * c.width), row_max, to_log2);
            sum[i] = vec_add(sum[i], weight);
            weight = after_dropout(weight, keep, j + i);
            vec_store(scores + (j + i) * c.width, weight);
            heaviest = max_of_magnitudes(heaviest, weight);
            const vec scaled = vec_mul(weight, vec_splat(block->value_scales[j + i]));
            scaled_sum[i] = vec_add(scaled_sum[i], scaled);
            peak[i] = max_of_magnitudes(peak[i], scaled);
        }
    }
    update_row_sum(step, c, rescale, vec_add(sum[0], sum[1]));

    const vec total = vec_add(scaled_sum[0], scaled_sum[1]);
    const vec largest = max_of_magnitudes(peak[0], peak[1]), never = vec_splat(INFINITY);
    const vec has_weight = vec_if_less(zero, total, vec_splat(1), zero);
    const vec uses_codes =
        vec_mul(has_weight, trusts_codes(step, c, keys, bias, block, vec_div(largest, heaviest)));
    const vec in_f32 = vec_sub(has_weight, uses_codes);
    vec scale = vec_max(vec_mul(total, vec_splat(1.0f / (float)WEIGHT_SUM)),
                        vec_mul(largest, vec_splat(1.0f / (float)WEIGHT_PEAK)));

    vec dominant = vec_if_less(vec_mul(total, vec_splat(DOMINANT_SHARE)),
                               vec_mul(largest, uses_codes), largest, never);
    dominant = vec_if_less(vec_load(step->state.sum + c.row), vec_mul(heaviest, vec_splat(4)),
                           dominant, never);
    if (count_less(dominant, never)) {
        with_isa(take_dominant)(c, keys, dominant, block, scores, w);
        /* What is left gets finer codes. The margin covers the rounding of `total`. */
        const vec rest = vec_sub(vec_mul(total, vec_splat(1 + 0x1p-16f)), largest);
        scale = vec_if_less(dominant, never, vec_mul(rest, vec_splat(1.0f / (float)WEIGHT_PEAK)),
                            scale);
    }
    scale = vec_max(scale, vec_splat(0x1p-120f));
    vec_store(w->rescale + c.lane, rescale);
    vec_store(w->scale + c.lane, vec_if_less(zero, uses_codes, scale, zero));
    vec_store(w->factor + c.lane, vec_div(uses_codes, scale));
    vec_store(w->in_f32 + c.lane, in_f32);
    w->has_codes |= count_less(zero, uses_codes) > 0;
    w->has_row_in_f32 |= count_less(zero, in_f32) > 0;
}

/* Copies the weights that go through f32, with zeros for the others. Returns the keys that have
 * any. */
static __attribute__((noinline)) index_range
with_isa(weights_in_f32)(const float *weights, ptrdiff_t width, index_range keys,
                         const block_scales *block, const strip_weights *w, float *to) {
    index_range found = {keys.end, keys.begin};
    for (int j = keys.begin; j < keys.end; j++) {
        const vec of_key = vec_splat(block->value_in_f32[j]);
        vec any = vec_splat(0);
        for (ptrdiff_t lane = 0; lane < width; lane += VEC) {
            const vec x = vec_mul(vec_load(weights + j * width + lane),
                                  max_of_magnitudes(of_key, vec_load(w->in_f32 + lane)));
            vec_store(to + j * width + lane, x);
            any = vec_max(x, any);
        }
        if (count_less(vec_splat(0), any)) found = (index_range){min_int(found.begin, j), j + 1};
    }
    return found;
}

/* A code is the integer part of a sum with 2^15 + 1/2, which leaves that part in bits 8 to 23. */
INLINE void round_strip_weights(float *weights, index_range pairs, const block_scales *block,
                                const strip_weights *w, const int vecs) {
    static const float dither[BLOCK_KEYS] = DITHERS(0x1p15f + 0.5f);
    const ptrdiff_t width = (ptrdiff_t)vecs * VEC;
    vec factor[STRIP_VECS];
    UNROLL
    for (ptrdiff_t v = 0; v < vecs; v++)
        factor[v] = vec_load(w->factor + v * VEC);
    for (ptrdiff_t pair = pairs.begin; pair < pairs.end; pair++) {
        UNROLL
        for (ptrdiff_t v = 0; v < vecs; v++) {
            vec codes[2];
            UNROLL
            for (ptrdiff_t i = 0, j = 2 * pair; i < 2; i++, j++)
                codes[i] = vec_fma(vec_mul(vec_load(weights + j * width + v * VEC),
                                           vec_splat(block->value_scales[j])),
                                   factor[v], vec_splat(dither[j]));
            vec_store(weights + pair * width + v * VEC, pair_middles(codes[0], codes[1]));
        }
    }
}

/* The weights become P^T in place, with a line for each pair of keys. */
static __attribute__((noinline)) void with_isa(round_weights)(float *weights, ptrdiff_t width,
                                                              index_range pairs,
                                                              const block_scales *block,
                                                              const strip_weights *w) {
    UNROLL
    for (int vecs = 1; vecs <= STRIP_VECS; vecs++)
        if (width == (ptrdiff_t)vecs * VEC) round_strip_weights(weights, pairs, block, w, vecs);
}

#endif
