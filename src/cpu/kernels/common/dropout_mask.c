#include "cpu/kernels/common/dropout_mask.h"

enum { COUNTERS = 2 }; /* at once, to hide the latency of Philox's dependent rounds */

INLINE vec vec_splat_bits(uint32_t bits) { return vec_splat(ba_float_of_bits(bits)); }

INLINE void philox_round(vec *x, vec key0, vec key1) {
    vec a_high, a_low, b_high, b_low;
    vec_multiply_wide(x[0], BA_PHILOX_0, &a_high, &a_low);
    vec_multiply_wide(x[2], BA_PHILOX_2, &b_high, &b_low);
    x[0] = vec_xor(b_high, vec_xor(x[1], key0));
    x[1] = b_low;
    x[2] = vec_xor(a_high, vec_xor(x[3], key1));
    x[3] = a_low;
}

INLINE void dropout_mask_of_run(const ba_step_dropout at, int row, index_range keys,
                                float *restrict keep, ptrdiff_t stride) {
    const ba_dropout dropout = *at.params;
    const float keep_scale = (float)dropout.keep_scale;
    int j = keys.begin - (int)((at.start + (uint32_t)keys.begin) % BA_KEYS_PER_COUNTER);
    for (; j < keys.end; j += COUNTERS * BA_KEYS_PER_COUNTER) {
        vec x[COUNTERS][4];
        UNROLL
        for (uint32_t counter = 0; counter < COUNTERS; counter++) {
            x[counter][0] =
                vec_splat_bits((at.start + (uint32_t)j) / BA_KEYS_PER_COUNTER + counter);
            x[counter][1] = vec_load(at.position + row);
            x[counter][2] = vec_load(at.head + row);
            x[counter][3] = vec_splat_bits(at.sequence);
        }
        UNROLL
        for (uint32_t n = 0; n < BA_PHILOX_ROUNDS * COUNTERS; n++)
            philox_round(x[n % COUNTERS],
                         vec_splat_bits(ba_philox_key(dropout.seed, n / COUNTERS, 0)),
                         vec_splat_bits(ba_philox_key(dropout.seed, n / COUNTERS, 1)));

        uint32_t words[COUNTERS * 4][VEC];
        memcpy(words, x, sizeof words);
        UNROLL
        for (int key = 0; key < COUNTERS * BA_KEYS_PER_COUNTER; key++) {
            if (j + key < keys.begin || j + key >= keys.end) continue;
#pragma GCC unroll 1
            for (int lane = 0; lane < VEC; lane++) /* the compiler vectorises this */
                keep[(j + key) * stride + lane] =
                    ba_keeps(&dropout, words[key / 2][lane], (uint32_t)key) ? keep_scale : 0;
        }
    }
}

/* Four bytes of a row at a time are one lane's word, as if Philox had made it. */
INLINE void given_mask_of_run(const ba_step_dropout at, int row, index_range keys,
                              float *restrict keep, ptrdiff_t stride) {
    const ba_rows given = at.given;
    const float keep_scale = (float)at.params->keep_scale;
    const ptrdiff_t first = given.offset + (at.start + (uint32_t)keys.begin) * given.stride;
    int j = keys.begin;
    for (; given.stride == 1 && j + 4 <= keys.end; j += 4) {
        uint32_t words[VEC];
        for (int lane = 0; lane < VEC; lane++)
            memcpy(&words[lane], given.at[row + lane] + (first + j - keys.begin), sizeof *words);
        UNROLL
        for (int key = 0; key < 4; key++) {
#pragma GCC unroll 1
            for (int lane = 0; lane < VEC; lane++) /* the compiler vectorises this */
                keep[(j + key) * stride + lane] = words[lane] >> 8 * key & 0xff ? keep_scale : 0;
        }
    }
    for (; j < keys.end; j++)
        for (int lane = 0; lane < VEC; lane++)
            keep[j * stride + lane] =
                given.at[row + lane][first + (j - keys.begin) * given.stride] ? keep_scale : 0;
}

void with_vec(ba_generate_dropout_mask)(const ba_step *step, int row, index_range keys,
                                        float *restrict keep, ptrdiff_t stride) {
    ba_step_dropout at = step->dropout;
    if (at.given.at) { /* the padding around the step's keys may lie outside the caller's mask */
        const index_range inside = {(int)ba_max(keys.begin, step->begin),
                                    (int)ba_min(keys.end, step->end)};
        fill_padding((column){.width = (int)stride}, inside, keys, keep, 0);
        keys = inside;
    }
    for (index_range run = keys; run.begin < keys.end; run.begin = run.end) {
        run.end = ba_run_end(step->key_positions, run.begin, keys.end);
        if (step->key_positions) at.start = step->key_positions[run.begin] - (uint32_t)run.begin;
        if (at.given.at)
            given_mask_of_run(at, row, run, keep, stride);
        else
            dropout_mask_of_run(at, row, run, keep, stride);
    }
}
