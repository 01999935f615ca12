/* Template: the backward kernel, written once for FMA, AVX512-BF16, AMX and BFMMLA. Each strip of
 * rows computes
 *
 *     S^T = K Q^T      dP^T = V dO^T      dQ^T += K^T dS^T
 *
 * with a row in each lane, as in the forward pass. It leaves P^T and dS^T in two panels. When the
 * panels hold PANEL_ROWS rows, they are used for
 *
 *     dV += P^T dO     dK += dS^T Q
 *
 * with a channel in each lane.
 *
 * Parameters. The including file defines these macros first:
 *
 *   BLOCK_KEYS, TILE_ROWS    the size of a step
 *   PANEL_ROWS               the depth of the products for dK and dV
 *   KEY_MULTIPLE             the ranges that gemm takes are multiples of this
 *   LEFT_TRANSPOSES          defined if it has gemm_left_transposed, so that K^T needs no packing
 *
 * and after the include, the functions that are declared below. It also supplies the parameters of
 * backward_packing_template.h. */
#ifndef BA_CPU_BACKWARD_TEMPLATE_H
#define BA_CPU_BACKWARD_TEMPLATE_H

#include "cpu/kernels/backward/backward_packing_template.h"
#include "cpu/kernels/common/dropout_mask.h"
#include "runtime/arena.h"

/* C = left right, or with `adds` C += left right, over a range of lines and of the depth. C and
 * `right` are one strip of `width` lanes. */
static void with_isa(gemm)(float *c, const float *left, ptrdiff_t stride, index_range lines,
                           const float *right, index_range depth, ptrdiff_t width, bool adds,
                           prefetcher *ahead);

#ifdef LEFT_TRANSPOSES
/* C += left^T right. */
INLINE void gemm_left_transposed(float *c, const float *left, ptrdiff_t stride, index_range lines,
                                 const float *right, index_range depth, ptrdiff_t width,
                                 prefetcher *ahead);
#endif

enum { STRIP_FLOATS = BLOCK_KEYS * STRIP_ROWS };

typedef struct scratch {
    /* Of one strip, with a line for each key. */
    float *scores, *d_weights;
    float *bias; /* the mask, and then its gradient */
    float *cap_slopes, *keep;
    float *d_scores_right;

    matrix weights, d_scores;              /* the two panels */
    matrix k, v, k_transposed;             /* of the step */
    matrix q_transposed, d_out_transposed; /* of the tile, with a row in each lane */
    matrix q, d_out;                       /* the same, with a channel in each lane */
    float *d_q;
} scratch;

INLINE matrix take_left(ba_arena *arena, int lines, int depth) {
    return (matrix){ba_take(arena, padded(lines) * left_stride(depth), sizeof(float)), depth, 0};
}

INLINE matrix take_right(ba_arena *arena, int depth, int lanes) {
    depth = round_up(depth, PATCH);
    return (matrix){ba_take(arena, depth * padded(lanes) / PER_WORD, sizeof(float)), depth, lanes};
}

static scratch with_isa(lay_out)(ba_arena *arena, int rows, int dim, int v_dim) {
    scratch s = {0};
    s.scores = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.d_weights = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.bias = ba_take(arena, (int64_t)BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS, sizeof(float));
    s.cap_slopes = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.keep = ba_take(arena, STRIP_FLOATS, sizeof(float));
    s.d_scores_right = PER_WORD == 1 ? s.d_weights : take_right(arena, BLOCK_KEYS, STRIP_ROWS).at;
    s.weights = take_left(arena, BLOCK_KEYS, PANEL_ROWS);
    s.d_scores = take_left(arena, BLOCK_KEYS, PANEL_ROWS);
    s.k = take_left(arena, BLOCK_KEYS, dim);
    s.v = take_left(arena, BLOCK_KEYS, v_dim);
#ifndef LEFT_TRANSPOSES
    s.k_transposed = take_left(arena, dim, BLOCK_KEYS);
#endif
    s.q_transposed = take_right(arena, dim, rows);
    s.d_out_transposed = take_right(arena, v_dim, rows);
    s.q = take_right(arena, rows, dim);
    s.d_out = take_right(arena, rows, v_dim);
    s.d_q = ba_take(arena, rows * padded(dim), sizeof(float));
    return s;
}

INLINE scratch scratch_in(void *memory, const ba_tile *tile) {
    ba_arena arena = ba_arena_at(memory);
    return with_isa(lay_out)(&arena, tile->rows, tile->dim, tile->v_dim);
}

