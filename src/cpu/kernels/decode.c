/* A few rows over a long cache. Memory sets the pace, so keys and values are widened in registers
 * straight from the cache, each byte once for all rows. Lanes are channels in the products and keys
 * in the softmax. Each product prefetches what the next one reads. */
#include "cpu/kernels/softmax.h"

enum { BLOCK_KEYS = 64, MAX_ROWS = 16, DOT_KEYS = 4, VALUE_ROWS = 4 };

INLINE ptrdiff_t padded(int channels) { return round_up(channels, BA_CHANNEL_PAD); }

/* Rows to fetch, a few with each turn of a loop. */
typedef struct prefetcher {
    char *const *next, *const *end;
    ptrdiff_t offset;
    int bytes;
} prefetcher;

INLINE prefetcher prefetcher_of(const ba_rows *rows, int first, int count, int channels) {
    char *const *next = rows->at + first;
    return (prefetcher){next, next + (rows_are_dense(rows) ? count : 0), rows->offset,
                        channels * (int)rows->step};
}

INLINE void prefetch_rows(prefetcher *p, int count) {
    for (; count > 0 && p->next != p->end; count--)
        prefetch_bytes(*p->next++ + p->offset, p->bytes);
}

/* `channels` is VEC except in the last vector of a row. */
INLINE vec load_channels(const char *p, int channels, int32_t dtype) {
#ifdef VEC_LOADS_PARTS
    if (channels < VEC) return vec_load_part(p, dtype, channels);
#endif
    (void)channels;
    return vec_load_as(p, dtype);
}

/* The rows themselves if the products can read them, else a copy in `panel`. */
INLINE ba_rows readable(const ba_rows *rows, const ba_step *step, int channels, char **at,
                        float *panel) {
#ifdef VEC_LOADS_PARTS
    if (rows_are_dense(rows)) return *rows;
#else
    if (rows_are_dense(rows) && channels % VEC == 0) return *rows;
#endif
    stage_rows(rows, step->first, step->last, channels, panel, panel_stride(channels));
    for (int j = step->first; j < step->last; j++)
        at[j] = (char *)(panel + j * panel_stride(channels));
    return (ba_rows){at, 0, sizeof(float), BANDATTN_F32};
}

INLINE void dot_channels(vec sum[DOT_ROWS][DOT_KEYS], const float *q, ptrdiff_t q_stride,
                         const char *const *key, ptrdiff_t d, int channels, const int rows,
                         const int32_t dtype) {
    vec query[DOT_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        query[r] = vec_load(q + r * q_stride + d);
    UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
        const vec x = load_channels(key[j] + d * ba_dtype_size(dtype), channels, dtype);
        UNROLL
        for (int r = 0; r < rows; r++)
            sum[r][j] = vec_fma(x, query[r], sum[r][j]);
    }
}

INLINE void dot_rows(float *scores, const float *q, int dim, const char *const *key, const int rows,
                     const int32_t dtype) {
    vec sum[DOT_ROWS][DOT_KEYS];
    UNROLL
    for (int i = 0; i < rows * DOT_KEYS; i++)
        sum[i / DOT_KEYS][i % DOT_KEYS] = vec_splat(0);
    ptrdiff_t d = 0;
    for (; d + VEC <= dim; d += VEC)
        dot_channels(sum, q, padded(dim), key, d, VEC, rows, dtype);
    if (d < dim) dot_channels(sum, q, padded(dim), key, d, dim % VEC, rows, dtype);
    UNROLL
    for (ptrdiff_t r = 0; r < rows; r++)
        vec_sum4(scores + r * BLOCK_KEYS, sum[r][0], sum[r][1], sum[r][2], sum[r][3]);
}

/* Scores count keys from step->first. */
INLINE void dot_keys(const ba_tile *tile, const ba_step *step, const ba_rows *k, float *scores,
                     const int32_t dtype) {
    const int keys = step->last - step->first, dim = tile->dim, rows = tile->rows;
    prefetcher values = prefetcher_of(&step->v, step->first, keys, tile->v_dim);
    for (int j = 0; j < keys; j += DOT_KEYS) {
        const char *key[DOT_KEYS];
        UNROLL
        for (int i = 0; i < DOT_KEYS; i++)
            key[i] = row_at(k, step->first + min_int(j + i, keys - 1), 0);
        prefetch_rows(&values, DOT_KEYS);
        for (ptrdiff_t row = 0; row < rows; row += DOT_ROWS) {
            const float *q = (const float *)step->queries + row * padded(dim);
            UNROLL
            for (int n = 1; n <= DOT_ROWS; n++)
                if (n == min_int(rows - (int)row, DOT_ROWS))
                    dot_rows(scores + row * BLOCK_KEYS + j, q, dim, key, n, dtype);
        }
    }
}

