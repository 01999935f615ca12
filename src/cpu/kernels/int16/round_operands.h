/* Rounds queries, keys and values to the formats of fixed_point.h.
 *
 * A word of a query or key pairs the channels e and e + words_of(dim). A word of V pairs the same
 * channel of two keys. */
#ifndef BA_CPU_ROUND_OPERANDS_H
#define BA_CPU_ROUND_OPERANDS_H

#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/common/strip.h"
#include "cpu/kernels/int16/fixed_point.h"
#include "cpu/kernels/simd/words_x86.h"

INLINE int words_of(int dim) { return (dim + 1) / 2; }

/* A length that is not finite becomes +inf, which no score limit allows. */
INLINE vec length_of(vec squares) {
    const vec length = vec_max(vec_splat(SHORTEST_LENGTH), vec_sqrt(squares));
    return vec_if_less(length, vec_splat(INFINITY), length, vec_splat(INFINITY));
}

/* ---- Queries ---- */

/* A strip's queries. The tile's are all there in f32, and then again as these lines. */
typedef struct strip_queries {
    float *floats, *words, *scales, *lengths;
} strip_queries;

INLINE strip_queries queries_at(const ba_tile *tile, const void *packed, column c) {
    float *floats = (float *)packed + column_offset(c, tile->dim);
    float *words = floats + (ptrdiff_t)tile->rows * round_up(tile->dim, BA_CHANNEL_PAD);
    float *scales = words + words_of(tile->dim) * c.width;
    return (strip_queries){floats, words, scales, scales + c.width};
}

INLINE void round_queries(const ba_tile *tile, void *packed, column c) {
    const strip_queries q = queries_at(tile, packed, c);
    const int words = words_of(tile->dim);
    vec squares[2] = {0}, peak = vec_splat(SHORTEST_LENGTH);
    for (int e = 0; e < 2 * words; e += 2) {
        const vec a = vec_load(q.floats + e * c.width), b = vec_load(q.floats + (e + 1) * c.width);
        squares[0] = vec_fma(a, a, squares[0]);
        squares[1] = vec_fma(b, b, squares[1]);
        peak = max_of_magnitudes(peak, max_of_magnitudes(vec_abs(a), vec_abs(b)));
    }
    const vec length = length_of(vec_add(squares[0], squares[1]));
    const vec factor =
        vec_min(vec_div(vec_splat(QUERY_LENGTH), length), vec_div(vec_splat(QUERY_PEAK), peak));
    vec_store(q.lengths, length);
    vec_store(q.scales, vec_div(vec_splat(1), factor));
    for (int e = 0; e < words; e++)
        vec_store(
            q.words + e * c.width,
            pair_low_halves(rounded_product(vec_load(q.floats + e * c.width), factor),
                            rounded_product(vec_load(q.floats + (e + words) * c.width), factor)));
}

/* ---- Keys and values ---- */

/* What rounding a block has found. Keys outside the step count as zeros. */
typedef struct block_scales {
    float key_scales[BLOCK_KEYS], key_lengths[BLOCK_KEYS];
    float value_scales[BLOCK_KEYS];  /* 0 for a value that goes through f32 */
    float value_in_f32[BLOCK_KEYS];  /* 1 for those, and else 0 */
    bool has_small_channel[BUNDLES]; /* see SMALL_CHANNEL */
    float typical_scale[BUNDLES];    /* the mean over its values, less the largest */
    bool has_value_in_f32;
} block_scales;

/* BUNDLE_KEYS rows of floats, `stride` apart and padded with zeros to whole vectors. */
typedef struct bundle {
    float *rows;
    ptrdiff_t stride;
    int first; /* its first key */
} bundle;

INLINE void widen_bundle(const ba_step *step, ba_rows cache, int channels, bundle b) {
    const int begin = max_int(step->begin - b.first, 0);
    const int end = min_int(step->end - b.first, BUNDLE_KEYS);
    if (end - begin < BUNDLE_KEYS)
        memset(b.rows, 0, sizeof(float) * BUNDLE_KEYS * (size_t)b.stride);
    cache.at += b.first;
    if (cache.scale.at) cache.scale.at += b.first;
    with_vec(ba_pack_cache_rows)(&cache, begin, end, 0, channels, b.rows, b.stride);
}

/* The loops over a bundle take VEC keys side by side, and a transposition then gives each a lane.
 */
static __attribute__((noinline)) void with_isa(round_keys)(bundle b, int dim, block_scales *found,
                                                           float *panel, ptrdiff_t stride) {
    const int words = words_of(dim);
    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        const float *rows = b.rows + key * b.stride;
        vec squares[VEC] = {0};
        for (int e = 0; e < dim; e += VEC) {
            UNROLL
            for (int i = 0; i < VEC; i++) {
                const vec x = vec_load(rows + i * b.stride + e);
                squares[i] = vec_fma(x, x, squares[i]);
            }
        }
        vec_transpose(squares);
        UNROLL
        for (int i = VEC - 1; i > 0; i--)
            squares[(i - 1) / 2] = vec_add(squares[(i - 1) / 2], squares[i]);
        const vec length = length_of(squares[0]);
        float factors[VEC];
        vec_store(factors, vec_div(vec_splat(KEY_LENGTH), length));
        vec_store(found->key_lengths + b.first + key, length);
        vec_store(found->key_scales + b.first + key,
                  vec_mul(length, vec_splat(1.0f / (float)KEY_LENGTH)));
        for (int i = 0; i < VEC; i++) {
            const float *from = rows + i * b.stride;
            float *to = panel + (b.first + key + i) * stride;
            const vec factor = vec_splat(factors[i]);
            for (int e = 0; e < words; e += VEC)
                vec_store(to + e,
                          pair_low_halves(rounded_product(vec_load(from + e), factor),
                                          rounded_product(vec_load(from + words + e), factor)));
        }
    }
}

