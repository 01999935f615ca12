/* Packs a block's K and V for the AMX prefill kernel. A tile register is called a TMM here, since a
 * tile is a task's rows. Each TMM's operand is one contiguous kilobyte:
 *
 *     K    16 keys     x 32 channels        Q^T  16 pairs of channels x 16 rows
 *     V^T  16 channels x 32 keys            P^T  16 pairs of keys     x 16 rows */
#ifndef BA_CPU_AMX_PANELS_H
#define BA_CPU_AMX_PANELS_H

#include "cpu/kernels/simd/pairs_avx512.h"

enum {
    BLOCK_KEYS = 256,
    SIDE = VEC, /* lines in a TMM, and 32-bit words in a line */
    TMM_WORDS = SIDE * SIDE,
    LINE_BYTES = 4 * SIDE,
    KEY_TMMS = BLOCK_KEYS / PAIR
};

INLINE int tmm_count(int channels) { return round_up(channels, PAIR) / PAIR; }

INLINE ptrdiff_t panel_words(int channels) {
    return (ptrdiff_t)tmm_count(channels) * SIDE * BLOCK_KEYS;
}

/* How many channels of the PAIR keys from j on can be packed without a conversion or a tail. */
INLINE int plain_channels(const ba_step *step, const ba_rows *rows, int j, int channels) {
    const bool inside = j >= step->begin && j + PAIR <= step->end;
    return inside && rows->dtype == BANDATTN_BF16 ? dense_channels(rows, channels, PAIR) : 0;
}

INLINE __m512i load_plain(const ba_rows *rows, int j, int e) {
    return _mm512_castps_si512(vec_load(dense_row_at(rows, j, e, BANDATTN_BF16)));
}

/* TMM operands in the order [key / 16][channel / 32]. */
static void with_isa(pack_keys)(const ba_tile *tile, const ba_step *step, const ba_rows k,
                                float *panel) {
    const index_range keys = round_out((index_range){step->begin, step->end}, PAIR);
    const int dim = tile->dim;
    for (int first = keys.begin; first < keys.end; first += PAIR) {
        const int plain = plain_channels(step, &k, first, dim);
        for (int j = first; j < first + PAIR; j++) {
            float *to =
                panel + (ptrdiff_t)(j / SIDE * tmm_count(dim) * TMM_WORDS + j % SIDE * SIDE);
            for (int d = 0; d < plain; d += PAIR, to += TMM_WORDS)
                vec_store(to, _mm512_castsi512_ps(load_plain(&k, j, d)));
            for (int d = plain; d < dim; d += PAIR, to += TMM_WORDS)
                vec_store(to, _mm512_castsi512_ps(load_channels(step, &k, j, d, dim - d)));
        }
    }
}

/* Transposes PAIR channels of PAIR keys into two TMM operands. Interleaving two keys makes a 32-bit
 * word of each channel, so a 32-bit transposition does the rest. */
INLINE void transpose_values(const __m512i *keys, float *to) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        vec words[SIDE];
        UNROLL
        for (int i = 0; i < PAIR; i += 2)
            words[i / 2] = _mm512_castsi512_ps(half ? _mm512_unpackhi_epi16(keys[i], keys[i + 1])
                                                    : _mm512_unpacklo_epi16(keys[i], keys[i + 1]));
        vec_transpose(words);
        UNROLL
        for (int i = 0; i < SIDE; i++) {
            const ptrdiff_t c = i / 4 * 8 + half * 4 + i % 4; /* unpack works by 128 bits */
            vec_store(to + c / SIDE * KEY_TMMS * TMM_WORDS + c % SIDE * SIDE, words[i]);
        }
    }
}

/* TMM operands in the order [channel / 16][key / 32]. */
static void with_isa(pack_values)(const ba_tile *tile, const ba_step *step, const ba_rows v,
                                  float *panel) {
    const index_range keys = round_out((index_range){step->begin, step->end}, PAIR);
    const int v_dim = tile->v_dim;
    for (int j = keys.begin; j < keys.end; j += PAIR) {
        const int plain = plain_channels(step, &v, j, v_dim);
        for (int e = 0; e < v_dim; e += PAIR) {
            float *to = panel + (ptrdiff_t)(e / SIDE * KEY_TMMS + j / PAIR) * TMM_WORDS;
            __m512i rows[PAIR];
            if (e < plain) {
                UNROLL
                for (int i = 0; i < PAIR; i++)
                    rows[i] = load_plain(&v, j + i, e);
                transpose_values(rows, to);
            } else {
                for (int i = 0; i < PAIR; i++)
                    rows[i] = load_channels(step, &v, j + i, e, v_dim - e);
                transpose_values(rows, to);
            }
        }
    }
}

#endif
