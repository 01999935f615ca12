/* The transposed layout of the prefill kernels, in which each vector lane is a row.
 *
 * The rows on each KV head of a tile are divided into strips of STRIP_ROWS, the last of which may
 * be narrower. A strip's Q^T, S^T and O^T are matrices with one line for each channel or key. A
 * column is one vector of each line. The softmax then needs no reduction across lanes, and no row's
 * arithmetic depends on its neighbours. */
#ifndef BA_CPU_STRIP_H
#define BA_CPU_STRIP_H

#include "cpu/kernels/common/prefetch.h"
#include "cpu/kernels/common/softmax.h"

enum { STRIP_ROWS = STRIP_VECS * VEC };

/* VEC rows of a strip, from `row` on. */
typedef struct column {
    int row, lane;   /* in the tile, and in the strip */
    ptrdiff_t width; /* of the strip: floats from line to line */
} column;

INLINE column column_at(const ba_tile *tile, int row) {
    const int in_head = row % tile->head_rows, lane = in_head % STRIP_ROWS;
    return (column){row, lane, min_int(STRIP_ROWS, tile->head_rows - (in_head - lane))};
}

/* The column's offset in a tile's matrix with `channels` lines. */
INLINE ptrdiff_t column_offset(column c, int channels) {
    return (ptrdiff_t)(c.row - c.lane) * round_up(channels, BA_CHANNEL_PAD) + c.lane;
}

INLINE void load_square(const ba_rows *rows, column c, int e, int n, vec factor, float *to) {
    vec v[VEC];
    UNROLL
    for (int i = 0; i < VEC; i++)
        v[i] = row_load(rows, c.row + i, e, n);
    vec_transpose(v);
    UNROLL
    for (int i = 0; i < VEC; i++)
        vec_store(to + (e + i) * c.width, vec_mul(v[i], factor));
}

/* Writes the elements begin <= e < end of the column's rows, times a factor, as the same lines of
 * `to`. Up to VEC - 1 lines after them become 0. */
INLINE void load_column(const ba_rows *given, column c, int begin, int end, vec factor, float *to) {
    const ba_rows rows = *given;
    for (int e = begin; e < end; e += VEC)
        load_square(&rows, c, e, end - e, factor, to);
}

INLINE void load_whole_squares(const ba_rows *given, column c, int end, vec factor, float *to,
                               const int32_t dtype) {
    const ba_rows q = with_type(given, dtype);
    for (int e = 0; dtype && e < end; e += VEC)
        load_square(&q, c, e, VEC, factor, to);
}

/* Writes a column of Q^T in f32. */
INLINE void pack_query_column(const ba_tile *tile, const ba_rows *q, column c, float *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    const int whole = dense_channels(q, tile->dim, VEC);
    float *to = packed + column_offset(c, tile->dim);
    WITH_FLOAT_TYPE(q->dtype, load_whole_squares, q, c, whole, factor, to);
    load_column(q, c, whole, tile->dim, factor, to);
}

/* The reverse of load_square: stores VEC lines as up to n elements, from e on, of the rows that
 * have an address.
 */
INLINE void store_column(const ba_rows *rows, int row, int e, int n, vec *lines) {
    vec_transpose(lines);
    UNROLL
    for (int i = 0; i < VEC; i++)
        if (rows->at[row + i]) row_store(rows, row + i, e, n, lines[i]);
}

/* The keys of the step that the band lets any of `count` rows see. */
INLINE index_range keys_in_band(const ba_step *step, int row, int count) {
    if (!step->lo) return (index_range){step->begin, step->end};
    vec lo = vec_load(step->lo + row), hi = vec_load(step->hi + row);
    for (int r = row + VEC; r < row + count; r += VEC) {
        lo = vec_min(lo, vec_load(step->lo + r));
        hi = vec_max(hi, vec_load(step->hi + r));
    }
    return (index_range){(int)-vec_reduce_max(vec_sub(vec_splat(0), lo)), (int)vec_reduce_max(hi)};
}