/* A row's dot products become weights in place. Returns the factor for its sums so far. */
INLINE float weigh_row(const ba_tile *tile, const ba_step *step, int row, float *scores) {
    const ba_scoring scoring = tile->scoring;
    const int first = step->first, keys = step->last - first;
    const bool shaped = scores_need_shaping(tile, step), edge = step->lo || keys % VEC;
    const vec lo = vec_splat(step->lo ? step->lo[row] : 0);
    const vec hi = vec_splat(step->lo ? step->hi[row] : (float)step->last);
    const vec old = vec_splat(step->state.max[row]), to_log2 = vec_splat(scoring.to_log2);

    vec max = old;
    for (int j = 0; j < keys; j += VEC) {
        vec x = vec_load(scores + j);
        if (shaped || edge) {
            const vec key = vec_count_from((float)(first + j));
            if (shaped) x = score_of_dot(&scoring, x);
            if (step->slopes)
                x = score_with_alibi(x, vec_splat(step->slopes[row]), vec_splat(step->position[row]),
                                     key);
            if (step->mask.at)
                x = score_with_bias(&scoring, x, row_load(&step->mask, row, first + j, keys - j));
            if (edge) x = score_in_band(x, key, lo, hi);
            vec_store(scores + j, x);
        }
        max = vec_max(x, max);
    }
    step->state.max[row] = vec_reduce_max(max);

    const vec pivot = pivot_of(vec_splat(step->state.max[row]));
    vec sum = vec_splat(0);
    for (int j = 0; j < keys; j += VEC) {
        const vec weight = weight_of(vec_load(scores + j), pivot, to_log2);
        vec_store(scores + j, weight);
        sum = vec_add(sum, weight);
    }
    float decay[VEC];
    vec_store(decay, weight_of(old, pivot, to_log2));
    step->state.sum[row] = step->state.sum[row] * decay[0] + vec_reduce_add(sum);
    return decay[0];
}

/* One pass over the keys, for some rows and channels. */
typedef struct value_pass {
    float *out;
    ptrdiff_t out_stride;
    const float *weights, *decay;
    char *const *values;
    ptrdiff_t offset;
    int keys;
} value_pass;

INLINE void sum_channels(const value_pass *p, int channels, const int rows, const int vecs,
                         const int32_t dtype) {
    vec sum[VALUE_ROWS][VALUE_VECS];
    UNROLL
    for (int i = 0; i < rows * vecs; i++)
        sum[i / vecs][i % vecs] = vec_splat(0);
    for (ptrdiff_t j = 0; j < p->keys; j++) {
        const char *value = p->values[j] + p->offset;
        vec x[VALUE_VECS];
        UNROLL
        for (ptrdiff_t v = 0; v < vecs; v++)
            x[v] = load_channels(value + v * VEC * ba_dtype_size(dtype), channels, dtype);
        UNROLL
        for (ptrdiff_t r = 0; r < rows; r++) {
            const vec weight = vec_splat(p->weights[r * BLOCK_KEYS + j]);
            UNROLL
            for (int v = 0; v < vecs; v++)
                sum[r][v] = vec_fma(weight, x[v], sum[r][v]);
        }
    }
    UNROLL
    for (ptrdiff_t i = 0; i < (ptrdiff_t)rows * vecs; i++) {
        float *to = p->out + i / vecs * p->out_stride + i % vecs * VEC;
        vec_store(to, vec_fma(vec_load(to), vec_splat(p->decay[i / vecs]), sum[i / vecs][i % vecs]));
    }
}

INLINE void sum_rows(value_pass p, int v_dim, prefetcher *keys, int per_pass, const int rows,
                     const int32_t dtype) {
    for (int left = v_dim, done; left > 0; left -= done) {
        prefetch_rows(keys, per_pass);
        done = left >= VALUE_VECS * VEC ? VALUE_VECS * VEC : VEC;
        if (done > VEC)
            sum_channels(&p, VEC, rows, VALUE_VECS, dtype);
        else
            sum_channels(&p, left, rows, 1, dtype);
        p.out += done;
        p.offset += (ptrdiff_t)done * ba_dtype_size(dtype);
    }
}

