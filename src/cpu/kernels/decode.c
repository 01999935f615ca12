/* A few rows on each KV head, over a long cache. Memory sets the pace, so keys and values are
 * widened in registers straight from the cache, each byte once for all rows of its group.
 *
 * Both products take a handful of keys through every head before they move on. Where a token's
 * heads lie together, that reads a few streams in order, which is what prefetchers serve best.
 * Lanes are channels in the products, and keys in the softmax. */
#include "cpu/kernels/softmax.h"

enum {
    BLOCK_KEYS = 128,
    DOT_KEYS = 4,
    VALUE_KEYS = 8,
    PAIR = 2 * VEC,
    AHEAD = 16, /* keys between a prefetch and its use */
    PAGE = 4096,
    STRIDED = 0 /* in place of a type: rows whose channels do not lie side by side */
};

/* Queries and outputs hold a pair of vectors of each row in turn, and then the next pair. From row
 * to row is then a constant, which leaves the integer registers to the keys. */
INLINE ptrdiff_t pair_stride(const ba_tile *tile) { return (ptrdiff_t)tile->rows * PAIR; }

INLINE ptrdiff_t place_of(const ba_tile *tile, int row, int channel) {
    return channel / PAIR * pair_stride(tile) + (ptrdiff_t)row * PAIR + channel % PAIR;
}

/* Some rows of the cache, and a guess at where those of a later group lie. */
typedef struct key_group {
    const char *at[VALUE_KEYS];
    uintptr_t ahead, pitch; /* the first, and from one to the next */
    uintptr_t streams;      /* 1 or 2 if they leave no gaps, and else 0 */
    ptrdiff_t step;
    int32_t dtype;
} key_group;

/* A group that runs past the step repeats the last key. The tile reads `bytes` of each row, and
 * after `rows` it reads `then`. */
INLINE key_group group_at(const ba_step *step, const ba_rows *rows, int j, const int count,
                          ptrdiff_t bytes, const ba_ahead *then) {
    key_group g = {.step = rows->step, .dtype = rows->dtype};
    UNROLL
    for (int i = 0; i < count; i++)
        g.at[i] = row_at(rows, min_int(j + i, step->last - 1), 0);
    const int beyond = j + AHEAD - step->last;
    g.ahead = (uintptr_t)(beyond < 0            ? row_at(rows, j + AHEAD, 0)
                          : beyond < then->rows ? then->at[beyond] + then->offset
                                                : g.at[0]);
    g.pitch = (uintptr_t)g.at[1] - (uintptr_t)g.at[0];
    /* Two streams keep more lines in flight, but within one page they only confuse the hardware. */
    g.streams = g.pitch != (uintptr_t)bytes ? 0 : bytes * count / 2 >= PAGE ? 2 : 1;
    return g;
}

/* Asks for as much memory as a pair of vectors from each of `keys` rows, and where it can, in the
 * order of the addresses. */
INLINE void prefetch_pairs(const key_group *g, uintptr_t at, const uintptr_t keys,
                           const int32_t dtype) {
    if (dtype == STRIDED) return;
    const uintptr_t bytes = PAIR * (uintptr_t)ba_dtype_size(dtype), half = keys / 2;
    if (g->streams) {
        const uintptr_t first = g->ahead + at * (g->streams == 1 ? keys : half);
        const uintptr_t second = first + half * (g->streams == 1 ? bytes : g->pitch);
        UNROLL
        for (uintptr_t byte = 0; byte < half * bytes; byte += 64)
            prefetch_line(first + byte);
        UNROLL
        for (uintptr_t byte = 0; byte < half * bytes; byte += 64)
            prefetch_line(second + byte);
        return;
    }
    for (uintptr_t i = 0, row = g->ahead + at; i < keys; i++, row += g->pitch)
        for (uintptr_t byte = 0; byte < bytes; byte += 64)
            prefetch_line(row + byte);
}

/* Two vectors of a row from byte `at` on, in the order that vec_pair_order gives. */
INLINE void load_pair(const key_group *g, int i, ptrdiff_t at, const int32_t dtype, vec *x) {
    const char *p = g->at[i] + at;
    if (dtype != STRIDED) {
        vec_load_pair(p, dtype, x);
        return;
    }
    x[0] = load_elements(p, g->step, g->dtype, VEC);
    x[1] = load_elements(p + VEC * g->step, g->step, g->dtype, VEC);
    vec_pair_order(x, g->dtype);
}

