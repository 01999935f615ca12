/* The prefill kernel on AMX in bf16: S^T = K Q^T and O^T = V^T P^T, as in prefill_fma.c.
 *
 * A strip is one tile register (TMM) wide, and a pass takes two strips through a block, so that
 * four accumulators need one load for each multiply. The softmax takes as long as both products, so
 * the passes form a software pipeline, in which the vector unit works on one while the matrix unit
 * works on its neighbours:
 *
 *     matrix unit   K Q^T of pass 1 |          | V^T P^T of pass 0 | K Q^T of pass 2 |
 *     vector unit   ... exp of 0    | max of 1 | exp of pass 1 ...................   | max of 2
 *
 * The softmax is the limit, and two passes' scores (64 KiB) overflow L1. Blocks of 128 keys, larger
 * tiles and huge pages gain nothing on Emerald Rapids. */
#define STRIP_VECS 1
#define PREFETCH_LOCALITY 2 /* to L2, since the scores fill L1 */
#include "cpu/kernels/prefill/amx_output.h"
#include "cpu/kernels/prefill/amx_softmax.h"
#include "cpu/kernels/simd/tiles_amx.h"

typedef struct scratch {
    float lines[2][2 * STRIP_WORDS];     /* passes take turns */
    float products[2][2][2 * TMM_WORDS]; /* of V^T P^T: [n % 2][strip] */
    float bias[2][BIAS_LINES(BLOCK_KEYS) * SIDE];
    float panels[]; /* K, and then V^T */
} scratch;

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) + sizeof(float) * (size_t)(panel_words(dim) + panel_words(v_dim));
}

/* The work that is spread between the multiplies. */
typedef struct side_work {
    exponentials exponentials;
    bool products_are_short; /* so that every multiply needs exponentials beside it */
    prefetcher ahead;
} side_work;

/* Two sequences of TMM operands along the summed axis. */
typedef struct operand {
    const float *first, *second;
} operand;

/* Stores A B as two matrices of 32 lines, one for each strip. */
INLINE void multiply_tmms(float *c0, float *c1, operand a, operand b, int depth, side_work *side) {
    exponentials *x = &side->exponentials;
    __asm__ volatile("" ::: "memory"); /* GCC's tile loads do not say that they read memory */
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (ptrdiff_t at = 0; at < (ptrdiff_t)depth * TMM_WORDS; at += TMM_WORDS) {
        /* A streams from L2; the hint keeps it from pushing B and the scores out of L1. */
        _tile_stream_loadd(4, a.first + at, LINE_BYTES);
        _tile_loadd(6, b.first + at, LINE_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, b.second + at, LINE_BYTES);
        take_some_exponentials(x);
        _tile_dpbf16ps(1, 4, 7);
        _tile_stream_loadd(5, a.second + at, LINE_BYTES);
        if (side->products_are_short) take_some_exponentials(x);
        _tile_dpbf16ps(2, 5, 6);
        take_some_exponentials(x);
        _tile_dpbf16ps(3, 5, 7);
        if (side->products_are_short) take_some_exponentials(x);
        prefetch_some(&side->ahead);
    }
    _tile_stored(0, c0, LINE_BYTES);
    _tile_stored(1, c1, LINE_BYTES);
    _tile_stored(2, c0 + TMM_WORDS, LINE_BYTES);
    _tile_stored(3, c1 + TMM_WORDS, LINE_BYTES);
}

INLINE void qk_product(const ba_tile *tile, const ba_step *step, const pass *p, side_work *side) {
    const scratch *s = step->scratch;
    const int depth = tmm_count(tile->dim);
    const ptrdiff_t stride = (ptrdiff_t)depth * TMM_WORDS;
    const float *q = (const float *)step->queries + p->row / SIDE * stride;
    for (ptrdiff_t j = p->keys.begin; j < p->keys.end; j += PAIR) {
        const float *k = s->panels + j / SIDE * stride;
        multiply_tmms(p->lines + j * SIDE, p->lines + STRIP_WORDS + j * SIDE,
                      (operand){k, k + stride}, (operand){q, q + stride}, depth, side);
    }
}

/* The channels from PAIR * n on of a strip's accumulator. */
INLINE float *acc_of(const ba_tile *tile, const ba_step *step, const pass *p, int strip,
                     ptrdiff_t n) {
    return step->state.acc + column_offset(column_of(p, strip), tile->v_dim) + n * 2 * TMM_WORDS;
}

/* O^T += V^T P^T. Each iteration accumulates the product of the one before, whose TMM stores have
 * completed by then. A state's first product is stored as it is. */
