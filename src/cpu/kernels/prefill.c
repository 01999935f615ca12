/* Many rows on FMA units: S^T = K Q^T and O^T = V^T P^T, one strip at a time.
 *
 * In this form both products broadcast K or V and load whole vectors of rows, so one micro-kernel
 * serves both and the cache is never transposed. It is widened to f32 once per step, for all the
 * strips of the tile. */
#include "cpu/kernels/strip.h"

enum {
    BLOCK_KEYS = 128,
    DEPTH = 128 /* channels of Q per pass, so that a strip's share stays in L1 */
};

/* C = A B, or C = diag(decay) C + A B. B and C are matrices of a strip. */
typedef struct product {
    float *c;
    const float *a, *b;
    ptrdiff_t a_line, a_depth; /* floats between A's elements along each axis */
    int lines, depth;
    const float *decay;
    prefetcher *ahead;
} product;

INLINE void multiply_lines(const product *p, int line, const int lines, const int vecs) {
    const float *a = p->a + line * p->a_line, *b = p->b;
    const ptrdiff_t width = (ptrdiff_t)vecs * VEC;
    prefetch_turn(p->ahead);
    vec sum[STRIP_WIDTH][STRIP_VECS];
    UNROLL
    for (int i = 0; i < lines * vecs; i++)
        sum[i / vecs][i % vecs] = vec_splat(0);

#pragma GCC unroll 4
    for (const float *end = b + p->depth * width; b != end; a += p->a_depth, b += width) {
        vec rows[STRIP_VECS];
        UNROLL
        for (ptrdiff_t v = 0; v < vecs; v++)
            rows[v] = vec_load(b + v * VEC);
        UNROLL
        for (int i = 0; i < lines; i++) {
            const vec x = vec_splat(a[i * p->a_line]);
            UNROLL
            for (int v = 0; v < vecs; v++)
                sum[i][v] = vec_fma(x, rows[v], sum[i][v]);
        }
    }

    float *c = p->c + line * width;
    UNROLL
    for (ptrdiff_t v = 0; v < vecs; v++) {
        const vec decay = p->decay ? vec_load(p->decay + v * VEC) : vec_splat(0);
        UNROLL
        for (int i = 0; i < lines; i++) {
            float *to = c + i * width + v * VEC;
            vec_store(to, p->decay ? vec_fma(vec_load(to), decay, sum[i][v]) : sum[i][v]);
        }
    }
}

INLINE void multiply_vecs(const product *p, const int vecs) {
    int line = 0, left = p->lines;
    /* Two lines have too few sums to hide the FMA's latency, so 8 lines go as 4 + 4, not 6 + 2. */
    for (; left >= STRIP_WIDTH && left != 8; line += STRIP_WIDTH, left -= STRIP_WIDTH)
        multiply_lines(p, line, STRIP_WIDTH, vecs);
    for (; left == 8 || left == 4; line += 4, left -= 4)
        multiply_lines(p, line, 4, vecs);
    if (STRIP_WIDTH > 5 && left == 5) multiply_lines(p, line, min_int(5, STRIP_WIDTH), vecs);
    if (left == 3) multiply_lines(p, line, 3, vecs);
    if (left == 2) multiply_lines(p, line, 2, vecs);
    if (left == 1) multiply_lines(p, line, 1, vecs);
}

INLINE void multiply(const product *p, ptrdiff_t width) {
    UNROLL
    for (int vecs = 1; vecs <= STRIP_VECS; vecs++)
        if (width == (ptrdiff_t)vecs * VEC) multiply_vecs(p, vecs);
}

typedef struct scratch {
    float *scores, *bias, *k, *v;
    prefetcher *ahead;
} scratch;

static size_t scratch_bytes(int rows, int dim, int v_dim) {
    (void)rows;
    const size_t strip = (size_t)(BLOCK_KEYS + BIAS_LINES(BLOCK_KEYS)) * STRIP_ROWS;
    return sizeof(float) *
           (strip + (size_t)(BLOCK_KEYS * (panel_stride(dim) + panel_stride(v_dim))));
}

INLINE scratch scratch_at(float *memory, int dim) {
    scratch s = {.scores = memory};
    s.bias = s.scores + (ptrdiff_t)BLOCK_KEYS * STRIP_ROWS;
    s.k = s.bias + (ptrdiff_t)BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS;
    s.v = s.k + BLOCK_KEYS * panel_stride(dim);
    return s;
}