static size_t with_isa(scratch_bytes)(int dim, int v_dim) {
    ba_arena arena = {0};
    with_isa(lay_out)(&arena, TILE_ROWS, dim, v_dim);
    return arena.used;
}

/* ---- Packing the tile ---- */

/* Rows may lie far apart, so each loop over them prefetches those a little further on. */
INLINE void prefetch_row(const ba_rows *rows, int row, int count, int channels) {
    enum { PREFETCH_DISTANCE = 8 };
    if (row + PREFETCH_DISTANCE < count && rows->at[row + PREFETCH_DISTANCE] &&
        rows_are_dense(rows))
        prefetch_bytes(row_at(rows, row + PREFETCH_DISTANCE, 0),
                       channels * ba_dtype_size(rows->dtype));
}

static void with_isa(dot_rows)(const ba_tile *tile, const ba_rows *given_a, const ba_rows *given_b,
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

static void with_isa(pack_tile)(const ba_tile *tile, const ba_rows *q, const ba_rows *d_out,
                                void *memory) {
    const scratch s = scratch_in(memory, tile);
    const index_range rows = {0, tile->rows};
    with_isa(pack)(s.q, q, rows, tile->dim, false, 1);
    with_isa(pack)(s.q_transposed, q, rows, tile->dim, true, tile->scoring.q_scale);
    with_isa(pack)(s.d_out, d_out, rows, tile->v_dim, false, 1);
    with_isa(pack)(s.d_out_transposed, d_out, rows, tile->v_dim, true, 1);
    memset(s.d_q, 0, sizeof(float) * (size_t)(tile->rows * padded(tile->dim)));
}

/* ---- A strip ---- */

INLINE index_range whole(int count) { return (index_range){0, round_up(count, KEY_MULTIPLE)}; }

/* The keys that the strip may see, or none. Its mask for them is then in `bias`. */
INLINE index_range keys_of_strip(const ba_step *step, const scratch *s, column strip) {
    const index_range keys = keys_in_band(step, strip.row, (int)strip.width);
    const bool sees = keys.begin < keys.end &&
                      (!step->mask.at || with_isa(load_bias)(step, strip, keys, s->bias));
    return sees ? keys : (index_range){0, 0};
}

INLINE void dot_strip(float *c, matrix left, matrix right, column strip, index_range keys,
                      prefetcher *ahead) {
    with_isa(gemm)(c, left.at, left_stride(left.depth), keys, strip_at(right, strip.row),
                   whole(left.depth), strip.width, false, ahead);
}

static void with_isa(recompute_softmax)(const ba_tile *tile, const ba_step *step) {
    const scratch s = scratch_in(step->scratch, tile);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    prefetcher ahead = {0};
    float *deltas = step->state.acc;
    with_isa(pack)(s.k, &step->k, (index_range){step->begin, step->end}, tile->dim, false, 1);
    if (deltas)
        with_isa(pack)(s.v, &step->v, (index_range){step->begin, step->end}, tile->v_dim, false, 1);
    for (int row = 0; row < tile->rows; row += STRIP_ROWS) {
        const column strip = column_at(tile, row);
        const index_range keys = keys_of_strip(step, &s, strip);
        if (keys.begin == keys.end) continue;
        const index_range all = round_out(keys, KEY_MULTIPLE);
        dot_strip(s.scores, s.k, s.q_transposed, strip, all, &ahead);
        if (deltas) dot_strip(s.d_weights, s.v, s.d_out_transposed, strip, all, &ahead);
        for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC) {
            vec rescale, sum = vec_splat(0), delta = vec_splat(0);
            const vec row_max =
                update_row_max(tile, step, c, keys, s.bias, s.scores + c.lane, &rescale);
            for (int j = keys.begin; j < keys.end; j++) {
                const ptrdiff_t at = j * c.width + c.lane;
                const vec weight = weight_of(vec_load(s.scores + at), row_max, to_log2);
                sum = vec_add(sum, weight);
                if (deltas) delta = vec_fma(weight, vec_load(s.d_weights + at), delta);
            }
            update_row_sum(step, c, rescale, sum);
            if (deltas)
                vec_store(deltas + c.row, vec_fma(vec_load(deltas + c.row), rescale, delta));
        }
    }
}

/* The options that the plain loop leaves out: a softcap, dropout, and a gradient for the mask. */
typedef struct score_options {
    bool capped, dropped, to_mask;
} score_options;

