/* Many rows on AMX tiles in bf16: S^T = K Q^T and O^T = V^T P^T, as in prefill.c.
 *
 * A strip is one tile wide, and two strips go together, so that four sums take one load for each
 * multiply. Every tile is one contiguous kilobyte:
 *
 *     K    16 keys     x 32 channels        Q^T  16 pairs of channels x 16 rows
 *     V^T  16 channels x 32 keys            P^T  16 pairs of keys     x 16 rows
 */
#define STRIP_VECS 1
#include "cpu/kernels/strip.h"

enum {
    BLOCK_KEYS = 256,
    SIDE = 16,          /* lines in a tile, and 32-bit words in a line */
    PAIR = 2 * SIDE,    /* bf16 numbers in a line; also the rows, keys or channels of two tiles */
    TILE = SIDE * SIDE, /* words in a tile; all tile memory is addressed as floats */
    LINE_BYTES = 4 * SIDE,
    KEY_TILES = BLOCK_KEYS / PAIR
};

static void configure_tiles(void) {
    /* Static, because GCC tells its optimiser that the instruction reads only 8 of these bytes. */
    static const struct {
        uint8_t palette, start_line, reserved[14];
        uint16_t line_bytes[16];
        uint8_t lines[16];
    } config = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&config);
}

static void release_tiles(void) { _tile_release(); }

/* Two runs of tiles along the summed axis. */
typedef struct operand {
    const float *first, *second;
} operand;

/* Stores A B as two matrices of 32 lines, one for each strip. */
INLINE void multiply_tiles(float *c0, float *c1, operand a, operand b, int depth) {
    __asm__ volatile("" ::: "memory"); /* GCC's tile loads do not say that they read memory */
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (ptrdiff_t at = 0; at < (ptrdiff_t)depth * TILE; at += TILE) {
        /* A streams from L2; the hint keeps it from pushing B and the scores out of L1. */
        _tile_stream_loadd(4, a.first + at, LINE_BYTES);
        _tile_loadd(6, b.first + at, LINE_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, b.second + at, LINE_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        _tile_stream_loadd(5, a.second + at, LINE_BYTES);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c0, LINE_BYTES);
    _tile_stored(1, c1, LINE_BYTES);
    _tile_stored(2, c0 + TILE, LINE_BYTES);
    _tile_stored(3, c1 + TILE, LINE_BYTES);
}

INLINE int tiles_of(int channels) { return round_up(channels, PAIR) / PAIR; }

/* The next n channels of row i from e on, or PAIR if there are more, times a factor. */
INLINE __m512i round_channels(const ba_rows *rows, int i, int e, int n, vec factor) {
    const vec low = row_load(rows, i, e, n);
    const vec high = n > VEC ? row_load(rows, i, e + VEC, n - VEC) : vec_splat(0);
    return __extension__(__m512i) _mm512_cvtne2ps_pbh(vec_mul(high, factor), vec_mul(low, factor));
}

/* The same for a key or value, which is zero outside the step: its weight is 0, but 0 * NaN is not.
 */
INLINE __m512i load_channels(const ba_step *step, const ba_rows *rows, int j, int e, int n) {
    if (j < step->first || j >= step->last) return _mm512_setzero_si512();
    if (rows->dtype != BANDATTN_BF16 || !rows_are_dense(rows))
        return round_channels(rows, j, e, n, vec_splat(1));
    return _mm512_maskz_loadu_epi16(n >= PAIR ? ~0U : (1U << n) - 1, row_at(rows, j, e));
}

static void pack_queries(const ba_tile *tile, const ba_rows *q, void *packed) {
    float *to = packed;
    for (int row = 0; row < tile->rows; row += SIDE) {
        for (int d = 0; d < tile->dim; d += PAIR, to += TILE) {
            vec v[SIDE];
            for (int i = 0; i < SIDE; i++)
                v[i] = _mm512_castsi512_ps(
                    round_channels(q, row + i, d, tile->dim - d, vec_splat(tile->scoring.q_scale)));
            vec_transpose(v);
            UNROLL
            for (ptrdiff_t i = 0; i < SIDE; i++)
                vec_store(to + i * SIDE, v[i]);
        }
    }
}

INLINE key_span whole_tiles(key_span keys) {
    return (key_span){keys.first / PAIR * PAIR, round_up(keys.last, PAIR)};
}

/* Tiles in the order [key / 16][channel / 32]. */
static void stage_keys(const ba_tile *tile, const ba_step *step, int head, float *panel) {
    const key_span keys = whole_tiles((key_span){step->first, step->last});
    const ba_rows k = rows_of_head(&step->k, head);
    const int dim = tile->dim;
    for (int j = keys.first; j < keys.last; j++) {
        float *to = panel + (ptrdiff_t)(j / SIDE * tiles_of(dim) * TILE + j % SIDE * SIDE);

        for (int d = 0; d < dim; d += PAIR, to += TILE)
            vec_store(to, _mm512_castsi512_ps(load_channels(step, &k, j, d, dim - d)));
    }
}

/* Tiles in the order [channel / 16][key / 32]. Interleaving two keys makes a 32-bit word of each
 * channel, so a 32-bit transposition does the rest. */
static void stage_values(const ba_tile *tile, const ba_step *step, int head, float *panel) {
    const key_span keys = whole_tiles((key_span){step->first, step->last});
    const ba_rows values = rows_of_head(&step->v, head);
    for (int j = keys.first; j < keys.last; j += PAIR) {
        for (int e = 0; e < tile->v_dim; e += PAIR) {
            vec words[2][SIDE];
            for (int i = 0; i < SIDE; i++) {
                const __m512i even = load_channels(step, &values, j + 2 * i, e, tile->v_dim - e);
                const __m512i odd = load_channels(step, &values, j + 2 * i + 1, e, tile->v_dim - e);
                words[0][i] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(even, odd));
                words[1][i] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(even, odd));
            }
            float *to = panel + (ptrdiff_t)(e / SIDE * KEY_TILES + j / PAIR) * TILE;
            for (int half = 0; half < 2; half++) {
                vec_transpose(words[half]);
                UNROLL
                for (int i = 0; i < SIDE; i++) {
                    const ptrdiff_t c = i / 4 * 8 + half * 4 + i % 4; /* unpack works by 128 bits */
                    vec_store(to + c / SIDE * KEY_TILES * TILE + c % SIDE * SIDE, words[half][i]);
                }
            }
        }
    }
}

