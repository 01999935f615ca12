/* The prefill kernel on FMA units. It computes S^T = K Q^T and O^T = V^T P^T, one strip at a time.
 *
 * In this transposed form both products broadcast K or V and load whole vectors of rows, so one
 * micro-kernel serves both and the KV cache is never transposed. K and V are packed as f32 once for
 * each step, and all strips of the tile share them. */
#ifdef BA_VEC_AVX512
#define STRIP_VECS 3 /* a strip's Q^T or P^T is then 24 KiB, and fits in an L1 of 32 KiB */
#endif
#include "cpu/kernels/common/cache_rows.h"
#include "cpu/kernels/common/dropout_mask.h"
#include "cpu/kernels/common/gemm.h"
#include "cpu/kernels/prefill/prefill_template.h"

enum { BLOCK_KEYS = 128 };

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    float keys[]; /* and then the values */
} scratch;

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) +
           sizeof(float) * BLOCK_KEYS * (size_t)(panel_stride(dim) + panel_stride(v_dim));
}

INLINE float *values_of(const ba_tile *tile, scratch *s) {
    return s->keys + BLOCK_KEYS * panel_stride(tile->dim);
}

INLINE float *bias_of(const ba_step *step) { return ((scratch *)step->scratch)->bias; }

INLINE void pack_kv(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    with_vec(ba_pack_cache_rows)(k, step->begin, step->end, 0, tile->dim, s->keys,
                                 panel_stride(tile->dim));
    if (!tile->v_in_k)
        with_vec(ba_pack_cache_rows)(v, step->begin, step->end, 0, tile->v_dim, values_of(tile, s),
                                     panel_stride(tile->v_dim));
}

/* Turns dot products into weights, in place. Returns the rescale factor for the accumulator. */
static __attribute__((noinline)) vec with_isa(softmax_column)(const ba_tile *tile,
                                                              const ba_step *step, column c,
                                                              index_range keys, const float *bias,
                                                              float *scores) {
    vec rescale, sum[BA_WEIGHT_SUMS] = {0};
    const vec row_max = update_row_max(tile, step, c, keys, bias, scores, &rescale);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    const index_range all = round_out(keys, BA_WEIGHT_SUMS);
    fill_padding(c, keys, all, scores, -INFINITY);
    float room[BLOCK_KEYS * VEC];
    const float *keep = dropout_mask_of(step, c, all, room);
    for (int j = all.begin; j < all.end; j += BA_WEIGHT_SUMS) {
        UNROLL
        for (int i = 0; i < BA_WEIGHT_SUMS; i++) {
            const vec weight = weight_of(vec_load(scores + (j + i) * c.width), row_max, to_log2);
            vec_store(scores + (j + i) * c.width, after_dropout(weight, keep, j + i));
            sum[i] = vec_add(sum[i], weight);
        }
    }
    update_row_sum(step, c, rescale, total_of_sums(sum));
    return rescale;
}

INLINE int prefetch_calls(const ba_tile *tile, index_range keys) {
    return gemm_prefetch_calls(keys.end - keys.begin, tile->dim, tile->v_dim);
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    const ptrdiff_t k_stride = panel_stride(tile->dim);
    const ptrdiff_t v_stride = tile->v_in_k ? k_stride : panel_stride(tile->v_dim);
    const int count = keys.end - keys.begin;
    float rescale[STRIP_ROWS], *scores = s->scores + keys.begin * strip.width;
    gemm_f32(strip.width)
        ->nn(scores, s->keys + keys.begin * k_stride, k_stride, count, tile->dim,
             (const float *)step->queries + column_offset(strip, tile->dim), false, ahead);
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        vec_store(rescale + c.lane,
                  with_isa(softmax_column)(tile, step, c, keys, s->bias, s->scores + c.lane));
    gemm_f32(strip.width)
        ->tn(step->state.acc + column_offset(strip, tile->v_dim), rescale,
             (tile->v_in_k ? s->keys : values_of(tile, s)) + keys.begin * v_stride, v_stride,
             tile->v_dim, scores, count, ahead);
}

static void with_isa(pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed) {
    for (int row = 0; row < tile->rows; row += VEC)
        pack_query_column(tile, q, column_at(tile, row), packed);
}

const ba_kernel table_for_isa(ba_prefill) = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = VEC,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 256,
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_queries),
    .step = with_isa(prefill_step),
    .merge = with_isa(merge_strips),
    .store = with_isa(store_strips),
};
