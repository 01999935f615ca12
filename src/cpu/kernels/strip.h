/* The transposed layout of the prefill kernels: each lane is a row.
 *
 * Each head of a tile is cut into strips of STRIP_ROWS rows, the last of which may be narrower. A
 * strip's queries, scores and outputs are matrices with one line per channel or key, and a column
 * is one vector of each line. Maxima and sums then need no reduction across lanes, and no row's
 * arithmetic depends on its neighbours. */
#ifndef BA_CPU_STRIP_H
#define BA_CPU_STRIP_H

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/softmax.h"

enum { STRIP_ROWS = STRIP_VECS * VEC };

typedef struct key_span {
    int first, last;
} key_span;

/* Out to multiples of `step` from the start of the block, for instructions that take several keys
 * at once. A key then has the same companions in every call. */
INLINE key_span widened(key_span keys, int step) {
    return (key_span){keys.first / step * step, round_up(keys.last, step)};
}

/* VEC rows of a strip, from `row` on. */
typedef struct column {
    int row, lane;   /* in the tile, and in the strip */
    ptrdiff_t width; /* of the strip: floats from line to line */
} column;

INLINE column column_at(const ba_tile *tile, int row) {
    const int in_head = row % tile->head_rows, lane = in_head % STRIP_ROWS;
    return (column){row, lane, min_int(STRIP_ROWS, tile->head_rows - (in_head - lane))};
}

/* The column's place in a tile's matrix with `channels` lines. */
INLINE ptrdiff_t column_offset(column c, int channels) {
    return (ptrdiff_t)(c.row - c.lane) * round_up(channels, BA_CHANNEL_PAD) + c.lane;
}

/* Writes the elements first..last of the column's rows, times a factor, as the same lines of `to`.
 * Up to VEC - 1 lines after them become 0. */
INLINE void load_column(const ba_rows *given, column c, int first, int last, vec factor,
                        float *to) {
    const ba_rows rows = *given;
    for (int e = first; e < last; e += VEC) {
        vec v[VEC];
        UNROLL
        for (int i = 0; i < VEC; i++)
            v[i] = row_load(&rows, c.row + i, e, last - e);
        vec_transpose(v);
        UNROLL
        for (int i = 0; i < VEC; i++)
            vec_store(to + (e + i) * c.width, vec_mul(v[i], factor));
    }
}

/* The other way: VEC lines become up to n elements, from e on, of the rows that have an address. */
INLINE void store_column(const ba_rows *rows, int row, int e, int n, vec *lines) {
    vec_transpose(lines);
    UNROLL
    for (int i = 0; i < VEC; i++)
        if (rows->at[row + i]) row_store(rows, row + i, e, n, lines[i]);
}

/* The keys of the step that the band lets any of `count` rows see. */
INLINE key_span keys_in_band(const ba_step *step, int row, int count) {
    if (!step->lo) return (key_span){step->first, step->last};
    vec lo = vec_load(step->lo + row), hi = vec_load(step->hi + row);
    for (int r = row + VEC; r < row + count; r += VEC) {
        lo = vec_min(lo, vec_load(step->lo + r));
        hi = vec_max(hi, vec_load(step->hi + r));
    }
    return (key_span){(int)-vec_reduce_max(vec_sub(vec_splat(0), lo)), (int)vec_reduce_max(hi)};
}

/* Room for the mask of a strip, in lines: a shared mask takes one float per key instead. */
#define BIAS_LINES(block_keys) ((block_keys) + VEC)

/* Loads a strip's mask for the keys, and says whether it lets any be seen. */
static bool load_bias(const ba_step *step, column c, key_span keys, float *bias) {
    vec seen = vec_splat(0);
    if (step->mask_is_shared) {
        for (int j = keys.first; j < keys.last; j += VEC)
            vec_store(bias + j, row_load(&step->mask, 0, j, keys.last - j));
        for (int j = keys.first; j < keys.last; j++)
            if (bias[j] != -INFINITY) return true;
        return false;
    }
    for (; c.lane < c.width; c.row += VEC, c.lane += VEC)
        load_column(&step->mask, c, keys.first, keys.last, vec_splat(1), bias + c.lane);
    for (ptrdiff_t at = keys.first * c.width; at < keys.last * c.width; at += VEC)
        seen = vec_if_less(vec_load(bias + at), vec_splat(-FLT_MAX), seen, vec_splat(1));
    return vec_reduce_max(seen) > 0;
}

