/* The backward kernel, written once over the multipliers. A strip of rows goes through
 *
 *     S^T = K Q^T      dP^T = V dO^T      dQ^T += K^T dS^T
 *
 * with a row in each lane, as in the forward pass. It leaves P^T and dS^T in two panels, and a
 * group of strips then goes through
 *
 *     dV += P^T dO     dK += dS^T Q
 *
 * with a channel in each lane. Beside what backward_operands.h needs, the including file defines:
 *
 *   BLOCK_KEYS, GROUP_ROWS, TILE_ROWS
 *   multiply_ranges(c, left, stride, lines, right, depth, width, adds, ahead)
 *   multiply_transposed(...)   the same with the left's axes exchanged, if it has LEFT_TRANSPOSES
 */
#ifndef BA_CPU_BACKWARD_STEP_H
#define BA_CPU_BACKWARD_STEP_H

#include "cpu/kernels/backward_operands.h"
#include "runtime/arena.h"

enum { STRIP_FLOATS = BLOCK_KEYS * STRIP_ROWS };

typedef struct scratch {
    /* Of one strip, with a line for each key. */
    float *scores, *d_weights;
    float *bias; /* the mask, and then its gradient */
    float *cap_slopes, *factors;
    float *d_scores_right;

    matrix weights, d_scores;      /* of a group */
    matrix k, v, k_turned;         /* of the step */
    matrix q_turned, d_out_turned; /* of the tile: rows are lanes */
    matrix q, d_out;               /* channels are */
    float *d_q;
} scratch;

INLINE matrix take_left(ba_arena *arena, int lines, int depth) {
    return (matrix){ba_take(arena, padded(lines) * left_stride(depth), sizeof(float)), depth, 0};
}

INLINE matrix take_right(ba_arena *arena, int depth, int lanes) {
    depth = round_up(depth, PATCH);
    return (matrix){ba_take(arena, depth * padded(lanes) / PER_WORD, sizeof(float)), depth, lanes};
}

static scratch lay_out(ba_arena *arena, int rows, int dim, int v_dim) {
    scratch s = {0};
    s.scores = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.d_weights = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.bias = ba_take(arena, (int64_t)BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS, sizeof(float));
    s.cap_slopes = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.factors = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.d_scores_right = PER_WORD == 1 ? s.d_weights : take_right(arena, BLOCK_KEYS, STRIP_ROWS).at;
    s.weights = take_left(arena, BLOCK_KEYS, GROUP_ROWS);
    s.d_scores = take_left(arena, BLOCK_KEYS, GROUP_ROWS);
    s.k = take_left(arena, BLOCK_KEYS, dim);
    s.v = take_left(arena, BLOCK_KEYS, v_dim);
#ifndef LEFT_TRANSPOSES
    s.k_turned = take_left(arena, dim, BLOCK_KEYS);
#endif
    s.q_turned = take_right(arena, dim, rows);
    s.d_out_turned = take_right(arena, v_dim, rows);
    s.q = take_right(arena, rows, dim);
    s.d_out = take_right(arena, rows, v_dim);
    s.d_q = ba_take(arena, rows * padded(dim), sizeof(float));
    return s;
}

INLINE scratch scratch_in(void *memory, const ba_tile *tile) {
    return lay_out(&(ba_arena){memory, 0}, tile->rows, tile->dim, tile->v_dim);
}

static size_t scratch_bytes(int dim, int v_dim) {
    ba_arena arena = {0};
    lay_out(&arena, TILE_ROWS, dim, v_dim);
    return arena.used;
}

/* ---- Rows in ---- */

/* Rows may lie far apart, so each loop over them asks for those that come a little later. */
INLINE void prefetch_row(const ba_rows *rows, int row, int count, int channels) {
    enum { AHEAD = 8 };
    if (row + AHEAD < count && rows->at[row + AHEAD] && rows_are_dense(rows))
        prefetch_bytes(row_at(rows, row + AHEAD, 0), channels * ba_dtype_size(rows->dtype));
}

static void dot_rows(const ba_tile *tile, const ba_rows *given_a, const ba_rows *given_b,
                     float *dots) {
    const ba_rows a = *given_a, b = *given_b;
    for (int row = 0; row < tile->rows; row++) {
        vec sum = vec_splat(0);
        prefetch_row(&a, row, tile->rows, tile->v_dim);
        prefetch_row(&b, row, tile->rows, tile->v_dim);
        for (int e = 0, left = b.at[row] ? tile->v_dim : 0; left > 0; e += VEC, left -= VEC)
            sum = vec_fma(row_load(&a, row, e, left), row_load(&b, row, e, left), sum);
        dots[row] = vec_reduce_add(sum);
    }
}

