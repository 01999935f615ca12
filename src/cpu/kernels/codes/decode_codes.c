/* The decode kernel on the codes of a quantised cache, which it never widens to floats.
 *
 * The codes are exact, and so are their scales. What is rounded to 16 bits is each group of a
 * query, and each row's weights times a group's scales. Every step comes from one row alone, and a
 * key that the row does not see has no part in it. */
#include "cpu/kernels/codes/products.h"
#include "cpu/kernels/common/dither.h"
#include "runtime/arena.h"

/* A score's error is about 0.15 sqrt(D) times the scale, the query's largest step and the key's
 * largest number. Where that would pass 1e-3, the score also gets the product with what rounding
 * left of the query, which is then exact to 31 bits. */
#define SCORE_ERROR_LIMIT (1e-3 / 0.15)

/* A value with an outlier has a large scale, which leaves the other keys' weights few bits. Where
 * it costs them more than this factor, the row also gets the product with what their rounding left.
 */
#define SCALE_SPREAD_LIMIT 16.0f

/* A smaller peak counts as this, so that its step is a normal number. */
#define SMALLEST_PEAK 0x1p-111f

typedef struct scratch {
    unpacked cache;
    float *scores, *corrections; /* [row][key]; the scores become the weights */
    float *rescale;
    group_weights *weights; /* of a head's rows */
} scratch;

INLINE scratch lay_out(ba_arena *arena, int rows, int dim, int v_dim) {
    const int64_t groups = groups_in(max_int(dim, v_dim));
    scratch s = {0};
    s.cache.quads = ba_take(arena, groups * GROUP_WORDS, sizeof(float));
    s.cache.scales = ba_take(arena, groups * BLOCK_KEYS, sizeof(float));
    s.cache.offsets = ba_take(arena, groups * BLOCK_KEYS, sizeof(float));
    s.cache.halves = ba_take(arena, groups * GROUP_HALVES, sizeof(uint16_t));
    s.weights = ba_take(arena, QUAD_ROWS, sizeof *s.weights);
    s.rescale = ba_take(arena, round_up(rows, BA_ROW_PAD), sizeof(float));
    s.scores = ba_take(arena, (int64_t)rows * BLOCK_KEYS, sizeof(float));
    s.corrections = ba_take(arena, (int64_t)rows * BLOCK_KEYS, sizeof(float));
    s.cache.dense = ba_take(arena, groups * BLOCK_KEYS, (size_t)ba_row_bytes(BANDATTN_Q8_0, GROUP));
    return s;
}

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    ba_arena arena = {0};
    lay_out(&arena, rows, dim, v_dim);
    return arena.used;
}

/* The step for factors whose magnitudes have these maxima. It is NaN if any is. */
INLINE float step_for(vec peaks) {
    return largest_magnitude(max_of_magnitudes(peaks, vec_splat(SMALLEST_PEAK))) *
           (1 / (float)FACTOR_PEAK);
}

INLINE vec nearest_whole(vec x) {
    return vec_sub(vec_add(x, vec_splat(0x1.8p23f)), vec_splat(0x1.8p23f));
}

/* ---- Q K^T ---- */

/* The queries are [head][level][group][row]. Level 1 is what the rounding of level 0 left. */
INLINE query_group *queries_at(const ba_tile *tile, const void *packed, int head, int level) {
    return (query_group *)packed +
           (ptrdiff_t)(head * 2 + level) * groups_in(tile->dim) * tile->head_rows;
}

/* Leaves in x what the rounding has left. */
INLINE void round_query_group(vec *x, query_group *to) {
    vec peaks = vec_splat(0), sum = peaks;
    UNROLL
    for (int i = 0; i < GROUP / VEC; i++) {
        peaks = max_of_magnitudes(peaks, vec_abs(x[i]));
        sum = vec_add(sum, x[i]);
    }
    to->step = step_for(peaks);
    to->sum = vec_reduce_add(sum);
    UNROLL
    for (ptrdiff_t i = 0; i < GROUP / VEC; i++) {
        const vec rounded = nearest_whole(vec_mul(x[i], vec_splat(1 / to->step)));
        store_factors(to->factors + i * VEC / 2, in_order_of_keys(rounded));
        x[i] = vec_fma(rounded, vec_splat(-to->step), x[i]);
    }
}

