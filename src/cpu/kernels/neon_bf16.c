/* Many rows with Arm's BFMMLA in bf16: S^T = K Q^T and O^T = V^T P^T, as in prefill.c. */
#include "cpu/kernels/blocks_neon.h"

enum { BLOCK_KEYS = 128, GROUP_ROWS = STRIP_ROWS };

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    block weights[BLOCK_KEYS];
    block keys[]; /* and then the values */
} scratch;

/* A run has as many blocks as its depth has numbers. */
INLINE ptrdiff_t run_of(int depth) { return round_up(depth, VEC); }

static size_t scratch_bytes(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) +
           sizeof(block) * (BLOCK_KEYS / LINES) * (size_t)(run_of(dim) + round_up(v_dim, LINES));
}

INLINE block *values_of(const ba_tile *tile, scratch *s) {
    return s->keys + BLOCK_KEYS / LINES * run_of(tile->dim);
}

INLINE float *bias_of(const ba_step *step, int strip) {
    (void)strip;
    return ((scratch *)step->scratch)->bias;
}

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    for (int row = 0; row < tile->rows; row += 2) {
        block *to = (block *)packed + row / LINES * run_of(tile->dim) + row % LINES / 2;
        for (int d = 0; d < tile->dim; d += VEC)
            to[d] = block_of(vec_mul(row_load(q, row, d, tile->dim - d), factor),
                             vec_mul(row_load(q, row + 1, d, tile->dim - d), factor));
    }
}

/* Outside the step a key or value is zero: its weight is 0, but 0 * NaN is not. */
INLINE vec load_channels(const ba_step *step, const ba_rows *rows, int j, int e, int n) {
    return j < step->first || j >= step->last || n <= 0 ? vec_splat(0) : row_load(rows, j, e, n);
}

static void stage(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    const key_span all = widened((key_span){step->first, step->last}, LINES);
    const int dim = tile->dim, v_dim = tile->v_dim;
    for (int j = all.first; j < all.last; j += 2) {
        block *to = s->keys + j / LINES * run_of(dim) + j % LINES / 2;
        for (int d = 0; d < dim; d += VEC)
            to[d] = block_of(load_channels(step, k, j, d, dim - d),
                             load_channels(step, k, j + 1, d, dim - d));
    }
    for (int j = all.first; j < all.last; j += VEC) {
        for (int e = 0; e < round_up(v_dim, LINES); e += VEC) {
            vec x[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++)
                x[i] = load_channels(step, v, j + i, e, v_dim - e);
            store_transposed(
                values_of(tile, s) + e / LINES * run_of(BLOCK_KEYS) + j + e % LINES / 2, x);
        }
    }
}

/* Returns the factor for the column's sums so far. */
static vec weigh_column(const ba_tile *tile, const ba_step *step, column c, key_span keys,
                        key_span all) {
    scratch *s = step->scratch;
    float *scores = s->scores + c.lane;
    vec decay, sum = vec_splat(0);
    const vec pivot = score_column(tile, step, c, keys, s->bias, scores, &decay);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    fill_margins(c, keys, all, scores, -INFINITY);
    float room[BLOCK_KEYS * VEC];
    const float *factors = factors_of(step, c, all, room);
    for (int j = all.first; j < all.last; j += VEC) {
        vec weight[VEC];
        UNROLL
        for (int i = 0; i < VEC; i++)
            weight[i] = weight_of(vec_load(scores + (j + i) * c.width), pivot, to_log2);
        sum = vec_add(sum, vec_add(vec_add(weight[0], weight[1]), vec_add(weight[2], weight[3])));
        UNROLL
        for (int i = 0; i < VEC; i++)
            weight[i] = after_dropout(weight[i], factors, j + i);
        store_transposed(s->weights + j + c.lane / 2, weight);
    }
    add_to_sums(step, c, decay, sum);
    return decay;
}

INLINE int turns_of(const ba_tile *tile, key_span keys) {
    return (keys.last - keys.first + tile->v_dim) / LINES;
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, key_span keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    const key_span all = widened(keys, LINES);
    const ptrdiff_t run = run_of(tile->dim);
    for (ptrdiff_t j = all.first; j < all.last; j += LINES) {
        prefetch_turn(ahead);
        multiply(s->scores + j * STRIP_ROWS, s->keys + j / LINES * run,
                 (const block *)step->queries + row / LINES * run, run, NULL);
    }
    vec decay[STRIP_VECS];
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        decay[c.lane / VEC] = weigh_column(tile, step, c, keys, all);
    float *out = step->state.out + column_offset(strip, tile->v_dim);
    for (ptrdiff_t e = 0; e < tile->v_dim; e += LINES) {
        prefetch_turn(ahead);
        multiply(out + e * STRIP_ROWS,
                 values_of(tile, s) + e / LINES * run_of(BLOCK_KEYS) + all.first,
                 s->weights + all.first, all.last - all.first, decay);
    }
}

#include "cpu/kernels/strip_step.h"

const ba_kernel ba_prefill_neon_bf16 = {
    .block_keys = BLOCK_KEYS,
    .row_step = STRIP_ROWS,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 512,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = step_strips,
    .fold = fold_strips,
    .store = store_strips,
};