static void load(const ba_tile *tile, const ba_rows *q, const ba_rows *d_out, void *memory) {
    const scratch s = scratch_in(memory, tile);
    const key_span rows = {0, tile->rows};
    pack(s.q, q, rows, tile->dim, false, 1);
    pack(s.q_turned, q, rows, tile->dim, true, tile->scoring.q_scale);
    pack(s.d_out, d_out, rows, tile->v_dim, false, 1);
    pack(s.d_out_turned, d_out, rows, tile->v_dim, true, 1);
    memset(s.d_q, 0, sizeof(float) * (size_t)(tile->rows * padded(tile->dim)));
}

/* ---- A strip ---- */

INLINE key_span whole(int count) { return (key_span){0, round_up(count, KEY_STEP)}; }

/* The keys that the strip may see, or none. Its mask for them is then in `bias`. */
INLINE key_span keys_of_strip(const ba_step *step, const scratch *s, column strip) {
    const key_span keys = keys_in_band(step, strip.row, (int)strip.width);
    const bool sees =
        keys.first < keys.last && (!step->mask.at || load_bias(step, strip, keys, s->bias));
    return sees ? keys : (key_span){0, 0};
}

INLINE void dot_strip(float *c, matrix left, matrix right, column strip, key_span keys,
                      prefetcher *ahead) {
    multiply_ranges(c, left.at, left_stride(left.depth), keys, strip_at(right, strip.row),
                    whole(left.depth), strip.width, false, ahead);
}

static void measure(const ba_tile *tile, const ba_step *step) {
    const scratch s = scratch_in(step->scratch, tile);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    prefetcher ahead = {0};
    float *deltas = step->state.out;
    pack(s.k, &step->k, (key_span){step->first, step->last}, tile->dim, false, 1);
    if (deltas) pack(s.v, &step->v, (key_span){step->first, step->last}, tile->v_dim, false, 1);
    for (int row = 0; row < tile->rows; row += STRIP_ROWS) {
        const column strip = column_at(tile, row);
        const key_span keys = keys_of_strip(step, &s, strip);
        if (keys.first == keys.last) continue;
        const key_span all = widened(keys, KEY_STEP);
        dot_strip(s.scores, s.k, s.q_turned, strip, all, &ahead);
        if (deltas) dot_strip(s.d_weights, s.v, s.d_out_turned, strip, all, &ahead);
        for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC) {
            vec decay, sum = vec_splat(0), delta = vec_splat(0);
            const vec pivot = score_column(tile, step, c, keys, s.bias, s.scores + c.lane, &decay);
            for (int j = keys.first; j < keys.last; j++) {
                const ptrdiff_t at = j * c.width + c.lane;
                const vec weight = weight_of(vec_load(s.scores + at), pivot, to_log2);
                sum = vec_add(sum, weight);
                if (deltas) delta = vec_fma(weight, vec_load(s.d_weights + at), delta);
            }
            add_to_sums(step, c, decay, sum);
            if (deltas) vec_store(deltas + c.row, vec_fma(vec_load(deltas + c.row), decay, delta));
        }
    }
}

/* What lies between a score and the plain case. */
typedef struct extras {
    bool capped, dropped, to_mask;
} extras;

/* Scores and dP^T of a patch's width become P^T and dS^T, packed for the three last products. */
INLINE void differentiate_as(const ba_tile *tile, const ba_backward_step *back,
                             const scratch *given, column c, key_span keys, const extras has) {
    const scratch s = *given;
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    vec pivot[CELL_VECS], shift[CELL_VECS], delta[CELL_VECS];
    UNROLL
    for (ptrdiff_t v = 0; v < CELL_VECS; v++) {
        pivot[v] = vec_load(back->pivot + c.row + v * VEC);
        shift[v] = vec_load(back->shift + c.row + v * VEC);
        delta[v] = vec_load(back->delta + c.row + v * VEC);
    }
    for (int j = keys.first; j < keys.last; j += CELL_LINES) {
        vec weights[CELL_LINES][CELL_VECS], d_scores[CELL_LINES][CELL_VECS];
        UNROLL
        for (int n = 0; n < CELL_LINES * CELL_VECS; n++) {
            const int i = n / CELL_VECS, v = n % CELL_VECS;
            const ptrdiff_t at = (j + i) * c.width + c.lane + (ptrdiff_t)v * VEC;
            /* The LSE may come from a kernel that rounded its scores differently. */
            const vec power =
                vec_fma(vec_sub(vec_load(s.scores + at), pivot[v]), to_log2, shift[v]);
            const vec weight = vec_exp2(vec_min(vec_splat(0), power));
            const vec factor = has.dropped ? vec_load(s.factors + at) : vec_splat(1);
            const vec d_weight = vec_load(s.d_weights + at);
            vec d_score = vec_mul(
                weight, vec_sub(has.dropped ? vec_mul(d_weight, factor) : d_weight, delta[v]));
            if (has.to_mask) vec_store(s.bias + at, d_score);
            if (has.capped) d_score = vec_mul(d_score, vec_load(s.cap_slopes + at));
            weights[i][v] = has.dropped ? vec_mul(weight, factor) : weight;
            d_scores[i][v] = d_score;
        }
        put_left(s.weights.at, left_stride(GROUP_ROWS), j, c.row % GROUP_ROWS, weights);
        put_left(s.d_scores.at, left_stride(GROUP_ROWS), j, c.row % GROUP_ROWS, d_scores);
        put_right(s.d_scores_right, c.width, j, c.lane, d_scores);
    }
}