/* With a softcap, `cap_slopes` may ask for its derivative, laid out like the scores. */
INLINE void shape_column(const ba_tile *tile, const ba_step *step, column c, key_span keys,
                         const float *bias, float *scores, float *cap_slopes) {
    const ba_scoring scoring = tile->scoring;
    const bool alibi = step->slopes, masked = step->mask.at, shared = step->mask_is_shared;
    const vec slope = alibi ? vec_load(step->slopes + c.row) : vec_splat(0);
    const vec position = alibi ? vec_load(step->position + c.row) : vec_splat(0);
    vec key = vec_splat((float)keys.first);
    for (int j = keys.first; j < keys.last; j++, key = vec_add(key, vec_splat(1))) {
        const vec dot = vec_load(scores + j * c.width);
        vec x = score_of_dot(&scoring, dot);
        if (cap_slopes && scoring.cap_scale != 0)
            vec_store(cap_slopes + j * c.width, cap_slope_at(&scoring, dot));
        if (alibi) x = score_with_alibi(x, slope, position, key);
        if (masked)
            x = score_with_bias(
                &scoring, x, shared ? vec_splat(bias[j]) : vec_load(bias + j * c.width + c.lane));
        vec_store(scores + j * c.width, x);
    }
}

/* Masks the two fringes of the keys; those between them are seen by every row. */
INLINE void mask_column(const ba_step *step, column c, key_span keys, float *scores) {
    const vec lo = vec_load(step->lo + c.row), hi = vec_load(step->hi + c.row);
    const int all_from = (int)vec_reduce_max(lo);
    const int all_to = (int)-vec_reduce_max(vec_sub(vec_splat(0), hi));
    for (int j = keys.first; j < keys.last; j++) {
        if (j >= all_from && j < all_to) {
            j = all_to - 1;
            continue;
        }
        float *x = scores + j * c.width;
        vec_store(x, score_in_band(vec_load(x), vec_splat((float)j), lo, hi));
    }
}

/* Turns a column's dot products into scores and raises its maximum. Returns the pivot for the new
 * weights, and in `decay` the factor for everything summed so far. */
INLINE vec score_column(const ba_tile *tile, const ba_step *step, column c, key_span keys,
                        const float *bias, float *scores, vec *decay) {
    if (scores_need_shaping(tile, step)) shape_column(tile, step, c, keys, bias, scores, NULL);
    if (step->lo) mask_column(step, c, keys, scores);

    const vec old = vec_load(step->state.max + c.row);
    vec max[4] = {old, old, old, old};
    int j = keys.first;
    for (; j + 4 <= keys.last; j += 4) {
        UNROLL
        for (int i = 0; i < 4; i++)
            max[i] = vec_max(vec_load(scores + (j + i) * c.width), max[i]);
    }
    for (; j < keys.last; j++)
        max[0] = vec_max(vec_load(scores + j * c.width), max[0]);
    const vec top = vec_max(vec_max(max[0], max[1]), vec_max(max[2], max[3]));
    vec_store(step->state.max + c.row, top);
    *decay = weight_of(old, pivot_of(top), vec_splat(tile->scoring.to_log2));
    return pivot_of(top);
}

/* Sets the lines of the keys that widening added. */
INLINE void fill_margins(column c, key_span keys, key_span all, float *lines, float value) {
    for (int j = all.first; j < keys.first; j++)
        vec_store(lines + j * c.width, vec_splat(value));
    for (int j = keys.last; j < all.last; j++)
        vec_store(lines + j * c.width, vec_splat(value));
}

INLINE void add_to_sums(const ba_step *step, column c, vec decay, vec weights) {
    float *sum = step->state.sum + c.row;
    vec_store(sum, vec_fma(vec_load(sum), decay, weights));
}

static __attribute__((unused)) void fold_strips(const ba_tile *tile, const ba_state *into,
                                                const ba_state *from) {
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        float *a = into->out + column_offset(c, tile->v_dim);
        const float *b = from->out + column_offset(c, tile->v_dim);
        vec own, other;
        fold_totals(tile, into, from, row, &own, &other);
        for (ptrdiff_t at = 0, end = tile->v_dim * c.width; at < end; at += c.width)
            vec_store(a + at, vec_fma(vec_load(a + at), own, vec_mul(vec_load(b + at), other)));
    }
}

static __attribute__((unused)) void store_strips(const ba_tile *tile, const ba_state *state,
                                                 const ba_rows *given) {
    const ba_rows out = *given;
    const int rows = tile->rows, v_dim = tile->v_dim;
    for (int row = 0; row < rows; row += VEC) {
        const column c = column_at(tile, row);
        const float *from = state->out + column_offset(c, v_dim);
        const vec sum = vec_load(state->sum + row);
        for (int e = 0; e < v_dim; e += VEC) {
            vec v[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++)
                v[i] = normalised(vec_load(from + (e + i) * c.width), sum);
            store_column(&out, row, e, v_dim - e, v);
        }
    }
}

#endif