static void with_isa(pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed) {
    for (int row = 0; row < tile->rows; row++) {
        for (int group = 0; group < groups_in(tile->dim); group++) {
            const int start = group_start(tile->dim, group);
            vec x[GROUP / VEC];
            UNROLL
            for (int i = 0; i < GROUP / VEC; i++) { /* channels of the group before count as 0 */
                const vec own = vec_mul(row_load(q, row, start + i * VEC, VEC),
                                        vec_splat(tile->scoring.q_scale));
                x[i] = vec_if_less(vec_count_from((float)(start + i * VEC)),
                                   vec_splat((float)(group * GROUP)), vec_splat(0), own);
            }
            for (int level = 0; level < 2; level++)
                round_query_group(x, queries_at(tile, packed, row / tile->head_rows, level) +
                                         (group * tile->head_rows + row % tile->head_rows));
        }
    }
}

static __attribute__((noinline)) void with_isa(qk_product)(const ba_tile *tile, const unpacked *k,
                                                           const query_group *q, index_range keys,
                                                           float *scores, stream *ahead) {
    const int rows = tile->head_rows, pass = rows_in_a_pass(rows);
    memset(scores, 0, sizeof *scores * BLOCK_KEYS * (size_t)rows);
    for (int group = 0; group < groups_in(tile->dim); group++, q += rows)
        for (ptrdiff_t row = 0; row < rows; row += pass)
            passes[min_int(pass, rows - (int)row)].add_scores(&(key_pass){
                k->quads + (ptrdiff_t)group * GROUP_WORDS, scales_of(k, tile->k_dtype, group),
                q + row, keys, scores + row * BLOCK_KEYS,
                take_sweep(ahead, (keys.end - keys.begin) / SLAB * (GROUP / 4))});
}

INLINE void add_key_offsets(const ba_tile *tile, const unpacked *k, const query_group *q,
                            index_range keys, float *scores) {
    for (ptrdiff_t group = 0; group < groups_in(tile->dim); group++) {
        for (ptrdiff_t row = 0; row < tile->head_rows; row++) {
            const vec sum = vec_splat(q[group * tile->head_rows + row].sum);
            float *own = scores + row * BLOCK_KEYS;
            for (ptrdiff_t j = keys.begin; j < keys.end; j += VEC)
                vec_store(own + j, vec_fma(sum, vec_load(k->offsets + group * BLOCK_KEYS + j),
                                           vec_load(own + j)));
        }
    }
}

INLINE float largest_step(const ba_tile *tile, const query_group *q, ptrdiff_t row) {
    float step = 0;
    for (ptrdiff_t group = 0; group < groups_in(tile->dim); group++)
        step = q[group * tile->head_rows + row].step > step ? q[group * tile->head_rows + row].step
                                                            : step;
    return step;
}

/* See SCORE_ERROR_LIMIT. Each score decides for itself. */
INLINE void correct_scores(const ba_tile *tile, const ba_step *step, const scratch *s, int head,
                           index_range keys, float *scores) {
    const query_group *q = queries_at(tile, step->queries, head, 0);
    const double scale = tile->scoring.unit * tile->scoring.dot_scale;
    const float limit =
        ba_normal_float(SCORE_ERROR_LIMIT / (scale * sqrt(tile->dim) * code_peak(tile->k_dtype)));
    float peaks[BLOCK_KEYS];
    vec highest = vec_splat(0);
    for (int j = keys.begin; j < keys.end; j += VEC) {
        vec peak = vec_splat(0);
        for (int group = 0; group < groups_in(tile->dim); group++)
            peak = max_of_magnitudes(
                peak, vec_abs(vec_load(scales_of(&s->cache, tile->k_dtype, group) + j)));
        vec_store(peaks + j, peak);
        highest = vec_if_less(highest, peak, peak, highest);
    }
    const float highest_peak = vec_reduce_max(highest);
    bool has_corrections = false;
    for (ptrdiff_t row = 0; row < tile->head_rows; row++) {
        const float q_step = largest_step(tile, q, row);
        if (!(q_step * highest_peak > limit)) continue;
        stream nothing = empty_stream();
        if (!has_corrections)
            with_isa(qk_product)(tile, &s->cache, queries_at(tile, step->queries, head, 1), keys,
                                 s->corrections, &nothing);
        has_corrections = true;
        for (ptrdiff_t j = keys.begin, at = row * BLOCK_KEYS + j; j < keys.end;
             j += VEC, at += VEC) {
            const vec x = vec_load(scores + at);
            vec_store(scores + at,
                      vec_if_less(vec_splat(limit), vec_mul(vec_splat(q_step), vec_load(peaks + j)),
                                  vec_add(x, vec_load(s->corrections + at)), x));
        }
    }
}