INLINE ptrdiff_t channel_step(const key_group *g, const int32_t dtype) {
    return dtype == STRIDED ? g->step : ba_dtype_size(dtype);
}

INLINE void dot_rows(float *scores, const float *q, ptrdiff_t stride, int dim, const key_group *g,
                     ptrdiff_t at, const int rows, const bool prefetch, const int32_t dtype) {
    const ptrdiff_t step = channel_step(g, dtype);
    vec sum[DOT_ROWS][DOT_KEYS];
    UNROLL
    for (int i = 0; i < rows * DOT_KEYS; i++)
        sum[i / DOT_KEYS][i % DOT_KEYS] = vec_splat(0);

    for (const float *end = q + dim / PAIR * stride; q != end; q += stride, at += PAIR * step) {
        vec query[2 * DOT_ROWS], x[2];
        if (prefetch) prefetch_pairs(g, (uintptr_t)at, DOT_KEYS, dtype);
        UNROLL
        for (ptrdiff_t i = 0; i < (ptrdiff_t)2 * rows; i++)
            query[i] = vec_load(q + i * VEC);
        UNROLL
        for (int j = 0; j < DOT_KEYS; j++) {
            load_pair(g, j, at, dtype, x);
            UNROLL
            for (int i = 0; i < 2 * rows; i++)
                sum[i / 2][j] = vec_fma(x[i % 2], query[i], sum[i / 2][j]);
        }
    }
    for (int left = dim % PAIR; left > 0; left -= VEC, q += VEC, at += VEC * step) {
        UNROLL
        for (int j = 0; j < DOT_KEYS; j++) {
            const vec x = load_elements(g->at[j] + at, step, dtype ? dtype : g->dtype, left);
            UNROLL
            for (ptrdiff_t r = 0; r < rows; r++)
                sum[r][j] = vec_fma(x, vec_load(q + r * PAIR), sum[r][j]);
        }
    }
    UNROLL
    for (ptrdiff_t r = 0; r < rows; r++)
        vec_sum4(scores + r * BLOCK_KEYS, sum[r][0], sum[r][1], sum[r][2], sum[r][3]);
}

/* Scores count keys from step->first. */
INLINE void dot_keys_as(const ba_tile *tile, const ba_step *step, const int32_t dtype) {
    const int dim = tile->dim, heads = tile->heads, rows = tile->head_rows;
    const ptrdiff_t head_step = step->k.head_step, stride = pair_stride(tile);
    const ptrdiff_t bytes = (heads - 1) * head_step + dim * step->k.step;
    const ba_ahead values = ba_ahead_of(&step->v, step->first, step->last, tile->v_dim);
    for (int j = step->first; j < step->last; j += DOT_KEYS) {
        const key_group g = group_at(step, &step->k, j, DOT_KEYS, bytes, &values);
        const float *q = step->queries;
        float *scores = (float *)step->scratch + (j - step->first);
        for (int head = 0; head < heads; head++) {
            /* The first pass prefetches, and takes the rows that do not fill one. */
            const int first = (rows - 1) % DOT_ROWS + 1;
            UNROLL
            for (int n = 1; n <= DOT_ROWS; n++)
                if (n == first)
                    dot_rows(scores, q, stride, dim, &g, head * head_step, n, true, dtype);
            for (ptrdiff_t row = first; row < rows; row += DOT_ROWS)
                dot_rows(scores + row * BLOCK_KEYS, q + row * PAIR, stride, dim, &g,
                         head * head_step, DOT_ROWS, false, dtype);
            q += (ptrdiff_t)rows * PAIR;
            scores += (ptrdiff_t)rows * BLOCK_KEYS;
        }
    }
}

static __attribute__((noinline)) void dot_keys(const ba_tile *tile, const ba_step *step) {
    if (rows_are_dense(&step->k))
        WITH_FLOAT_TYPE(step->k.dtype, dot_keys_as, tile, step);
    else
        dot_keys_as(tile, step, STRIDED);
}