/* Room for the mask of a strip, in lines: a shared mask takes one float per key instead. */
#define BIAS_LINES(block_keys) ((block_keys) + VEC)

/* Loads a strip's mask for the keys. Returns false if it hides all of them. */
static __attribute__((unused)) bool with_isa(load_bias)(const ba_step *step, column c,
                                                        index_range keys, float *bias) {
    vec seen = vec_splat(0);
    if (step->mask_is_shared) {
        for (int j = keys.begin; j < keys.end; j += VEC)
            vec_store(bias + j, row_load(&step->mask, 0, j, keys.end - j));
        for (int j = keys.begin; j < keys.end; j++)
            if (bias[j] != -INFINITY) return true;
        return false;
    }
    for (; c.lane < c.width; c.row += VEC, c.lane += VEC)
        load_column(&step->mask, c, keys.begin, keys.end, vec_splat(1), bias + c.lane);
    for (ptrdiff_t at = keys.begin * c.width; at < keys.end * c.width; at += VEC)
        seen = vec_if_less(vec_load(bias + at), vec_splat(-FLT_MAX), seen, vec_splat(1));
    return vec_reduce_max(seen) > 0;
}

/* Applies the softcap, ALiBi and the mask's bias. If `cap_slopes` is given, it receives the
 * softcap's derivative, laid out like the scores. */
INLINE void modify_column_scores(const ba_tile *tile, const ba_step *step, column c,
                                 index_range keys, const float *bias, float *scores,
                                 float *cap_slopes) {
    const ba_scoring scoring = tile->scoring;
    const bool alibi = step->slopes, masked = step->mask.at, shared = step->mask_is_shared;
    const vec slope = alibi ? vec_load(step->slopes + c.row) : vec_splat(0);
    const vec position = alibi ? vec_load(step->position + c.row) : vec_splat(0);
    const vec bias_scale =
        step->bias_scales ? vec_load(step->bias_scales + c.row) : vec_splat(scoring.bias_scale);
    const float *offsets = step->key_offsets;
    vec key = vec_splat((float)keys.begin);
    for (int j = keys.begin; j < keys.end; j++, key = vec_add(key, vec_splat(1))) {
        const vec dot = vec_load(scores + j * c.width);
        vec x = score_of_dot(&scoring, dot);
        if (cap_slopes && scoring.cap_scale != 0)
            vec_store(cap_slopes + j * c.width, cap_slope_at(&scoring, dot));
        if (alibi) x = score_with_alibi(x, slope, position, offsets ? vec_splat(offsets[j]) : key);
        if (masked)
            x = score_with_bias(
                x, shared ? vec_splat(bias[j]) : vec_load(bias + j * c.width + c.lane), bias_scale);
        vec_store(scores + j * c.width, x);
    }
}

/* Applies the band. Only the keys at the two ends need it, since every row sees those between. */
INLINE void mask_column(const ba_step *step, column c, index_range keys, float *scores) {
    const vec lo = vec_load(step->lo + c.row), hi = vec_load(step->hi + c.row);
    const int all_begin = (int)vec_reduce_max(lo);
    const int all_end = (int)-vec_reduce_max(vec_sub(vec_splat(0), hi));
    for (int j = keys.begin; j < keys.end; j++) {
        if (j >= all_begin && j < all_end) {
            j = all_end - 1;
            continue;
        }
        float *x = scores + j * c.width;
        vec_store(x, score_in_band(vec_load(x), vec_splat((float)j), lo, hi));
    }
}

/* The first half of the online softmax: turns a column's dot products into scores, and updates its
 * running maximum. Returns what to subtract from the scores, and sets the rescale factor for the
 * running sum and the accumulator. */