/* ---- P V ---- */

INLINE vec in_steps(vec scaled, float step, ptrdiff_t key) {
    static const float dither[BLOCK_KEYS] = DITHERS(0);
    return vec_fma(scaled, vec_splat(1 / step), vec_load(dither + key));
}

INLINE vec left_by_rounding(vec scaled, float step, ptrdiff_t key) {
    return vec_fma(nearest_whole(in_steps(scaled, step, key)), vec_splat(-step), scaled);
}

/* A small value beside a large one is the difference of a large code and a large offset. So that
 * the rounding of its weight cancels too, an offset within the codes' range counts as so many
 * codes. */
INLINE vec offsets_in_codes(const float *scales, const float *offsets) {
    const vec scale = vec_load(scales), offset = vec_load(offsets);
    return vec_if_less(vec_abs(offset), vec_mul(vec_abs(scale), vec_splat(32)),
                       vec_div(offset, scale), vec_splat(0));
}

/* The scaled weights stay in registers, so it takes the whole block. Those outside the step are 0.
 */
static __attribute__((noinline)) void with_isa(round_weights)(const float *weights, int rows,
                                                              const float *scales,
                                                              const float *offsets,
                                                              group_weights *to) {
    enum { VECS = BLOCK_KEYS / VEC };
    float in_codes[BLOCK_KEYS];
    for (ptrdiff_t j = 0; offsets && j < BLOCK_KEYS; j += VEC)
        vec_store(in_codes + j, offsets_in_codes(scales + j, offsets + j));
    for (ptrdiff_t row = 0; row < rows; row++, weights += BLOCK_KEYS) {
        vec scaled[VECS], peaks[2] = {0}, offset[2] = {0};
        UNROLL
        for (ptrdiff_t i = 0; i < VECS; i++) {
            scaled[i] = vec_mul(vec_load(weights + i * VEC), vec_load(scales + i * VEC));
            peaks[i % 2] = max_of_magnitudes(peaks[i % 2], vec_abs(scaled[i]));
        }
        const float step = step_for(max_of_magnitudes(peaks[0], peaks[1]));
        UNROLL
        for (ptrdiff_t i = 0; i < VECS; i++)
            store_factors(to[row].factors + i * VEC / 2, in_steps(scaled[i], step, i * VEC));
        to[row].step = step;
        to[row].offset = 0;
        if (!offsets) continue;
        UNROLL
        for (ptrdiff_t i = 0; i < VECS; i++) {
            offset[0] =
                vec_fma(vec_load(weights + i * VEC), vec_load(offsets + i * VEC), offset[0]);
            offset[1] = vec_fma(left_by_rounding(scaled[i], step, i * VEC),
                                vec_load(in_codes + i * VEC), offset[1]);
        }
        to[row].offset = vec_reduce_add(vec_sub(offset[0], offset[1]));
    }
}

INLINE float least_of(vec x) { return -vec_reduce_max(vec_sub(vec_splat(0), x)); }

