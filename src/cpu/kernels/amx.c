/* Many rows on AMX tiles in bf16: S^T = K Q^T and O^T = V^T P^T, as in prefill.c.
 *
 * A strip is one tile wide, and two strips go together, so that four sums take one load for each
 * multiply. Every tile is one contiguous kilobyte:
 *
 *     K    16 keys     x 32 channels        Q^T  16 pairs of channels x 16 rows
 *     V^T  16 channels x 32 keys            P^T  16 pairs of keys     x 16 rows
 */
#define STRIP_VECS 1
#include "cpu/kernels/pairs_avx512.h"
#include "cpu/kernels/tiles_amx.h"

enum {
    BLOCK_KEYS = 256,
    SIDE = VEC,         /* lines in a tile, and 32-bit words in a line */
    GROUP_ROWS = PAIR,  /* PAIR is also the rows, keys or channels of two tiles */
    TILE = SIDE * SIDE, /* words in a tile */
    LINE_BYTES = 4 * SIDE,
    KEY_TILES = BLOCK_KEYS / PAIR
};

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

/* Tiles in the order [key / 16][channel / 32]. */
static void stage_keys(const ba_tile *tile, const ba_step *step, const ba_rows k, float *panel) {
    const key_span keys = widened((key_span){step->first, step->last}, PAIR);
    const int dim = tile->dim;
    for (int j = keys.first; j < keys.last; j++) {
        float *to = panel + (ptrdiff_t)(j / SIDE * tiles_of(dim) * TILE + j % SIDE * SIDE);
        for (int d = 0; d < dim; d += PAIR, to += TILE)
            vec_store(to, _mm512_castsi512_ps(load_channels(step, &k, j, d, dim - d)));
    }
}

/* Tiles in the order [channel / 16][key / 32]. Interleaving two keys makes a 32-bit word of each
 * channel, so a 32-bit transposition does the rest. */
static void stage_values(const ba_tile *tile, const ba_step *step, const ba_rows values,
                         float *panel) {
    const key_span keys = widened((key_span){step->first, step->last}, PAIR);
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

INLINE float *bias_of(const ba_step *step, int strip) {
    return ((scratch *)step->scratch)->bias[strip];
}

INLINE void stage(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    scratch *s = step->scratch;
    stage_keys(tile, step, *k, s->panels);
    stage_values(tile, step, *v, s->panels + panel_words(tile->dim));
}

INLINE int turns_of(const ba_tile *tile, key_span keys) {
    (void)tile;
    return tiles_of(keys.last - keys.first);
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, key_span keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const key_span all = widened(keys, PAIR);
    vec decay[2];
    dot_keys(tile, step, s, row, all, ahead);
    for (int strip = 0; strip < 2; strip++)
        decay[strip] = weigh_column(tile, step, (column){row + strip * SIDE, 0, SIDE}, keys, all,
                                    s->bias[strip], s->scores[strip]);
    sum_values(tile, step, s, row, all, decay);
}

#include "cpu/kernels/strip_step.h"

const ba_kernel ba_prefill_amx = {
    .block_keys = BLOCK_KEYS,
    .row_step = PAIR,
    .strip_rows = PAIR,
    .tile_rows = 512,
    .scratch_bytes = scratch_bytes,
    .pack_queries = pack_queries,
    .step = step_strips,
    .fold = fold_strips,
    .store = store_strips,
    .enter = configure_tiles,
    .leave = release_tiles,
};