/* 2^x for x <= 0 within 9e-5, which is far below the rounding to bf16 that follows. */
INLINE vec rough_exp2(vec x) {
    x = vec_max(vec_splat(-200), x);
    const vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec y = vec_fma(vec_splat(0.0770676211f), f, vec_splat(0.227644354f)); /* minimax on [0, 1] */
    y = vec_fma(y, f, vec_splat(0.695116937f));
    return _mm512_scalef_ps(vec_fma(y, f, vec_splat(1)), x);
}

/* Rounds two weights to bf16 and joins them in each lane. Integer operations do it without the
 * shuffle port. They may lose a NaN, which the row's sum keeps. */
INLINE vec join_weights(vec even, vec odd) {
    const __m512i half = _mm512_set1_epi32(0x8000);
    const __m512i low = _mm512_srli_epi32(_mm512_add_epi32(_mm512_castps_si512(even), half), 16);
    const __m512i high = _mm512_add_epi32(_mm512_castps_si512(odd), half);
    return _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaaaaaa, low, high));
}

/* A strip's dot products become P^T in place, at half their size. Returns the factor for the sums
 * so far. */
static vec weigh_strip(const ba_tile *tile, const ba_step *step, int row, key_span keys,
                       const float *bias, float *scores) {
    vec decay, sum[2] = {vec_splat(0), vec_splat(0)};
    const vec pivot = score_column(tile, step, (column){row, 0, SIDE}, keys, bias, scores, &decay);
    const vec to_log2 = vec_splat(tile->scoring.to_log2);
    const key_span all = whole_tiles(keys);
    for (ptrdiff_t j = all.first; j < keys.first; j++)
        vec_store(scores + j * SIDE, vec_splat(-INFINITY));
    for (ptrdiff_t j = keys.last; j < all.last; j++)
        vec_store(scores + j * SIDE, vec_splat(-INFINITY));
    for (ptrdiff_t j = all.first; j < all.last; j += 2) {
        vec weight[2];
        UNROLL
        for (int i = 0; i < 2; i++) {
            weight[i] =
                rough_exp2(vec_mul(vec_sub(vec_load(scores + (j + i) * SIDE), pivot), to_log2));
            sum[i] = vec_add(sum[i], weight[i]);
        }
        vec_store(scores + j / 2 * SIDE, join_weights(weight[0], weight[1]));
    }
    float *total = step->state.sum + row;
    vec_store(total, vec_fma(vec_load(total), decay, vec_add(sum[0], sum[1])));
    return decay;
}