/* If they do not, no row can pass SCALE_SPREAD_LIMIT. */
INLINE bool scales_spread(const float *scales, index_range keys) {
    vec most = vec_splat(0), least = vec_splat(INFINITY);
    for (ptrdiff_t j = keys.begin; j < keys.end; j += VEC) {
        const vec size = vec_abs(vec_load(scales + j));
        most = max_of_magnitudes(most, size);
        least = vec_min(least, size);
    }
    return !(largest_magnitude(most) <= SCALE_SPREAD_LIMIT * 0.99f * least_of(least));
}

/* See SCALE_SPREAD_LIMIT. Each row decides for itself, from the keys that it sees. */
static __attribute__((noinline)) void
with_isa(correct_values)(const float *weights, const float *scales, const float *offsets,
                         float step, const float *codes, index_range keys, float *acc) {
    vec heaviest = vec_splat(0), least = vec_splat(INFINITY);
    for (ptrdiff_t j = keys.begin; j < keys.end; j += VEC) {
        const vec weight = vec_load(weights + j);
        heaviest = vec_max(heaviest, weight);
        least =
            vec_if_less(vec_splat(0), weight, vec_min(least, vec_abs(vec_load(scales + j))), least);
    }
    if (!(step * (float)FACTOR_PEAK >
          SCALE_SPREAD_LIMIT * vec_reduce_max(heaviest) * least_of(least)))
        return;
    float left[BLOCK_KEYS], ones[BLOCK_KEYS], in_codes[BLOCK_KEYS];
    for (ptrdiff_t j = 0; j < BLOCK_KEYS; j += VEC) {
        vec_store(left + j,
                  left_by_rounding(vec_mul(vec_load(weights + j), vec_load(scales + j)), step, j));
        vec_store(ones + j, vec_splat(1));
        if (offsets) vec_store(in_codes + j, offsets_in_codes(scales + j, offsets + j));
    }
    group_weights rest;
    with_isa(round_weights)(left, 1, ones, offsets ? in_codes : NULL, &rest);
    for (ptrdiff_t e = 0; e < GROUP; e += SLAB)
        passes[1].add_values(&(value_pass){codes + e * (BLOCK_KEYS / 4), ones, &rest, keys, acc + e,
                                           0, (sweep){(uintptr_t)codes, 0}});
}

INLINE void pv_product(const ba_tile *tile, const ba_step *step, const scratch *s, int head,
                       index_range keys, stream *ahead) {
    const int32_t format = tile->v_dtype;
    const int rows = tile->head_rows, pass = rows_in_a_pass(rows);
    const ptrdiff_t stride = round_up(tile->v_dim, GROUP);
    for (int own = 0; own < rows; own += pass) {
        const int count = min_int(pass, rows - own);
        const ptrdiff_t row = head * rows + own;
        const float *weights = s->scores + row * BLOCK_KEYS;
        bool may_need_correction = false;
        for (ptrdiff_t group = 0; group < groups_in(tile->v_dim); group++) {
            const float *scales = scales_of(&s->cache, format, (int)group);
            const float *codes = s->cache.quads + group * GROUP_WORDS;
            float *acc = step->state.acc + row * stride + group * GROUP;
            const float *offsets =
                has_minimum(format) ? s->cache.offsets + group * BLOCK_KEYS : NULL;
            if (!group || format != BANDATTN_I8) {
                with_isa(round_weights)(weights, count, scales, offsets, s->weights);
                may_need_correction = scales_spread(scales, keys);
            }
            for (ptrdiff_t e = 0; e < GROUP; e += SLAB)
                passes[count].add_values(
                    &(value_pass){codes + e * (BLOCK_KEYS / 4), s->rescale + row, s->weights, keys,
                                  acc + e, stride, take_sweep(ahead, (keys.end - keys.begin) / 4)});
            for (ptrdiff_t r = 0; may_need_correction && r < count; r++)
                with_isa(correct_values)(weights + r * BLOCK_KEYS, scales, offsets,
                                         s->weights[r].step, codes, keys, acc + r * stride);
        }
    }
}

/* ---- Steps ---- */