INLINE void pv_product(const ba_tile *tile, const ba_step *step, const pass *p, side_work *side) {
    scratch *s = step->scratch;
    const ptrdiff_t skipped = (ptrdiff_t)p->keys.begin / PAIR * TMM_WORDS,
                    stride = (ptrdiff_t)KEY_TMMS * TMM_WORDS;
    const operand weights = {p->lines + skipped, p->lines + STRIP_WORDS + skipped};
    const int count = tmm_count(tile->v_dim);
    const bool adds = !step->acc_is_unset;
    for (ptrdiff_t n = 0; n <= count; n++) {
        if (n < count) {
            const float *v = s->panels + panel_words(tile->dim) + 2 * n * stride + skipped;
            multiply_tmms(adds ? s->products[n % 2][0] : acc_of(tile, step, p, 0, n),
                          adds ? s->products[n % 2][1] : acc_of(tile, step, p, 1, n),
                          (operand){v, v + stride}, weights, (p->keys.end - p->keys.begin) / PAIR,
                          side);
        }
        for (int strip = 0; adds && n && strip < 2; strip++) {
            const float *product = s->products[(n - 1) % 2][strip];
            float *acc = acc_of(tile, step, p, strip, n - 1);
            const vec rescale = p->rescale[strip];
            UNROLL
            for (int at = 0; at < 2 * TMM_WORDS; at += SIDE)
                vec_store(acc + at, vec_fma(vec_load(acc + at), rescale, vec_load(product + at)));
        }
    }
}

/* Finds the first pass from `row` on that sees a key, and loads its mask. Returns its keys, which
 * are none at the end of the head. */
INLINE index_range find_pass(const ba_tile *tile, const ba_step *step, int head, int *row) {
    scratch *s = step->scratch;
    const int first = head * tile->head_rows;
    for (; *row < first + tile->head_rows; *row += PASS_ROWS) {
        const index_range keys = keys_in_band(step, *row - first, PASS_ROWS);
        const pass p = {.row = *row};
        bool seen = keys.begin < keys.end && !step->mask.at;
        for (int strip = 0; keys.begin < keys.end && step->mask.at && strip < 2; strip++)
            seen |= with_isa(load_bias)(step, column_of(&p, strip), keys, s->bias[strip]);
        if (seen) return keys;
        if (step->acc_is_unset)
            memset(acc_of(tile, step, &p, 0, 0), 0,
                   sizeof(float) * PASS_ROWS * (size_t)round_up(tile->v_dim, PAIR));
    }
    return (index_range){0, 0};
}

static __attribute__((noinline)) void with_isa(step_head)(const ba_tile *tile, const ba_step *step,
                                                          int head, prefetcher ahead) {
    scratch *s = step->scratch;
    int row = head * tile->head_rows;
    index_range keys = find_pass(tile, step, head, &row);
    if (keys.begin == keys.end) return;
    with_isa(pack_keys)(tile, step, rows_of_head(&step->k, head), s->panels);
    with_isa(pack_values)(tile, step, rows_of_head(&step->v, head),
                          s->panels + panel_words(tile->dim));

    side_work side = {.products_are_short = tmm_count(tile->dim) + tmm_count(tile->v_dim) < 8,
                      .ahead = ahead};
    pass before = {0};
    for (int turn = 0;; turn ^= 1) {
        pass now = {.row = row, .keys = round_out(keys, PAIR), .lines = s->lines[turn]};
        const bool drains = keys.begin == keys.end;
        qk_product(tile, step, &now, &side);
        end_softmax(step, &before, &side.exponentials);
        if (!drains)
            side.exponentials =
                begin_softmax(tile, step, &now, keys, (const float *[]){s->bias[0], s->bias[1]});
        if (before.lines) pv_product(tile, step, &before, &side);
        if (drains) return;
        before = now;
        row += PASS_ROWS;
        keys = find_pass(tile, step, head, &row);
    }
}

static void with_isa(prefill_step)(const ba_tile *tile, const ba_step *step) {
    int calls = 0; /* of prefetch_some on each head */
    for (int row = 0; row < tile->head_rows; row += PASS_ROWS) {
        const index_range keys = keys_in_band(step, row, PASS_ROWS);
        calls += tmm_count(max_int(keys.end - keys.begin, 0)) *
                 (tmm_count(tile->dim) + tmm_count(tile->v_dim));
    }
    for (int head = 0; head < tile->heads; head++) {
        ba_prefetch_list lists[BA_PREFETCH_LISTS];
        with_isa(step_head)(tile, step, head, prefetcher_on_head(tile, step, head, calls, lists));
    }
}

const ba_kernel ba_prefill_amx = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = PASS_ROWS,
    .strip_rows = PASS_ROWS,
    .tile_rows = 512,
    .long_split_keys = 2048,
    .sets_acc = true,
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_query_pairs),
    .step = with_isa(prefill_step),
    .merge = with_isa(merge_strips),
    .store = with_isa(store_output),
    .enter = with_isa(configure_tiles),
    .leave = with_isa(release_tiles),
};