INLINE void sum_values(const ba_tile *tile, const ba_step *step, const ba_rows *v,
                       const float *weights, const float *decay, const int32_t dtype) {
    const int v_dim = tile->v_dim;
    const int passes = (int)(ba_ceil_div(tile->rows, VALUE_ROWS) * ba_ceil_div(v_dim, (int64_t)VALUE_VECS * VEC));
    const int per_pass = (int)ba_ceil_div(step->next_keys, passes);
    prefetcher keys = prefetcher_of(&step->next_k, 0, step->next_keys, tile->dim);
    for (ptrdiff_t row = 0; row < tile->rows; row += VALUE_ROWS) {
        const value_pass pass = {.out = step->state.out + row * padded(v_dim),
                                 .out_stride = padded(v_dim),
                                 .weights = weights + row * BLOCK_KEYS,
                                 .decay = decay + row,
                                 .values = v->at + step->first,
                                 .offset = v->offset,
                                 .keys = step->last - step->first};
        UNROLL
        for (int n = 1; n <= VALUE_ROWS; n++)
            if (n == min_int(tile->rows - (int)row, VALUE_ROWS))
                sum_rows(pass, v_dim, &keys, per_pass, n, dtype);
    }
}

static size_t scratch_bytes(int dim, int v_dim) {
    return sizeof(float) * BLOCK_KEYS * (size_t)(MAX_ROWS + panel_stride(max_int(dim, v_dim)));
}

static void decode_step(const ba_tile *tile, const ba_step *step) {
    float *scores = step->scratch, *panel = scores + (ptrdiff_t)MAX_ROWS * BLOCK_KEYS;
    float decay[MAX_ROWS];
    char *staged[BLOCK_KEYS];

    const ba_rows k = readable(&step->k, step, tile->dim, staged, panel);
    WITH_FLOAT_TYPE(k.dtype, dot_keys, tile, step, &k, scores);
    for (int row = 0; row < tile->rows; row++)
        decay[row] = weigh_row(tile, step, row, scores + (ptrdiff_t)row * BLOCK_KEYS);
    const ba_rows v = readable(&step->v, step, tile->v_dim, staged, panel);
    WITH_FLOAT_TYPE(v.dtype, sum_values, tile, step, &v, scores, decay);
}

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    for (int row = 0; row < tile->rows; row++)
        for (int d = 0; d < tile->dim; d += VEC)
            vec_store((float *)packed + row * padded(tile->dim) + d,
                      vec_mul(row_load(q, row, d, tile->dim - d), factor));
}

static void fold_rows(const ba_tile *tile, const ba_state *into, const ba_state *from) {
    float own[MAX_ROWS], other[MAX_ROWS];
    for (int row = 0; row < tile->rows; row += VEC) {
        vec a, b;
        fold_totals(tile, into, from, row, &a, &b);
        vec_store(own + row, a);
        vec_store(other + row, b);
    }
    for (int row = 0; row < tile->rows; row++) {
        float *a = into->out + row * padded(tile->v_dim);
        const float *b = from->out + row * padded(tile->v_dim);
        for (int e = 0; e < tile->v_dim; e += VEC)
            vec_store(a + e, vec_fma(vec_load(a + e), vec_splat(own[row]),
                                     vec_mul(vec_load(b + e), vec_splat(other[row]))));
    }
}

static void store_rows(const ba_tile *tile, const ba_state *state, const ba_rows *out) {
    for (int row = 0; row < tile->rows; row++)
        for (int e = 0; e < tile->v_dim; e += VEC)
            row_store(out, row, e, tile->v_dim - e,
                      normalised(vec_load(state->out + row * padded(tile->v_dim) + e),
                                 vec_splat(state->sum[row])));
}

const ba_kernel BA_FOR_ISA(ba_decode) = {
    .block_keys = BLOCK_KEYS,
    .row_step = 1,
    .strip_rows = MAX_ROWS,
    .tile_rows = MAX_ROWS - 1,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = decode_step,
    .fold = fold_rows,
    .store = store_rows,
};
