/* The gated delta rule on FMA units, token by token.
 *
 * One pass over a strip of the state updates it, and takes both of its products: this token's
 * output, and the next token's prediction. The chunked form of GPU kernels would have fewer loads,
 * but its bits depend on where the chunks begin, and its decays must be divided by each other. */
#include "cpu/kernels/common/softmax.h"
#include "cpu/kernels/delta_rule/matrices.h"

enum { VECS = 4, STRIP_CHANNELS = VECS * VEC };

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

/* The first token's prediction, with the sums in the order in which a pass makes the others. So no
 * bit depends on where a chunk or a call begins. */
INLINE void predict(const float *state, const float *decayed_k, int dim, vec *predicted) {
    UNROLL
    for (int v = 0; v < VECS; v++)
        predicted[v] = vec_splat(0);
    for (ptrdiff_t i = 0; i < dim; i++) {
        UNROLL
        for (ptrdiff_t v = 0; v < VECS; v++)
            predicted[v] = vec_fma(vec_load(state + i * STRIP_CHANNELS + v * VEC),
                                   vec_splat(decayed_k[i]), predicted[v]);
    }
}

static void with_isa(advance_strip)(const ba_delta_chunk *given, int dim, float *state,
                                    float *values, ptrdiff_t stride) {
    const ba_delta_chunk c = *given;
    vec predicted[VECS];
    predict(state, c.decayed_k, dim, predicted);
    for (ptrdiff_t token = 0; token < c.tokens; token++, values += stride) {
        const ptrdiff_t row = token * c.stride;
        const float *q = c.q + row, *k = c.k + row, *decay = c.decay + row;
        /* The last token's next prediction is not used. */
        const float *next = c.decayed_k + (token + 1 < c.tokens ? row + c.stride : row);
        vec delta[VECS], out[VECS];
        UNROLL
        for (ptrdiff_t v = 0; v < VECS; v++) {
            delta[v] = vec_mul(vec_sub(vec_load(values + v * VEC), predicted[v]),
                               vec_splat(c.beta[token]));
            out[v] = predicted[v] = vec_splat(0);
        }
#pragma GCC unroll 2
        for (ptrdiff_t i = 0; i < dim; i++) {
            const vec own_decay = vec_splat(decay[i]), own_k = vec_splat(k[i]);
            const vec own_q = vec_splat(q[i]), next_k = vec_splat(next[i]);
            UNROLL
            for (ptrdiff_t v = 0; v < VECS; v++) {
                float *at = state + i * STRIP_CHANNELS + v * VEC;
                const vec x = vec_fma(own_k, delta[v], vec_mul(vec_load(at), own_decay));
                vec_store(at, x);
                out[v] = vec_fma(x, own_q, out[v]);
                predicted[v] = vec_fma(x, next_k, predicted[v]);
            }
        }
        UNROLL
        for (ptrdiff_t v = 0; v < VECS; v++)
            vec_store(values + v * VEC, out[v]);
    }
}

const ba_delta_kernel table_for_isa(ba_delta_rule) = {
    .strip_channels = STRIP_CHANNELS,
    .load = with_isa(load_matrix),
    .store = with_isa(store_matrix),
    .prepare = with_isa(prepare_chunk),
    .advance = with_isa(advance_strip),
};