/* Rows that share the mask's memory add to it one after another. */
static void add_to_mask(const ba_rows *d_mask, column c, key_span keys, const float *d_scores) {
    for (int j = keys.first; j < keys.last; j += VEC) {
        const int count = keys.last - j;
        vec x[VEC];
        for (int i = 0; i < VEC; i++)
            x[i] = i < count ? vec_load(d_scores + (j + i) * c.width) : vec_splat(0);
        vec_transpose(x);
        for (int i = 0; i < VEC && d_mask->at[c.row + i]; i++) {
            if (d_mask->step)
                row_store(d_mask, c.row + i, j, count,
                          vec_add(row_load(d_mask, c.row + i, j, count), x[i]));
            else
                *(float *)row_at(d_mask, c.row + i, 0) += vec_reduce_add(x[i]);
        }
    }
}

static __attribute__((noinline)) void differentiate(const ba_tile *tile, const ba_step *step,
                                                    const ba_backward_step *back, const scratch *s,
                                                    column strip, key_span keys) {
    const key_span all = widened(keys, KEY_STEP);
    const extras has = {tile->scoring.cap_scale != 0, step->draws.dropout != NULL,
                        back->d_mask.at != NULL};
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC) {
        float *scores = s->scores + c.lane;
        if (scores_need_shaping(tile, step))
            shape_column(tile, step, c, keys, s->bias, scores, s->cap_slopes + c.lane);
        if (step->lo) mask_column(step, c, keys, scores);
        fill_margins(c, keys, all, scores, -INFINITY);
        if (has.capped) fill_margins(c, keys, all, s->cap_slopes + c.lane, 0);
        if (has.dropped) draw_column(step, c.row, all, s->factors + c.lane, c.width);
    }
    for (column c = strip; c.lane < c.width; c.row += PATCH, c.lane += PATCH) {
        if (has.capped || has.dropped || has.to_mask)
            differentiate_as(tile, back, s, c, all, has);
        else
            differentiate_as(tile, back, s, c, all, (extras){false, false, false});
    }
    for (column c = strip; has.to_mask && c.lane < c.width; c.row += VEC, c.lane += VEC)
        add_to_mask(&back->d_mask, c, keys, s->bias + c.lane);
}

INLINE void step_strip(const ba_tile *tile, const ba_step *step, const ba_backward_step *back,
                       const scratch *s, column strip, key_span keys, prefetcher *ahead) {
    const key_span all = widened(keys, KEY_STEP);
    dot_strip(s->scores, s->k, s->q_turned, strip, all, ahead);
    dot_strip(s->d_weights, s->v, s->d_out_turned, strip, all, ahead);
    differentiate(tile, step, back, s, strip, keys);
    if (!back->wants_d_q) return;
    float *d_q = s->d_q + column_offset(strip, tile->dim);
#ifdef LEFT_TRANSPOSES
    multiply_transposed(d_q, s->k.at, left_stride(tile->dim), whole(tile->dim), s->d_scores_right,
                        all, strip.width, ahead);
#else
    multiply_ranges(d_q, s->k_turned.at, left_stride(BLOCK_KEYS), whole(tile->dim),
                    s->d_scores_right, all, strip.width, true, ahead);
#endif
}

/* ---- A group of strips ---- */

static void clear_panels(const scratch *s, column strip, int first, int last) {
    vec zeros[CELL_LINES][CELL_VECS];
    for (int n = 0; n < CELL_LINES * CELL_VECS; n++)
        zeros[n / CELL_VECS][n % CELL_VECS] = vec_splat(0);
    for (int j = first; j < last; j += CELL_LINES) {
        for (int lane = 0; lane < strip.width; lane += PATCH) {
            put_left(s->weights.at, left_stride(GROUP_ROWS), j, strip.row % GROUP_ROWS + lane,
                     zeros);
            put_left(s->d_scores.at, left_stride(GROUP_ROWS), j, strip.row % GROUP_ROWS + lane,
                     zeros);
        }
    }
}

/* The sums are strips of channels, each with a line for every key of the run. */
INLINE float *sums_of_strip(const ba_key_sums *sums, int lane, ptrdiff_t width) {
    return sums->data + (lane * sums->keys + sums->first * width);
}