INLINE void shape_row(const ba_tile *tile, const ba_step *step, int row, int lanes, float *scores) {
    const ba_scoring scoring = tile->scoring;
    const bool shaped = scores_need_shaping(tile, step);
    const vec lo = vec_splat(step->lo ? step->lo[row] : 0);
    const vec hi = vec_splat(step->lo ? step->hi[row] : (float)step->last);
    for (int j = step->first; j < step->first + lanes; j += VEC, scores += VEC) {
        const vec key = vec_count_from((float)j);
        vec x = shaped ? score_of_dot(&scoring, vec_load(scores)) : vec_load(scores);
        if (step->slopes)
            x = score_with_alibi(x, vec_splat(step->slopes[row]), vec_splat(step->position[row]),
                                 key);
        if (step->mask.at && j < step->last)
            x = score_with_bias(&scoring, x, row_load(&step->mask, row, j, step->last - j));
        vec_store(scores, score_in_band(x, key, lo, hi));
    }
}

/* Dot products become weights in place, and the sums so far follow the new maximum. */
static __attribute__((noinline)) void weigh_rows(const ba_tile *tile, const ba_step *step) {
    const int keys = step->last - step->first, lanes = round_up(keys, PAIR);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    for (int row = 0; row < tile->rows; row++) {
        float *scores = (float *)step->scratch + (ptrdiff_t)row * BLOCK_KEYS;
        if (scores_need_shaping(tile, step) || step->lo || keys < lanes)
            shape_row(tile, step, row, lanes, scores);

        const float old = step->state.max[row];
        vec max[2] = {vec_splat(old), vec_splat(old)}, sum = vec_splat(0);
        for (int j = 0; j < lanes; j += PAIR) {
            max[0] = vec_max(vec_load(scores + j), max[0]);
            max[1] = vec_max(vec_load(scores + j + VEC), max[1]);
        }
        const float top = step->state.max[row] = vec_reduce_max(vec_max(max[0], max[1]));
        const vec pivot = pivot_of(vec_splat(top));
#pragma GCC unroll 2
        for (int j = 0; j < lanes; j += VEC) {
            const vec weight = weight_of(vec_load(scores + j), pivot, to_log2);
            vec_store(scores + j, weight);
            sum = vec_add(sum, weight);
        }

        if (top > old && old != -INFINITY) {
            float decay[VEC];
            vec_store(decay, weight_of(vec_splat(old), pivot, to_log2));
            step->state.sum[row] *= decay[0];
            for (int e = 0; e < tile->v_dim; e += VEC) {
                float *out = step->state.out + place_of(tile, row, e);
                vec_store(out, vec_mul(vec_load(out), vec_load(decay)));
            }
        }
        step->state.sum[row] += vec_reduce_add(sum);
    }
}

/* Adds the group's values to one or two vectors of each row; `left` counts only for one. */
INLINE void sum_channels(float *out, const float *weights, const key_group *g, ptrdiff_t at,
                         int left, const int rows, const int vecs, const int32_t dtype) {
    vec sum[VALUE_ROWS][2], x[2];
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)rows * vecs; i++)
        sum[i / vecs][i % vecs] = vec_load(out + i / vecs * PAIR + i % vecs * VEC);
    UNROLL
    for (int j = 0; j < VALUE_KEYS; j++) {
        if (vecs == 2)
            load_pair(g, j, at, dtype, x);
        else
            x[0] = load_elements(g->at[j] + at, channel_step(g, dtype), dtype ? dtype : g->dtype,
                                 left);
        UNROLL
        for (ptrdiff_t r = 0; r < rows; r++) {
            const vec weight = vec_splat(weights[r * BLOCK_KEYS + j]);
            UNROLL
            for (int v = 0; v < vecs; v++)
                sum[r][v] = vec_fma(weight, x[v], sum[r][v]);
        }
    }
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)rows * vecs; i++)
        vec_store(out + i / vecs * PAIR + i % vecs * VEC, sum[i / vecs][i % vecs]);
}

INLINE void sum_rows(float *out, ptrdiff_t stride, const float *weights, int v_dim,
                     const key_group *g, ptrdiff_t at, const int rows, const bool prefetch,
                     const int32_t dtype) {
    const ptrdiff_t step = channel_step(g, dtype);
    for (const float *end = out + v_dim / PAIR * stride; out != end;
         out += stride, at += PAIR * step) {
        if (prefetch) prefetch_pairs(g, (uintptr_t)at, VALUE_KEYS, dtype);
        sum_channels(out, weights, g, at, PAIR, rows, 2, dtype);
    }
    for (int left = v_dim % PAIR; left > 0; left -= VEC, out += VEC, at += VEC * step)
        sum_channels(out, weights, g, at, left, rows, 1, dtype);
}