/* Gives each value's largest magnitude, which is NaN if any is. */
INLINE void find_peaks(bundle b, int v_dim, float *peaks) {
    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        vec peak[VEC] = {0};
        for (int e = 0; e < v_dim; e += VEC) {
            UNROLL
            for (int i = 0; i < VEC; i++)
                peak[i] = max_of_magnitudes(peak[i],
                                            vec_abs(vec_load(b.rows + (key + i) * b.stride + e)));
        }
        vec_transpose(peak);
        UNROLL
        for (int i = VEC - 1; i > 0; i--)
            peak[(i - 1) / 2] = max_of_magnitudes(peak[(i - 1) / 2], peak[i]);
        vec_store(peaks + key, peak[0]);
    }
}

INLINE float typical_of(const float *peaks) {
    vec largest = vec_load(peaks), sum = vec_splat(0);
    for (int key = VEC; key < BUNDLE_KEYS; key += VEC)
        largest = vec_max(largest, vec_load(peaks + key));
    largest = vec_splat(vec_reduce_max(largest));
    int count = 0;
    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        const vec peak = vec_load(peaks + key);
        sum = vec_add(sum, vec_if_less(peak, largest, peak, vec_splat(0)));
        count += count_less(peak, largest);
    }
    return count ? vec_reduce_add(sum) / (float)count : vec_reduce_max(largest);
}

static __attribute__((noinline)) void
with_isa(round_values)(bundle b, int v_dim, block_scales *found, float *panel, ptrdiff_t stride) {
    const vec zero = vec_splat(0), one = vec_splat(1), small = vec_splat(SMALL_MEDIAN);
    float peaks[BUNDLE_KEYS], factors[BUNDLE_KEYS], small_channels[BUNDLE_KEYS];
    find_peaks(b, v_dim, peaks);
    found->typical_scale[b.first / BUNDLE_KEYS] = typical_of(peaks) * (1.0f / (float)VALUE_PEAK);
    for (int key = 0; key < BUNDLE_KEYS; key += VEC)
        vec_store(factors + key, vec_div(vec_splat(VALUE_PEAK), vec_max(vec_splat(SMALLEST_VALUE),
                                                                        vec_load(peaks + key))));

    /* Each key's count of small channels is kept in a lane of floats, and each channel's largest
     * code is not rounded, so that only a channel of zeros gives 0. */
    vec counts[BUNDLE_KEYS] = {0};
    int small_everywhere = 0;
    for (int e = 0; e < v_dim; e += VEC) {
        float *to = panel + b.first / 2 * stride + e;
        vec largest = zero;
        UNROLL
        for (int key = 0; key < BUNDLE_KEYS; key += 2) {
            vec codes[2];
            UNROLL
            for (int i = 0; i < 2; i++) {
                const vec code = vec_mul(vec_load(b.rows + (key + i) * b.stride + e),
                                         vec_splat(factors[key + i]));
                const vec size = vec_abs(code);
                codes[i] = vec_add(code, vec_splat(0x1.8p23f));
                largest = max_of_magnitudes(largest, size);
                counts[key + i] =
                    vec_if_less(size, small, vec_add(counts[key + i], one), counts[key + i]);
            }
            vec_store(to + key / 2 * stride, pair_low_halves(codes[0], codes[1]));
        }
        small_everywhere += count_less(vec_if_less(zero, largest, largest, vec_splat(INFINITY)),
                                       vec_splat(SMALL_CHANNEL));
    }
    found->has_small_channel[b.first / BUNDLE_KEYS] = small_everywhere;

    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        vec *own = counts + key;
        vec_transpose(own);
        UNROLL
        for (int i = VEC - 1; i > 0; i--)
            own[(i - 1) / 2] = vec_add(own[(i - 1) / 2], own[i]);
        vec_store(small_channels + key, own[0]);
    }
    const int padding = round_up(v_dim, VEC) - v_dim;
    const vec too_many =
        vec_splat((float)(padding + v_dim / 2 + 1)); // NOLINT(bugprone-integer-division)
    for (int key = 0; key < BUNDLE_KEYS; key += VEC) {
        const vec peak = vec_load(peaks + key);
        vec in_f32 = vec_if_less(vec_load(small_channels + key), too_many, zero, one);
        in_f32 = vec_if_less(peak, vec_splat(SMALLEST_VALUE), vec_if_less(zero, peak, one, zero),
                             in_f32);
        in_f32 = vec_if_less(peak, vec_splat(LARGEST_VALUE), in_f32, one);
        vec_store(found->value_in_f32 + b.first + key, in_f32);
        vec_store(
            found->value_scales + b.first + key,
            vec_if_less(zero, in_f32, zero, vec_mul(peak, vec_splat(1.0f / (float)VALUE_PEAK))));
        found->has_value_in_f32 |= count_less(zero, in_f32) > 0;
    }
}

#endif