/* Scores and dP^T of a patch's width become P^T and dS^T, packed for the three last products. */
INLINE void differentiate_as(const ba_tile *tile, const ba_backward_step *back,
                             const scratch *given, column c, index_range keys,
                             const score_options has) {
    const scratch s = *given;
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    vec row_max[CELL_VECS], shift[CELL_VECS], delta[CELL_VECS];
    UNROLL
    for (ptrdiff_t v = 0; v < CELL_VECS; v++) {
        row_max[v] = vec_load(back->max + c.row + v * VEC);
        shift[v] = vec_load(back->shift + c.row + v * VEC);
        delta[v] = vec_load(back->delta + c.row + v * VEC);
    }
    for (int j = keys.begin; j < keys.end; j += CELL_LINES) {
        vec weights[CELL_LINES][CELL_VECS], d_scores[CELL_LINES][CELL_VECS];
        UNROLL
        for (int n = 0; n < CELL_LINES * CELL_VECS; n++) {
            const int i = n / CELL_VECS, v = n % CELL_VECS;
            const ptrdiff_t at = (j + i) * c.width + c.lane + (ptrdiff_t)v * VEC;
            /* The LSE may come from a kernel that rounded its scores differently. */
            const vec power =
                vec_fma(vec_sub(vec_load(s.scores + at), row_max[v]), to_log2, shift[v]);
            const vec weight = vec_exp2(vec_min(vec_splat(0), power));
            const vec factor = has.dropped ? vec_load(s.keep + at) : vec_splat(1);
            const vec d_weight = vec_load(s.d_weights + at);
            vec d_score = vec_mul(
                weight, vec_sub(has.dropped ? vec_mul(d_weight, factor) : d_weight, delta[v]));
            if (has.to_mask) vec_store(s.bias + at, d_score);
            if (has.capped) d_score = vec_mul(d_score, vec_load(s.cap_slopes + at));
            weights[i][v] = has.dropped ? vec_mul(weight, factor) : weight;
            d_scores[i][v] = d_score;
        }
        put_left(s.weights.at, left_stride(PANEL_ROWS), j, c.row % PANEL_ROWS, weights);
        put_left(s.d_scores.at, left_stride(PANEL_ROWS), j, c.row % PANEL_ROWS, d_scores);
        put_right(s.d_scores_right, c.width, j, c.lane, d_scores);
    }
}

/* Rows that share the mask's memory add to it one after another. */
static void with_isa(add_to_mask)(const ba_rows *d_mask, column c, index_range keys,
                                  const float *d_scores) {
    for (int j = keys.begin; j < keys.end; j += VEC) {
        const int count = keys.end - j;
        vec x[VEC];
        for (int i = 0; i < VEC; i++)
            x[i] = i < count ? vec_load(d_scores + (j + i) * c.width) : vec_splat(0);
        vec_transpose(x);
        for (int i = 0; i < VEC && d_mask->at[c.row + i]; i++) {
            if (d_mask->stride)
                row_store(d_mask, c.row + i, j, count,
                          vec_add(row_load(d_mask, c.row + i, j, count), x[i]));
            else
                *(float *)row_at(d_mask, c.row + i, 0) += vec_reduce_add(x[i]);
        }
    }
}

static void with_isa(scatter_to_mask)(const ba_rows *d_mask, const uint32_t *positions, column c,
                                      index_range keys, const float *d_scores) {
    for (int i = 0; i < VEC && d_mask->at[c.row + i]; i++)
        for (int j = keys.begin; j < keys.end; j++)
            *(float *)row_at(d_mask, c.row + i, (int)positions[j]) += d_scores[j * c.width + i];
}

static __attribute__((noinline)) void
with_isa(differentiate)(const ba_tile *tile, const ba_step *step, const ba_backward_step *back,
                        const scratch *s, column strip, index_range keys) {
    const index_range all = round_out(keys, KEY_MULTIPLE);
    const score_options has = {tile->scoring.cap_scale != 0, step->dropout.params != NULL,
                               back->d_mask.at != NULL};
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC) {
        float *scores = s->scores + c.lane;
        if (modifies_scores(tile, step))
            modify_column_scores(tile, step, c, keys, s->bias, scores, s->cap_slopes + c.lane);
        if (step->lo) mask_column(step, c, keys, scores);
        fill_padding(c, keys, all, scores, -INFINITY);
        if (has.capped) fill_padding(c, keys, all, s->cap_slopes + c.lane, 0);
        if (has.dropped)
            with_vec(ba_generate_dropout_mask)(step, c.row, all, s->keep + c.lane, c.width);
    }
    for (column c = strip; c.lane < c.width; c.row += PATCH, c.lane += PATCH) {
        if (has.capped || has.dropped || has.to_mask)
            differentiate_as(tile, back, s, c, all, has);
        else
            differentiate_as(tile, back, s, c, all, (score_options){false, false, false});
    }
    for (column c = strip; has.to_mask && c.lane < c.width; c.row += VEC, c.lane += VEC) {
        if (step->key_positions)
            with_isa(scatter_to_mask)(&back->d_mask, step->key_positions, c, keys,
                                      s->bias + c.lane);
        else
            with_isa(add_to_mask)(&back->d_mask, c, keys, s->bias + c.lane);
    }
}