static __attribute__((noinline)) void dot_keys(const ba_tile *tile, const ba_step *step,
                                               const scratch *s, column strip, key_span keys) {
    float ones[STRIP_ROWS];
    for (int i = 0; i < STRIP_ROWS; i++)
        ones[i] = 1;
    const float *queries = (const float *)step->queries + column_offset(strip, tile->dim);
    const ptrdiff_t stride = panel_stride(tile->dim);
    for (int d = 0; d < tile->dim; d += DEPTH) {
        const product p = {.c = s->scores + keys.first * strip.width,
                           .a = s->k + keys.first * stride + d,
                           .b = queries + d * strip.width,
                           .a_line = stride,
                           .a_depth = 1,
                           .lines = keys.last - keys.first,
                           .depth = min_int(DEPTH, tile->dim - d),
                           .decay = d ? ones : NULL,
                           .ahead = s->ahead};
        multiply(&p, strip.width);
    }
}

static __attribute__((noinline)) void sum_values(const ba_tile *tile, const ba_step *step,
                                                 const scratch *s, column strip, key_span keys,
                                                 const float *decay) {
    const ptrdiff_t stride = panel_stride(tile->v_dim);
    const product p = {.c = step->state.out + column_offset(strip, tile->v_dim),
                       .a = s->v + keys.first * stride,
                       .b = s->scores + keys.first * strip.width,
                       .a_line = 1,
                       .a_depth = stride,
                       .lines = tile->v_dim,
                       .depth = keys.last - keys.first,
                       .decay = decay,
                       .ahead = s->ahead};
    multiply(&p, strip.width);
}

/* Dot products become weights in place. Returns the factor for the sums so far. */
static __attribute__((noinline)) vec weigh_column(const ba_tile *tile, const ba_step *step,
                                                  column c, key_span keys, const float *bias,
                                                  float *scores) {
    vec decay, sum = vec_splat(0);
    const vec pivot = score_column(tile, step, c, keys, bias, scores, &decay);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
#pragma GCC unroll 4
    for (int j = keys.first; j < keys.last; j++) {
        const vec weight = weight_of(vec_load(scores + j * c.width), pivot, to_log2);
        vec_store(scores + j * c.width, weight);
        sum = vec_add(sum, weight);
    }
    float *total = step->state.sum + c.row;
    vec_store(total, vec_fma(vec_load(total), decay, sum));
    return decay;
}

static void step_head(const ba_tile *tile, const ba_step *step, int head) {
    const int lines = (step->last - step->first) * ((tile->dim + DEPTH - 1) / DEPTH) + tile->v_dim;
    const int turns = (tile->head_rows + STRIP_ROWS - 1) / STRIP_ROWS * (lines / STRIP_WIDTH + 1);
    ba_ahead room[2];
    prefetcher ahead = prefetcher_of(ahead_of_head(tile, step, head, room), turns);
    scratch s = scratch_at(step->scratch, tile->dim);
    s.ahead = &ahead;

    bool staged = false;
    for (int row = head * tile->head_rows; row < (head + 1) * tile->head_rows; row += STRIP_ROWS) {
        const column strip = column_at(tile, row);
        const key_span keys = keys_in_band(step, row, (int)strip.width);
        if (keys.first >= keys.last) continue;
        if (step->mask.at && !load_bias(step, strip, keys, s.bias)) continue;
        if (!staged) {
            const ba_rows k = rows_of_head(&step->k, head), v = rows_of_head(&step->v, head);
            stage_rows(&k, step->first, step->last, tile->dim, s.k, panel_stride(tile->dim));
            stage_rows(&v, step->first, step->last, tile->v_dim, s.v, panel_stride(tile->v_dim));
            staged = true;
        }

        float decay[STRIP_ROWS];
        dot_keys(tile, step, &s, strip, keys);
        for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
            vec_store(decay + c.lane, weigh_column(tile, step, c, keys, s.bias, s.scores + c.lane));
        sum_values(tile, step, &s, strip, keys, decay);
    }
}

static void prefill_step(const ba_tile *tile, const ba_step *step) {
    for (int head = 0; head < tile->heads; head++)
        step_head(tile, step, head);
}

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    for (int row = 0; row < tile->rows; row += VEC) {
        const column c = column_at(tile, row);
        load_column(q, c, 0, tile->dim, vec_splat(tile->scoring.q_scale),
                    (float *)packed + column_offset(c, tile->dim));
    }
}

const ba_kernel BA_FOR_ISA(ba_prefill) = {
    .block_keys = BLOCK_KEYS,
    .row_step = VEC,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 256,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = prefill_step,
    .fold = fold_strips,
    .store = store_strips,
};