INLINE void sum_values_as(const ba_tile *tile, const ba_step *step, const int32_t dtype) {
    const int v_dim = tile->v_dim, heads = tile->heads, rows = tile->head_rows;
    const ptrdiff_t head_step = step->v.head_step, stride = pair_stride(tile);
    const ptrdiff_t bytes = (heads - 1) * head_step + v_dim * step->v.step;
    for (int j = step->first; j < step->last; j += VALUE_KEYS) {
        const key_group g =
            group_at(step, &step->v, j, VALUE_KEYS, bytes, &step->ahead[BA_NEXT_KEYS]);
        const float *weights = (const float *)step->scratch + (j - step->first);
        float *out = step->state.out;
        for (int head = 0; head < heads; head++) {
            const int first = (rows - 1) % VALUE_ROWS + 1;
            UNROLL
            for (int n = 1; n <= VALUE_ROWS; n++)
                if (n == first)
                    sum_rows(out, stride, weights, v_dim, &g, head * head_step, n, true, dtype);
            for (ptrdiff_t row = first; row < rows; row += VALUE_ROWS)
                sum_rows(out + row * PAIR, stride, weights + row * BLOCK_KEYS, v_dim, &g,
                         head * head_step, VALUE_ROWS, false, dtype);
            out += (ptrdiff_t)rows * PAIR;
            weights += (ptrdiff_t)rows * BLOCK_KEYS;
        }
    }
}

static __attribute__((noinline)) void sum_values(const ba_tile *tile, const ba_step *step) {
    if (rows_are_dense(&step->v))
        WITH_FLOAT_TYPE(step->v.dtype, sum_values_as, tile, step);
    else
        sum_values_as(tile, step, STRIDED);
}

static void decode_step(const ba_tile *tile, const ba_step *step) {
    dot_keys(tile, step);
    weigh_rows(tile, step);
    sum_values(tile, step);
}

static size_t scratch_bytes(int rows, int dim, int v_dim) {
    (void)dim;
    (void)v_dim;
    return sizeof(float) * BLOCK_KEYS * (size_t)rows;
}

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    for (int row = 0; row < tile->rows; row++) {
        for (int d = 0, left = tile->dim; left > 0; d += PAIR, left -= PAIR) {
            float *to = (float *)packed + place_of(tile, row, d);
            vec x[2] = {row_load(q, row, d, left),
                        left > VEC ? row_load(q, row, d + VEC, left - VEC) : vec_splat(0)};
            if (left >= PAIR) vec_pair_order(x, tile->k_dtype);
            vec_store(to, vec_mul(x[0], factor));
            vec_store(to + VEC, vec_mul(x[1], factor));
        }
    }
}

static void fold_rows(const ba_tile *tile, const ba_state *into, const ba_state *from) {
    float own[VEC], other[VEC];
    for (int row = 0; row < tile->rows; row++) {
        if (row % VEC == 0) {
            vec a, b;
            fold_totals(tile, into, from, row, &a, &b);
            vec_store(own, a);
            vec_store(other, b);
        }
        const vec a = vec_splat(own[row % VEC]), b = vec_splat(other[row % VEC]);
        for (int e = 0; e < tile->v_dim; e += VEC) {
            const ptrdiff_t at = place_of(tile, row, e);
            vec_store(into->out + at,
                      vec_fma(vec_load(into->out + at), a, vec_mul(vec_load(from->out + at), b)));
        }
    }
}

static void store_rows(const ba_tile *tile, const ba_state *state, const ba_rows *out) {
    for (int row = 0; row < tile->rows; row++) {

        const vec sum = vec_splat(state->sum[row]);
        for (int e = 0, left = tile->v_dim; left > 0; e += PAIR, left -= PAIR) {
            const float *from = state->out + place_of(tile, row, e);
            vec x[2] = {vec_load(from), vec_load(from + VEC)};
            if (left >= PAIR) vec_pair_order(x, tile->v_dtype);
            row_store(out, row, e, left, normalised(x[0], sum));
            if (left > VEC) row_store(out, row, e + VEC, left - VEC, normalised(x[1], sum));
        }
    }
}

const ba_kernel BA_FOR_ISA(ba_decode) = {
    .block_keys = BLOCK_KEYS,
    .row_step = 1,
    .strip_rows = 1,
    .tile_rows = 15,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = decode_step,
    .fold = fold_rows,
    .store = store_rows,
};