INLINE vec update_row_max(const ba_tile *tile, const ba_step *step, column c, index_range keys,
                          const float *bias, float *scores, vec *rescale) {
    if (modifies_scores(tile, step)) modify_column_scores(tile, step, c, keys, bias, scores, NULL);
    if (step->lo) mask_column(step, c, keys, scores);

    const vec old_max = vec_load(step->state.max + c.row);
    vec max[4] = {old_max, old_max, old_max, old_max};
    int j = keys.begin;
    for (; j + 4 <= keys.end; j += 4) {
        UNROLL
        for (int i = 0; i < 4; i++)
            max[i] = vec_max(vec_load(scores + (j + i) * c.width), max[i]);
    }
    for (; j < keys.end; j++)
        max[0] = vec_max(vec_load(scores + j * c.width), max[0]);
    const vec new_max = vec_max(vec_max(max[0], max[1]), vec_max(max[2], max[3]));
    vec_store(step->state.max + c.row, new_max);
    *rescale = weight_of(old_max, finite_max(new_max), vec_splat(tile->scoring.to_log2));
    return finite_max(new_max);
}

/* Fills the lines of the keys that round_out added. */
INLINE void fill_padding(column c, index_range keys, index_range all, float *lines, float value) {
    for (int j = all.begin; j < keys.begin; j++)
        vec_store(lines + j * c.width, vec_splat(value));
    for (int j = keys.end; j < all.end; j++)
        vec_store(lines + j * c.width, vec_splat(value));
}

INLINE vec total_of_sums(const vec *sum) {
    return vec_add(vec_add(sum[0], sum[1]), vec_add(sum[2], sum[3]));
}

INLINE void update_row_sum(const ba_step *step, column c, vec rescale, vec weights) {
    float *sum = step->state.sum + c.row;
    vec_store(sum, vec_fma(vec_load(sum), rescale, weights));
}

static __attribute__((unused)) void
with_isa(merge_strips)(const ba_tile *tile, const ba_state *into, const ba_state *from) {
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        float *a = into->acc + column_offset(c, tile->v_dim);
        const float *b = from->acc + column_offset(c, tile->v_dim);
        vec own, other;
        merge_max_and_sum(tile, into, from, row, &own, &other);
        for (ptrdiff_t at = 0, end = tile->v_dim * c.width; at < end; at += c.width)
            vec_store(a + at, vec_fma(vec_load(a + at), own, vec_mul(vec_load(b + at), other)));
    }
}

/* Returns the flags of flag_non_finite. */
INLINE vec store_square(const ba_rows *out, column c, int e, int n, const float *acc, vec sum) {
    vec v[VEC], flags = vec_splat(0);
    UNROLL
    for (int i = 0; i < VEC; i++) {
        const vec x = vec_load(acc + (e + i) * c.width);
        flags = flag_non_finite(x, flags);
        v[i] = normalize(x, sum);
    }
    store_column(out, c.row, e, n, v);
    return flags;
}

INLINE void store_whole_squares(const ba_rows *given, column c, int end, const float *acc, vec sum,
                                vec *flags, const int32_t dtype) {
    const ba_rows out = with_type(given, dtype);
    for (int e = 0; dtype && e < end; e += VEC)
        *flags = vec_add(*flags, store_square(&out, c, e, VEC, acc, sum));
}

static __attribute__((unused)) bool
with_isa(store_strips)(const ba_tile *tile, const ba_state *state, const ba_rows *given) {
    const ba_rows out = *given;
    const int rows = tile->rows, v_dim = tile->v_dim, whole = dense_channels(&out, v_dim, VEC);
    vec flags = vec_splat(0);
    for (int row = 0; row < rows; row += VEC) {
        const column c = column_at(tile, row);
        const float *acc = state->acc + column_offset(c, v_dim);
        const vec sum = vec_load(state->sum + row);
        WITH_FLOAT_TYPE(out.dtype, store_whole_squares, &out, c, whole, acc, sum, &flags);
        for (int e = whole; e < v_dim; e += VEC)
            flags = vec_add(flags, store_square(&out, c, e, v_dim - e, acc, sum));
    }
    return none_flagged(flags);
}

#endif