/* `rows` count from the group's first, which is `group`. */
static void add_to_keys(const ba_key_sums *sums, matrix left, key_span keys, matrix right,
                        int group, key_span rows, prefetcher *ahead) {
    for (int lane = 0; sums->data && lane < right.lanes; lane += STRIP_ROWS) {
        const ptrdiff_t width = strip_width(right.lanes, lane);
        multiply_ranges(sums_of_strip(sums, lane, width), left.at, left_stride(GROUP_ROWS), keys,
                        strip_at(right, lane) + group * width / PER_WORD, rows, width, true, ahead);
    }
}

static void step_group(const ba_tile *tile, const ba_step *step, const ba_backward_step *back,
                       const scratch *s, int group, prefetcher *ahead) {
    key_span own[GROUP_ROWS / STRIP_ROWS], keys = {BLOCK_KEYS, 0}, rows = {GROUP_ROWS, 0};
    for (int row = 0; row < min_int(GROUP_ROWS, tile->rows - group); row += STRIP_ROWS) {
        const column strip = column_at(tile, group + row);
        const key_span seen = keys_of_strip(step, s, strip), all = widened(seen, KEY_STEP);
        own[row / STRIP_ROWS] = all;
        if (seen.first == seen.last) continue;
        step_strip(tile, step, back, s, strip, seen, ahead);
        keys = (key_span){min_int(keys.first, all.first), max_int(keys.last, all.last)};
        rows = (key_span){min_int(rows.first, row), row + (int)strip.width};
    }
    if (keys.first >= keys.last) return;
    for (int row = rows.first; row < rows.last; row += STRIP_ROWS) {
        const column strip = column_at(tile, group + row);
        const key_span all = own[row / STRIP_ROWS];
        clear_panels(s, strip, keys.first, all.first);
        clear_panels(s, strip, max_int(keys.first, all.last), keys.last);
    }
    add_to_keys(&back->d_v, s->weights, keys, s->d_out, group, rows, ahead);
    add_to_keys(&back->d_k, s->d_scores, keys, s->q, group, rows, ahead);
}

static void backward_step(const ba_tile *tile, const ba_step *step, const ba_backward_step *back) {
    const scratch s = scratch_in(step->scratch, tile);
    const key_span keys = {step->first, step->last};
    pack(s.k, &step->k, keys, tile->dim, false, 1);
    pack(s.v, &step->v, keys, tile->v_dim, false, 1);
#ifndef LEFT_TRANSPOSES
    if (back->wants_d_q) pack(s.k_turned, &step->k, keys, tile->dim, true, 1);
#endif
    const int turns = tile->rows / STRIP_ROWS * (keys.last - keys.first) / max_int(KEY_STEP, 6);
    prefetcher ahead = prefetcher_of(step->ahead, turns);
    for (int group = 0; group < tile->rows; group += GROUP_ROWS)
        step_group(tile, step, back, &s, group, &ahead);
}

/* ---- Gradients out ---- */

/* Adding 0 clears the sign that a negative scale gives to a zero. */
INLINE vec scaled(vec sum, float scale) { return vec_fma(sum, vec_splat(scale), vec_splat(0)); }

static void store_queries(const ba_tile *tile, void *memory, float scale, const ba_rows *given) {
    const ba_rows d_q = *given;
    const float *sums = scratch_in(memory, tile).d_q;
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        const float *from = sums + column_offset(c, tile->dim);

        for (int e = 0; e < tile->dim; e += VEC) {
            vec x[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++)
                x[i] = scaled(vec_load(from + (e + i) * c.width), scale);
            store_column(&d_q, row, e, tile->dim - e, x);
        }
    }
}

static void store_keys(const ba_key_sums *sums, int count, int channels, float scale,
                       const ba_rows *given) {
    const ba_rows to = *given;
    for (int j = 0; j < count; j++) {
        prefetch_row(&to, j, count, channels);
        for (int lane = 0; lane < channels; lane += STRIP_ROWS) {
            const ptrdiff_t width = strip_width(channels, lane);
            const float *from = sums_of_strip(sums, lane, width) + j * width;
            for (int e = 0; e < min_int(STRIP_ROWS, channels - lane); e += VEC)
                row_store(&to, j, lane + e, channels - lane - e, scaled(vec_load(from + e), scale));
        }
    }
}

#define BACKWARD_KERNEL                                                                     \
    .block_keys = BLOCK_KEYS, .row_step = PATCH, .tile_rows = TILE_ROWS,                    \
    .scratch_bytes = scratch_bytes, .dot_rows = dot_rows, .load = load, .measure = measure, \
    .step = backward_step, .store_queries = store_queries, .store_keys = store_keys

#endif
