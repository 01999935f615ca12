/* Template: the decode kernel, for 1 to MAX_ROWS rows on each KV head.
 *
 * So few rows cannot fill the lanes of the prefill kernel. Here the lanes are keys or channels, so
 * none is wasted on any number of rows. Memory bandwidth is the limit: each byte of K and V is read
 * once for all rows of its GQA group, and each iteration of the inner loops prefetches as many
 * bytes as it uses, so that the loads overlap the arithmetic.
 *
 * Q K^T has two forms. Dot products are the cheaper for a few rows. The transposed form is the
 * cheaper for more, and with it a row gets the same bits as from the prefill kernel, which is what
 * `invariant` asks for.
 *
 * Parameters. The including file defines these macros first:
 *
 *   PER_WORD           the numbers of an operand in a 32-bit word: 1 for f32, 2 for bf16
 *   DIRECT_TYPES(X)    X(name, type, ...) for each KV format that gets micro-kernels of its own
 *
 * and after the include, the functions that decode/operands_template.h declares. */
#ifndef BA_CPU_DECODE_TEMPLATE_H
#define BA_CPU_DECODE_TEMPLATE_H

#include "cpu/kernels/decode/pv_template.h"
#include "cpu/kernels/decode/qk_dots_template.h"
#include "cpu/kernels/decode/qk_transposed_template.h"
#include "cpu/kernels/decode/token_scales.h"

static void with_isa(decode_step)(const ba_tile *tile, const ba_step *given) {
    const bool scales_scores = defers_scales(tile, &given->k),
               scales_weights = defers_scales(tile, &given->v);
    const ba_step *step = given;
    ba_step of_codes;
    if (scales_scores || scales_weights) {
        of_codes = *given;
        if (scales_scores) of_codes.k.scale.at = NULL;
        if (scales_weights) of_codes.v.scale.at = NULL;
        step = &of_codes;
    }

    ba_arena arena = ba_arena_at(step->scratch);
    scratch s = lay_out(&arena, tile->rows, tile->dim, tile->v_dim);
    const index_range keys = round_out((index_range){step->begin, step->end}, 2 * VEC);
    list_stream(tile, step, s.lists);
    if (uses_dots(tile))
        with_isa(qk_dots)(tile, step, &s);
    else
        with_isa(qk_transposed)(tile, step, &s);
    if (scales_scores) with_isa(apply_token_scales)(tile, step, &given->k, keys, s.scores);
    with_isa(softmax_rows)(tile, step, keys, s.scores, s.rescale);
    if (scales_weights) with_isa(apply_token_scales)(tile, step, &given->v, keys, s.scores);
    for (ptrdiff_t row = 0; row < tile->rows; row++)
        pack_weights(s.scores + row * BLOCK_KEYS, keys);
    with_isa(pv_product)(tile, step, &s);
}

static void with_isa(pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed) {
    const vec factor = vec_splat(tile->scoring.q_scale);
    const ptrdiff_t rows = tile->head_rows, head_words = rows * padded(tile->dim) / PER_WORD;
    const bool dots = uses_dots(tile);
    for (int row = 0; row < tile->rows; row++) {
        float *to = (float *)packed + row / rows * head_words + row % rows * (dots ? VEC : 1);
        for (int d = 0; d < tile->dim; d += VEC * PER_WORD, to += rows * VEC) {
            float words[VEC];
            vec_store(dots ? to : words, load_words(q, row, d, tile->dim - d, factor));
            for (ptrdiff_t i = 0; !dots && i < VEC; i++)
                memcpy(to + i * rows, &words[i], sizeof *to);
        }
    }
}

static void with_isa(merge_rows)(const ba_tile *tile, const ba_state *into, const ba_state *from) {
    merge_factors factors;
    for (int row = 0; row < tile->rows; row++) {
        merge_row_sums(tile, into, from, row, &factors);
        const int head = row / tile->head_rows;
        for (int e = 0; e < tile->v_dim; e += VALUE_SLAB)
            merge_channels(into, from, &factors, row,
                           acc_offset(tile, head, row - head * tile->head_rows, e), VALUE_SLAB);
    }
}

static bool with_isa(store_rows)(const ba_tile *tile, const ba_state *state, const ba_rows *out) {
    vec flags = vec_splat(0);
    for (int row = 0; row < tile->rows; row++) {
        if (!out->at[row]) continue;
        const int head = row / tile->head_rows;
        const vec sum = vec_splat(state->sum[row]);
        for (int e = 0; e < tile->v_dim; e += VALUE_SLAB) {
            const int channel = slab_start(tile->v_dim, e), left = tile->v_dim - channel;
            const float *from =
                state->acc + acc_offset(tile, head, row - head * tile->head_rows, e);
            vec x[2] = {vec_load(from), vec_load(from + VEC)};
            flags = flag_non_finite(vec_add(x[0], x[1]), flags);
            order_channels(x, tile->v_dtype);
            row_store(out, row, channel, left, normalize(x[0], sum));
            if (left > VEC) row_store(out, row, channel + VEC, left - VEC, normalize(x[1], sum));
        }
    }
    return none_flagged(flags);
}

#define DECODE_KERNEL                                                                    \
    .block_keys = BLOCK_KEYS, .row_multiple = 1, .strip_rows = 1, .tile_rows = MAX_ROWS, \
    .scratch_bytes = with_isa(scratch_bytes), .pack_queries = with_isa(pack_queries),    \
    .step = with_isa(decode_step), .merge = with_isa(merge_rows), .store = with_isa(store_rows)

#endif