INLINE void step_strip(const ba_tile *tile, const ba_step *step, const ba_backward_step *back,
                       const scratch *s, column strip, index_range keys, prefetcher *ahead) {
    const index_range all = round_out(keys, KEY_MULTIPLE);
    dot_strip(s->scores, s->k, s->q_transposed, strip, all, ahead);
    dot_strip(s->d_weights, s->v, s->d_out_transposed, strip, all, ahead);
    with_isa(differentiate)(tile, step, back, s, strip, keys);
    if (!back->wants_d_q) return;
    float *d_q = s->d_q + column_offset(strip, tile->dim);
#ifdef LEFT_TRANSPOSES
    gemm_left_transposed(d_q, s->k.at, left_stride(tile->dim), whole(tile->dim), s->d_scores_right,
                         all, strip.width, ahead);
#else
    with_isa(gemm)(d_q, s->k_transposed.at, left_stride(BLOCK_KEYS), whole(tile->dim),
                   s->d_scores_right, all, strip.width, true, ahead);
#endif
}

/* ---- A panel of strips ---- */

static void with_isa(clear_panels)(const scratch *s, column strip, int begin, int end) {
    vec zeros[CELL_LINES][CELL_VECS];
    for (int n = 0; n < CELL_LINES * CELL_VECS; n++)
        zeros[n / CELL_VECS][n % CELL_VECS] = vec_splat(0);
    for (int j = begin; j < end; j += CELL_LINES) {
        for (int lane = 0; lane < strip.width; lane += PATCH) {
            put_left(s->weights.at, left_stride(PANEL_ROWS), j, strip.row % PANEL_ROWS + lane,
                     zeros);
            put_left(s->d_scores.at, left_stride(PANEL_ROWS), j, strip.row % PANEL_ROWS + lane,
                     zeros);
        }
    }
}

/* The accumulator is strips of channels, each with a line for every key of the sequence. */
INLINE float *acc_of_key(const ba_kv_accumulator *acc, int lane, ptrdiff_t width, int64_t key) {
    return acc->data + (lane * acc->keys + (acc->first_key + key) * width);
}

/* Accumulates dK or dV. `rows` count from the panel's first row, which is `panel`. The products for
 * keys that are not neighbours go through `room`. */
static void with_isa(add_to_keys)(const ba_step *step, const ba_kv_accumulator *acc, matrix left,
                                  index_range keys, matrix right, int panel, index_range rows,
                                  float *room, prefetcher *ahead) {
    const uint32_t *positions = step->key_positions;
    const index_range real = {max_int(keys.begin, step->begin), min_int(keys.end, step->end)};
    for (int lane = 0; acc->data && lane < right.lanes; lane += STRIP_ROWS) {
        const ptrdiff_t width = strip_width(right.lanes, lane);
        with_isa(gemm)(
            positions ? room : acc_of_key(acc, lane, width, 0), left.at, left_stride(PANEL_ROWS),
            keys, strip_at(right, lane) + panel * width / PER_WORD, rows, width, !positions, ahead);
        for (int j = real.begin; positions && j < real.end; j++) {
            float *to = acc_of_key(acc, lane, width, positions[j]);
            for (ptrdiff_t e = 0; e < width; e += VEC)
                vec_store(to + e, vec_add(vec_load(to + e), vec_load(room + j * width + e)));
        }
    }
}

