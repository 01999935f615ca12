/* The gated delta rule on FMA units, token by token.
 *
 * One pass over a strip of the state updates it, and takes both of its products: this token's
 * output, and the next token's prediction. The chunked form of GPU kernels would have fewer loads,
 * but its bits depend on where the chunks begin, and its decays must be divided by each other. */
#include "cpu/kernels/common/softmax.h"
#include "cpu/kernels/delta_rule/matrices.h"

enum { COLUMNS = VEC == 16 ? 8 : 4 }; /* that share each load of q, k and the decay */

/* It is exactly 0 from about -88 down, and finite for any gate but NaN. */
INLINE vec decay_of(vec gate) {
    return vec_exp2(vec_min(vec_splat(127), vec_mul(gate, vec_splat((float)BA_LOG2E))));
}

INLINE float inverse_length(const float *row, int dim) {
    vec squares = vec_splat(0);
    for (int e = 0; e < dim; e += VEC)
        squares = vec_fma(vec_load(row + e), vec_load(row + e), squares);
    return 1 / sqrtf(vec_reduce_add(squares) + (float)BA_NORM_EPSILON);
}

static void with_isa(prepare_chunk)(const ba_delta_rule *p, const ba_delta_chunk *given) {
    const ba_delta_chunk c = *given;
    const int dim = p->dim;
    const bool by_channel = p->gate.stride[3];
    for (ptrdiff_t token = 0, row = 0; token < c.tokens; token++, row += c.stride) {
        const vec q_scale =
            vec_splat((float)p->scale * (p->normalize ? inverse_length(c.q + row, dim) : 1));
        const vec k_scale = vec_splat(p->normalize ? inverse_length(c.k + row, dim) : 1);
        vec decay = decay_of(vec_splat(by_channel ? 0 : c.head_gates[token]));
        for (ptrdiff_t at = row; at < row + dim; at += VEC) {
            if (by_channel) decay = decay_of(vec_load(c.decay + at));
            const vec k = vec_mul(vec_load(c.k + at), k_scale);
            vec_store(c.q + at, vec_mul(vec_load(c.q + at), q_scale));
            vec_store(c.k + at, k);
            vec_store(c.decay + at, decay);
            vec_store(c.decayed_k + at, vec_mul(k, decay));
        }
    }
}

INLINE void store_sums(float *to, const vec *sums) {
    UNROLL
    for (int j = 0; j < COLUMNS; j += 4)
        vec_sum4(to + j, sums[j], sums[j + 1], sums[j + 2], sums[j + 3]);
}

/* The first token's predictions, with the sums in the order in which a pass makes the others. So no
 * bit depends on where a chunk or a call begins. */
INLINE void predict(const ba_delta_chunk *c, int dim, const float *columns, float *predicted) {
    vec sums[COLUMNS] = {0};
    for (ptrdiff_t e = 0; e < dim; e += VEC) {
        const vec k = vec_load(c->decayed_k + e);
        UNROLL
        for (ptrdiff_t j = 0; j < COLUMNS; j++)
            sums[j] = vec_fma(vec_load(columns + j * c->stride + e), k, sums[j]);
    }
    store_sums(predicted, sums);
}

INLINE void update(const ba_delta_chunk *c, int dim, ptrdiff_t token, const float *deltas,
                   float *columns, float *out, float *predicted, uintptr_t ahead,
                   const bool prefetches) {
    const ptrdiff_t row = token * c->stride;
    const float *q = c->q + row, *k = c->k + row, *decay = c->decay + row;
    /* The last token's next prediction is not used. */
    const float *next = c->decayed_k + (token + 1 < c->tokens ? row + c->stride : row);
    vec delta[COLUMNS], out_sums[COLUMNS] = {0}, next_sums[COLUMNS] = {0};
    UNROLL
    for (int j = 0; j < COLUMNS; j++)
        delta[j] = vec_splat(deltas[j]);
#pragma GCC unroll 2
    for (ptrdiff_t e = 0; e < dim; e += VEC) {
        const vec own_decay = vec_load(decay + e), own_k = vec_load(k + e);
        const vec own_q = vec_load(q + e), next_k = vec_load(next + e);
        UNROLL
        for (int line = 0; prefetches && line < COLUMNS * VEC / 16; line++, ahead += 64)
            prefetch_line(ahead);
        UNROLL
        for (ptrdiff_t j = 0; j < COLUMNS; j++) {
            float *at = columns + j * c->stride + e;
            const vec x = vec_fma(own_k, delta[j], vec_mul(vec_load(at), own_decay));
            vec_store(at, x);
            out_sums[j] = vec_fma(x, own_q, out_sums[j]);
            next_sums[j] = vec_fma(x, next_k, next_sums[j]);
        }
    }
    store_sums(predicted, next_sums);
    store_sums(out, out_sums);
}

static void with_isa(advance_strip)(const ba_delta_chunk *given, int dim, float *state,
                                    float *values, ptrdiff_t stride,
                                    const ba_delta_prefetch *ahead) {
    const ba_delta_chunk c = *given;
    float predicted[BA_STRIP_CHANNELS];
    for (ptrdiff_t j = 0; j < BA_STRIP_CHANNELS; j += COLUMNS)
        predict(&c, dim, state + j * c.stride, predicted + j);
    for (ptrdiff_t token = 0; token < c.tokens; token++, values += stride) {
        UNROLL
        for (int n = 0; n < 2 * BA_PREFETCHED_ROWS; n++)
            prefetch_line(ahead->rows[n / 2] + (uintptr_t)token * ahead->strides[n / 2] +
                          (uintptr_t)(n % 2 * 64));
        for (ptrdiff_t j = 0; j < BA_STRIP_CHANNELS; j += COLUMNS) {
            float deltas[COLUMNS], *columns = state + j * c.stride;
            UNROLL
            for (ptrdiff_t i = 0; i < COLUMNS; i++)
                deltas[i] = (values[j + i] - predicted[j + i]) * c.beta[token];
            if (ahead->strip && !token)
                update(&c, dim, token, deltas, columns, values + j, predicted + j,
                       ahead->strip + (uintptr_t)(j * c.stride) * sizeof(float), true);
            else
                update(&c, dim, token, deltas, columns, values + j, predicted + j, 0, false);
        }
    }
}

const ba_delta_kernel table_for_isa(ba_delta_rule) = {
    .load = with_isa(load_matrix),
    .store = with_isa(store_matrix),
    .prepare = with_isa(prepare_chunk),
    .advance = with_isa(advance_strip),
};