/* The work on a step's keys prefetches the next step's, in the order of their addresses, and so
 * does that on its values. A whole step ahead, the order of the work no longer matters to the
 * memory. */
INLINE stream stream_of_next(const ba_tile *tile, const ba_prefetch_list *lists, int list,
                             int channels, index_range keys) {
    /* A pass prefetches once for each slab of quads. */
    const int pass_count = (tile->head_rows - 1) / rows_in_a_pass(tile->head_rows) + 1;
    const int fours = tile->heads * groups_in(channels) * (keys.end - keys.begin) / 4;
    return stream_over(&lists[list], 0, lists[list].rows,
                       fours * (UNPACK_PREFETCHES + pass_count * GROUP / SLAB));
}

static void with_isa(decode_step)(const ba_tile *tile, const ba_step *step) {
    ba_arena arena = ba_arena_at(step->scratch);
    const scratch s = lay_out(&arena, tile->rows, tile->dim, tile->v_dim);
    const index_range keys = round_out((index_range){step->begin, step->end}, SLAB);
    ba_prefetch_list lists[STREAM_LISTS];
    list_stream(tile, step, lists);

    stream ahead = stream_of_next(tile, lists, NEXT_KEYS, tile->dim, keys);
    for (int head = 0; head < tile->heads; head++) {
        const query_group *q = queries_at(tile, step->queries, head, 0);
        float *scores = s.scores + (ptrdiff_t)head * tile->head_rows * BLOCK_KEYS;
        with_isa(unpack)(step, rows_of_head(&step->k, head), tile->dim, keys, true, &s.cache,
                         &ahead);
        with_isa(qk_product)(tile, &s.cache, q, keys, scores, &ahead);
        correct_scores(tile, step, &s, head, keys, scores);
        if (has_minimum(tile->k_dtype)) add_key_offsets(tile, &s.cache, q, keys, scores);
    }
    with_isa(softmax_rows)(tile, step, keys, s.scores, s.rescale);
    if (keys.end - keys.begin <
        BLOCK_KEYS) { /* for round_weights; the scores outside are 0 already */
        const size_t bytes = sizeof(float) * BLOCK_KEYS * (size_t)groups_in(tile->v_dim);
        memset(s.cache.scales, 0, bytes);
        memset(s.cache.offsets, 0, bytes);
    }
    ahead = stream_of_next(tile, lists, NEXT_VALUES, tile->v_dim, keys);
    for (int head = 0; head < tile->heads; head++) {
        with_isa(unpack)(step, rows_of_head(&step->v, head), tile->v_dim, keys, false, &s.cache,
                         &ahead);
        pv_product(tile, step, &s, head, keys, &ahead);
    }
}

/* The accumulator is [row][group][channel of the group]. */
static bool with_isa(store_rows)(const ba_tile *tile, const ba_state *state, const ba_rows *out) {
    const int channels = round_up(tile->v_dim, GROUP);
    vec flags = vec_splat(0);
    for (int row = 0; row < tile->rows; row++) {
        for (int e = 0; out->at[row] && e < channels; e += VEC) {
            const vec x = vec_load(state->acc + (ptrdiff_t)row * channels + e);
            flags = flag_non_finite(x, flags);
            row_store(out, row, group_start(tile->v_dim, e / GROUP) + e % GROUP, VEC,
                      normalize(x, vec_splat(state->sum[row])));
        }
    }
    return none_flagged(flags);
}

static void with_isa(merge_rows)(const ba_tile *tile, const ba_state *into, const ba_state *from) {
    const ptrdiff_t channels = round_up(tile->v_dim, GROUP);
    merge_factors factors;
    for (int row = 0; row < tile->rows; row++) {
        merge_row_sums(tile, into, from, row, &factors);
        merge_channels(into, from, &factors, row, row * channels, channels);
    }
}

const ba_kernel table_for_isa(ba_decode) = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = 1,
    .strip_rows = 1,
    .tile_rows = 32,
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_queries),
    .step = with_isa(decode_step),
    .merge = with_isa(merge_rows),
    .store = with_isa(store_rows),
};
