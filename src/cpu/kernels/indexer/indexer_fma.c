/* The indexer's scores on FMA units.
 *
 * It uses the prefill kernel's micro-kernel with the operands exchanged: a strip is keys, and the
 * heads of a query are broadcast. The sum over the heads then needs no reduction across lanes. */
#include "cpu/kernels/common/gemm.h"
#include "cpu/kernels/decode/row_softmax.h"
#include "cpu/kernels/indexer/indexer_kernel.h"

_Static_assert(BLOCK_KEYS == BA_INDEXER_BLOCK && BLOCK_KEYS % STRIP_ROWS == 0,
               "a block must be whole strips");

enum { HEADS_AT_ONCE = 24 }; /* whole tiles of every micro-kernel, whose results stay in L1 */

typedef struct scratch {
    float dots[HEADS_AT_ONCE * STRIP_ROWS];
    float keys[]; /* K^T of a strip */
} scratch;

static size_t with_isa(scratch_bytes)(int dim) {
    return sizeof(scratch) + sizeof(float) * STRIP_ROWS * (size_t)round_up(dim, VEC);
}

INLINE void transpose_keys(const float *rows, ptrdiff_t stride, int dim, float *to) {
    for (ptrdiff_t key = 0; key < STRIP_ROWS; key += VEC)
        for (ptrdiff_t e = 0; e < dim; e += VEC)
            copy_transposed((char *)(to + e * STRIP_ROWS + key), sizeof *to * STRIP_ROWS,
                            (const char *)(rows + key * stride + e),
                            stride * (ptrdiff_t)sizeof *rows);
}

/* The heads are summed in their order, so a score's bits depend on its query and key alone. */
INLINE void score_strip(const ba_indexer_operands *o, ptrdiff_t token, int dim, scratch *s,
                        prefetcher *ahead, float *scores) {
    const float *weights = o->weights + token * o->group;
    const float *queries = o->queries + token * o->group * o->stride;
    vec sum[STRIP_VECS] = {0};
    for (int first = 0; first < o->group; first += HEADS_AT_ONCE) {
        const int heads = min_int(HEADS_AT_ONCE, o->group - first);
        gemm_f32(STRIP_ROWS)
            ->nn(s->dots, queries + first * o->stride, o->stride, heads, dim, s->keys, false,
                 ahead);
        for (ptrdiff_t h = 0; h < heads; h++) {
            UNROLL
            for (ptrdiff_t v = 0; v < STRIP_VECS; v++)
                sum[v] =
                    vec_fma(vec_max(vec_splat(0), vec_load(s->dots + h * STRIP_ROWS + v * VEC)),
                            vec_splat(weights[first + h]), sum[v]);
        }
    }
    UNROLL
    for (ptrdiff_t v = 0; v < STRIP_VECS; v++)
        vec_store(scores + v * VEC, sum[v]);
}

static void with_isa(score_block)(const ba_tile *tile, const ba_step *step,
                                  const ba_indexer_operands *o) {
    scratch *s = step->scratch;
    const index_range keys = round_out((index_range){step->begin, step->end}, STRIP_ROWS);
    const int strips = (keys.end - keys.begin) / STRIP_ROWS;
    prefetcher ahead = prefetcher_of(
        step->prefetch, strips * tile->rows * gemm_prefetch_calls(o->group, tile->dim, 0));
    for (ptrdiff_t j = keys.begin; j < keys.end; j += STRIP_ROWS) {
        transpose_keys(o->keys + j * o->stride, o->stride, tile->dim, s->keys);
        for (ptrdiff_t row = 0; row < tile->rows; row++)
            score_strip(o, row, tile->dim, s, &ahead, o->scores + row * BLOCK_KEYS + j);
    }
    for (int row = 0; (step->lo || step->mask.at) && row < tile->rows; row++)
        modify_row_scores(tile, step, row, keys, o->scores + (ptrdiff_t)row * BLOCK_KEYS);
}

const ba_indexer_kernel table_for_isa(ba_indexer) = {with_isa(scratch_bytes),
                                                     with_isa(score_block)};
