/* The prefill kernel with Arm's BFMMLA in bf16: S^T = K Q^T and O^T = V^T P^T, as in prefill_fma.c.
 */
#define STRIP_VECS 2
#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/prefill/prefill_template.h"
#include "cpu/kernels/simd/fragments_neon.h"

enum { BLOCK_KEYS = 128 };

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    fragment weights[BLOCK_KEYS];
    fragment keys[]; /* and then the values */
} scratch;

/* The fragments in a panel of 8 lines: as many as its depth has numbers. */
INLINE ptrdiff_t panel_size(int depth) { return round_up(depth, VEC); }

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) + sizeof(fragment) * (BLOCK_KEYS / LINES) *
                                 (size_t)(panel_size(dim) + round_up(v_dim, LINES));
}

INLINE fragment *values_of(const ba_tile *tile, scratch *s) {
    return s->keys + BLOCK_KEYS / LINES * panel_size(tile->dim);
}

INLINE float *bias_of(const ba_step *step) { return ((scratch *)step->scratch)->bias; }

static void with_isa(pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    for (int row = 0; row < tile->rows; row += 2) {
        fragment *to = (fragment *)packed + row / LINES * panel_size(tile->dim) + row % LINES / 2;
        for (int d = 0; d < tile->dim; d += VEC)
            to[d] = fragment_of(vec_mul(row_load(q, row, d, tile->dim - d), factor),
                                vec_mul(row_load(q, row + 1, d, tile->dim - d), factor));
    }
}

/* Outside the step a key or value is zero: its weight is 0, but 0 * NaN is not. */
INLINE vec load_channels(const ba_step *step, const ba_rows *rows, int j, int e, int n) {
    return j < step->begin || j >= step->end || n <= 0 ? vec_splat(0) : cache_load(rows, j, e, n);
}

INLINE void pack_kv(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    const index_range all = round_out((index_range){step->begin, step->end}, LINES);
    const int dim = tile->dim, v_dim = tile->v_dim;
    for (int j = all.begin; j < all.end; j += 2) {
        fragment *to = s->keys + j / LINES * panel_size(dim) + j % LINES / 2;
        for (int d = 0; d < dim; d += VEC)
            to[d] = fragment_of(load_channels(step, k, j, d, dim - d),
                                load_channels(step, k, j + 1, d, dim - d));
    }
    for (int j = all.begin; j < all.end; j += VEC) {
        for (int e = 0; e < round_up(v_dim, LINES); e += VEC) {
            vec x[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++)
                x[i] = load_channels(step, v, j + i, e, v_dim - e);
            store_transposed(
                values_of(tile, s) + e / LINES * panel_size(BLOCK_KEYS) + j + e % LINES / 2, x);
        }
    }
}

/* Returns the rescale factor for the column's accumulator. */
static vec with_isa(softmax_column)(const ba_tile *tile, const ba_step *step, column c,
                                    index_range keys, index_range all) {
    scratch *s = step->scratch;
    float *scores = s->scores + c.lane;
    vec rescale, sum = vec_splat(0);
    const vec row_max = update_row_max(tile, step, c, keys, s->bias, scores, &rescale);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    fill_padding(c, keys, all, scores, -INFINITY);
    float room[BLOCK_KEYS * VEC];
    const float *keep = dropout_mask_of(step, c, all, room);
    for (int j = all.begin; j < all.end; j += VEC) {
        vec weight[VEC];
        UNROLL
        for (int i = 0; i < VEC; i++)
            weight[i] = weight_of(vec_load(scores + (j + i) * c.width), row_max, to_log2);
        sum = vec_add(sum, vec_add(vec_add(weight[0], weight[1]), vec_add(weight[2], weight[3])));
        UNROLL
        for (int i = 0; i < VEC; i++)
            weight[i] = after_dropout(weight[i], keep, j + i);
        store_transposed(s->weights + j + c.lane / 2, weight);
    }
    update_row_sum(step, c, rescale, sum);
    return rescale;
}

INLINE int prefetch_calls(const ba_tile *tile, index_range keys) {
    return (keys.end - keys.begin + tile->v_dim) / LINES;
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    const index_range all = round_out(keys, LINES);
    const ptrdiff_t panel = panel_size(tile->dim);
    for (ptrdiff_t j = all.begin; j < all.end; j += LINES) {
        prefetch_some(ahead);
        micro_kernel(s->scores + j * STRIP_ROWS, s->keys + j / LINES * panel,
                     (const fragment *)step->queries + row / LINES * panel, panel, NULL);
    }
    vec rescale[STRIP_VECS];
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        rescale[c.lane / VEC] = with_isa(softmax_column)(tile, step, c, keys, all);
    float *out = step->state.acc + column_offset(strip, tile->v_dim);
    for (ptrdiff_t e = 0; e < tile->v_dim; e += LINES) {
        prefetch_some(ahead);
        micro_kernel(out + e * STRIP_ROWS,
                     values_of(tile, s) + e / LINES * panel_size(BLOCK_KEYS) + all.begin,
                     s->weights + all.begin, all.end - all.begin, rescale);
    }
}

const ba_kernel ba_prefill_neon_bf16 = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = STRIP_ROWS,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 512,
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_queries),
    .step = with_isa(prefill_step),
    .merge = with_isa(merge_strips),
    .store = with_isa(store_strips),
};