typedef struct scratch {
    float scores[2][BLOCK_KEYS * SIDE];
    float sums[2][2][2 * TILE]; /* [turn][strip] */
    float bias[2][BIAS_LINES(BLOCK_KEYS) * SIDE];
    float panels[];
} scratch;

INLINE ptrdiff_t panel_words(int channels) {
    return (ptrdiff_t)tiles_of(channels) * SIDE * BLOCK_KEYS;
}

static size_t scratch_bytes(int rows, int dim, int v_dim) {
    (void)rows;
    return sizeof(scratch) + sizeof(float) * (size_t)(panel_words(dim) + panel_words(v_dim));
}

INLINE void dot_keys(const ba_tile *tile, const ba_step *step, scratch *s, int row, key_span keys,
                     prefetcher *ahead) {
    const int depth = tiles_of(tile->dim);
    const ptrdiff_t run = (ptrdiff_t)depth * TILE;
    const float *q = (const float *)step->queries + row / SIDE * run;
    for (ptrdiff_t j = keys.first; j < keys.last; j += PAIR) {
        const float *k = s->panels + j / SIDE * run;
        prefetch_turn(ahead);
        multiply_tiles(s->scores[0] + j * SIDE, s->scores[1] + j * SIDE, (operand){k, k + run},
                       (operand){q, q + run}, depth);
    }
}

/* Each turn adds the sums of the turn before, whose tile stores have landed by then. */
INLINE void sum_values(const ba_tile *tile, const ba_step *step, scratch *s, int row, key_span keys,
                       const vec *decay) {
    const ptrdiff_t skipped = (ptrdiff_t)keys.first / PAIR * TILE,
                    run = (ptrdiff_t)KEY_TILES * TILE;
    const operand weights = {s->scores[0] + skipped, s->scores[1] + skipped};
    const int turns = tiles_of(tile->v_dim);
    for (ptrdiff_t turn = 0; turn <= turns; turn++) {
        if (turn < turns) {
            const float *v = s->panels + panel_words(tile->dim) + 2 * turn * run + skipped;
            multiply_tiles(s->sums[turn % 2][0], s->sums[turn % 2][1], (operand){v, v + run},
                           weights, (keys.last - keys.first) / PAIR);
        }
        for (int strip = 0; turn && strip < 2; strip++) {
            const float *sum = s->sums[(turn - 1) % 2][strip];
            float *out = step->state.out + (turn - 1) * 2 * TILE +
                         column_offset((column){row + strip * SIDE, 0, SIDE}, tile->v_dim);
            for (int at = 0; at < 2 * TILE; at += SIDE)
                vec_store(out + at, vec_fma(vec_load(out + at), decay[strip], vec_load(sum + at)));
        }
    }
}

static void step_head(const ba_tile *tile, const ba_step *step, int head) {
    ba_ahead room[2];
    prefetcher ahead = prefetcher_of(ahead_of_head(tile, step, head, room),
                                     tile->head_rows / PAIR * tiles_of(step->last - step->first));
    scratch *s = step->scratch;
    bool staged = false;
    for (int row = head * tile->head_rows; row < (head + 1) * tile->head_rows; row += PAIR) {
        const key_span keys = keys_in_band(step, row, PAIR);
        if (keys.first >= keys.last) continue;
        bool seen = !step->mask.at;
        for (int strip = 0; step->mask.at && strip < 2; strip++)
            seen |= load_bias(step, (column){row + strip * SIDE, 0, SIDE}, keys, s->bias[strip]);
        if (!seen) continue;

        if (!staged) {
            stage_keys(tile, step, head, s->panels);
            stage_values(tile, step, head, s->panels + panel_words(tile->dim));
            staged = true;
        }
        vec decay[2];
        dot_keys(tile, step, s, row, whole_tiles(keys), &ahead);
        for (int strip = 0; strip < 2; strip++)
            decay[strip] =
                weigh_strip(tile, step, row + strip * SIDE, keys, s->bias[strip], s->scores[strip]);
        sum_values(tile, step, s, row, whole_tiles(keys), decay);
    }
}

static void amx_step(const ba_tile *tile, const ba_step *step) {
    for (int head = 0; head < tile->heads; head++)
        step_head(tile, step, head);
}

const ba_kernel ba_prefill_amx = {
    .block_keys = BLOCK_KEYS,
    .row_step = PAIR,
    .strip_rows = PAIR,
    .tile_rows = 512,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = amx_step,
    .fold = fold_strips,
    .store = store_strips,
    .enter = configure_tiles,
    .leave = release_tiles,
};
