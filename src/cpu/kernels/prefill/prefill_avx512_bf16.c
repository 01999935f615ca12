/* The prefill kernel with VDPBF16PS, which does two products in each lane. AMD's cores run it at
 * the rate of an FMA. On Intel's it is slower than converting to f32, and is not used. */
#include "cpu/kernels/common/gemm.h"
#include "cpu/kernels/prefill/prefill_template.h"
#include "cpu/kernels/simd/pairs_avx512.h"

enum { BLOCK_KEYS = 128 };

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    float keys[]; /* [key][pair of channels], and then the values, [pair of keys][channel] */
} scratch;

INLINE int words_of(int dim) { return (dim + 1) / 2; }

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) + sizeof(float) * BLOCK_KEYS *
                                 (size_t)(panel_stride(words_of(dim)) + panel_stride(v_dim) / 2);
}

INLINE float *values_of(const ba_tile *tile, scratch *s) {
    return s->keys + BLOCK_KEYS * panel_stride(words_of(tile->dim));
}

INLINE float *bias_of(const ba_step *step) { return ((scratch *)step->scratch)->bias; }

INLINE vec load_value(const ba_step *step, const ba_rows *v, int j, int e, int n) {
    return j < step->begin || j >= step->end ? vec_splat(0) : cache_load(v, j, e, n);
}

/* How many of a row's channels can be packed as they are, without a conversion or a tail. */
INLINE int plain_channels(const ba_rows *rows, int channels, int per_load) {
    return rows->dtype == BANDATTN_BF16 ? dense_channels(rows, channels, per_load) : 0;
}

INLINE void pack_keys(const ba_step *step, const ba_rows *k, int dim, float *panel) {
    const int plain = plain_channels(k, dim, PAIR);
    for (int j = step->begin; j < step->end; j++) {
        const uint16_t *from = (const uint16_t *)row_at(k, j, 0);
        float *to = panel + j * panel_stride(words_of(dim));
        for (int d = 0; d < plain; d += PAIR)
            vec_store(to + d / 2, vec_load(from + d));
        for (int d = plain; d < dim; d += PAIR)
            vec_store(to + d / 2, _mm512_castsi512_ps(load_channels(step, k, j, d, dim - d)));
    }
}

INLINE void pack_values(const ba_step *step, const ba_rows *v, int v_dim, float *panel) {
    const int plain = plain_channels(v, v_dim, VEC);
    for (int j = step->begin / 2 * 2; j < step->end; j += 2) {
        float *to = panel + j / 2 * panel_stride(v_dim);
        int e = 0;
        if (j >= step->begin && j + 1 < step->end) {
            const uint16_t *even = (const uint16_t *)row_at(v, j, 0);
            const uint16_t *odd = (const uint16_t *)row_at(v, j + 1, 0);
            for (; e < plain; e += VEC) {
                const __m512i low =
                    _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(even + e)));
                vec_store(to + e, vec_xor(_mm512_castsi512_ps(low), vec_load_bf16(odd + e)));
            }
        }
        for (; e < v_dim; e += VEC)
            vec_store(to + e, interleave_lines(load_value(step, v, j, e, v_dim - e),
                                               load_value(step, v, j + 1, e, v_dim - e)));
    }
}

INLINE void pack_kv(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    pack_keys(step, k, tile->dim, s->keys);
    pack_values(step, v, tile->v_dim, values_of(tile, s));
}

INLINE int prefetch_calls(const ba_tile *tile, index_range keys) {
    return gemm_prefetch_calls(keys.end - keys.begin, words_of(tile->dim), tile->v_dim);
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    const index_range all = round_out(keys, 2);
    const int words = words_of(tile->dim), first_pair = all.begin / 2;
    float rescale[STRIP_ROWS];
    gemm_bf16(strip.width)
        ->nn(s->scores + keys.begin * strip.width, s->keys + keys.begin * panel_stride(words),
             panel_stride(words), keys.end - keys.begin, words,
             (const float *)step->queries + queries_offset(tile, strip), false, ahead);
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        vec_store(rescale + c.lane,
                  with_isa(softmax_column)(tile, step, c, keys, round_out(keys, BA_WEIGHT_SUMS),
                                           s->bias, s->scores + c.lane));
    gemm_bf16(strip.width)
        ->tn(step->state.acc + column_offset(strip, tile->v_dim), rescale,
             values_of(tile, s) + first_pair * panel_stride(tile->v_dim), panel_stride(tile->v_dim),
             tile->v_dim, s->scores + first_pair * strip.width, all.end / 2 - first_pair, ahead);
}

const ba_kernel ba_prefill_avx512_bf16 = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = VEC,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 512,
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_query_pairs),
    .step = with_isa(prefill_step),
    .merge = with_isa(merge_strips),
    .store = with_isa(store_strips),
};