static void with_isa(step_panel)(const ba_tile *tile, const ba_step *step,
                                 const ba_backward_step *back, const scratch *s, int panel,
                                 prefetcher *ahead) {
    index_range own[PANEL_ROWS / STRIP_ROWS], keys = {BLOCK_KEYS, 0}, rows = {PANEL_ROWS, 0};
    for (int row = 0; row < min_int(PANEL_ROWS, tile->rows - panel); row += STRIP_ROWS) {
        const column strip = column_at(tile, panel + row);
        const index_range seen = keys_of_strip(step, s, strip), all = round_out(seen, KEY_MULTIPLE);
        own[row / STRIP_ROWS] = all;
        if (seen.begin == seen.end) continue;
        step_strip(tile, step, back, s, strip, seen, ahead);
        keys = (index_range){min_int(keys.begin, all.begin), max_int(keys.end, all.end)};
        rows = (index_range){min_int(rows.begin, row), row + (int)strip.width};
    }
    if (keys.begin >= keys.end) return;
    for (int row = rows.begin; row < rows.end; row += STRIP_ROWS) {
        const column strip = column_at(tile, panel + row);
        const index_range all = own[row / STRIP_ROWS];
        with_isa(clear_panels)(s, strip, keys.begin, all.begin);
        with_isa(clear_panels)(s, strip, max_int(keys.begin, all.end), keys.end);
    }
    with_isa(add_to_keys)(step, &back->d_v, s->weights, keys, s->d_out, panel, rows, s->scores,
                          ahead);
    with_isa(add_to_keys)(step, &back->d_k, s->d_scores, keys, s->q, panel, rows, s->scores, ahead);
}

static void with_isa(backward_step)(const ba_tile *tile, const ba_step *step,
                                    const ba_backward_step *back) {
    const scratch s = scratch_in(step->scratch, tile);
    const index_range keys = {step->begin, step->end};
    with_isa(pack)(s.k, &step->k, keys, tile->dim, false, 1);
    with_isa(pack)(s.v, &step->v, keys, tile->v_dim, false, 1);
#ifndef LEFT_TRANSPOSES
    if (back->wants_d_q) with_isa(pack)(s.k_transposed, &step->k, keys, tile->dim, true, 1);
#endif
    const int calls = tile->rows / STRIP_ROWS * (keys.end - keys.begin) / max_int(KEY_MULTIPLE, 6);
    prefetcher ahead = prefetcher_of(step->prefetch, calls);
    for (int panel = 0; panel < tile->rows; panel += PANEL_ROWS)
        with_isa(step_panel)(tile, step, back, &s, panel, &ahead);
}

/* ---- Storing the gradients ---- */

/* Adding 0 clears the sign that a negative scale gives to a zero. */
INLINE vec scaled(vec acc, float scale) { return vec_fma(acc, vec_splat(scale), vec_splat(0)); }

static bool with_isa(store_queries)(const ba_tile *tile, void *memory, float scale,
                                    const ba_rows *given) {
    const ba_rows d_q = *given;
    const float *acc = scratch_in(memory, tile).d_q;
    vec zeros = vec_splat(0); /* 0 times a number that is not finite is NaN */
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        const float *from = acc + column_offset(c, tile->dim);

        for (int e = 0; e < tile->dim; e += VEC) {
            vec x[VEC], own = vec_splat(0);
            UNROLL
            for (int i = 0; i < VEC; i++) {
                x[i] = scaled(vec_load(from + (e + i) * c.width), scale);
                own = vec_fma(x[i], vec_splat(0), own);
            }
            zeros = vec_add(zeros, own);
            store_column(&d_q, row, e, tile->dim - e, x);
        }
    }
    return vec_reduce_add(zeros) == 0;
}

static void with_isa(store_keys)(const ba_kv_accumulator *acc, int count, int channels, float scale,
                                 const ba_rows *given) {
    const ba_rows to = *given;
    for (int j = 0; j < count; j++) {
        prefetch_row(&to, j, count, channels);
        for (int lane = 0; lane < channels; lane += STRIP_ROWS) {
            const ptrdiff_t width = strip_width(channels, lane);
            const float *from = acc_of_key(acc, lane, width, j);
            for (int e = 0; e < min_int(STRIP_ROWS, channels - lane); e += VEC)
                row_store(&to, j, lane + e, channels - lane - e, scaled(vec_load(from + e), scale));
        }
    }
}

#define BACKWARD_KERNEL                                                                 \
    .block_keys = BLOCK_KEYS, .row_multiple = PATCH, .tile_rows = TILE_ROWS,            \
    .scratch_bytes = with_isa(scratch_bytes), .dot_rows = with_isa(dot_rows),           \
    .pack_tile = with_isa(pack_tile), .recompute_softmax = with_isa(recompute_softmax), \
    .step = with_isa(backward_step), .store_queries = with_isa(store_queries),          \
    .store_keys = with_isa(store_keys)

#endif
