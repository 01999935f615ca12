/* The parameters of every attention kernel, and the host code that fills them in. */
#ifndef BA_GPU_PARAMS_H
#define BA_GPU_PARAMS_H

#include <stdio.h>

#include "core/row_weights.h"
#include "core/size.h"
#include "gpu/gpu.h"
#include "gpu/types.h"

namespace ba {

/* Warps in a thread block. */
constexpr int WARPS = 4;

/* A sequence with few rows takes the decode path, which shares its keys among thread blocks
 * (split-KV). It gets as many splits as MAX_SPLITS and MIN_SPLIT_KEYS allow. That depends only on
 * its own keys, so its bits do not depend on the rest of the batch. */
constexpr int DECODE_ROWS = 16, MAX_SPLITS = 32, MIN_SPLIT_KEYS = 256;

/* How a tensor's rows become 16-bit operands. */
enum load_method : int32_t {
    LOAD_BY_COPY,       /* already in the compute type: asynchronous 16-byte copies */
    LOAD_BY_F32_VECTOR, /* contiguous f32: converted eight elements at a time */
    LOAD_BY_SCALING,    /* int8 or fp8: widened and scaled one at a time */
    LOAD_BY_ELEMENT     /* any other type, stride or alignment: converted one at a time */
};

/* The backward pass's statistics of one row. The dQ kernel writes them, and the kernels that are
 * launched after it read them. */
struct alignas(16) row_stats {
    float max, shift; /* as in ba_row_weights */
    float delta;      /* dO . O - dLSE, which is D in the FlashAttention papers */
    float d_sink;     /* this row's term of the sink logit's gradient */
};

struct kernel_params {
    ba_problem p;
    ba_gradients g;
    ba_scoring scoring;
    float cap;            /* the softcap in the scoring's units */
    bool modifies_scores; /* false if the dot products are the scores as they are */
    bool leaves_decode;   /* the generic kernel leaves decode sequences to another launch */
    bool redoes;          /* a generic kernel takes only what another has left not finite */
    load_method q_load, k_load, v_load, d_out_load;

    int64_t tiles;      /* tiles per KV head, over all sequences */
    int slices;         /* slices of the output's channels; each recomputes the scores */
    int splits;         /* splits per sequence in a decode launch, and otherwise 0 */
    int split_partials; /* partials that a split leaves for each row */
    int64_t split_rows; /* the most rows that a decode sequence has on one KV head */
    float *partials;    /* (B, Hk, partial, row, 2 + Dv): row_max, row_sum, then acc_o */
    row_stats *stats;   /* laid out like a contiguous LSE */
};

/* How many tiles of `tile_size` entries to launch for an axis with `per_token` entries per token.
 * The host does not know packed lengths, so it launches an upper bound: the tiles of sequence b
 * start at floor(its first entry / tile_size) + b, which leaves room for a ragged last tile. */
BA_INLINE int64_t count_tiles(const ba_problem &p, const ba_tokens &axis, int64_t per_token,
                              int tile_size) {
    return axis.starts.dtype ? axis.size * per_token / tile_size + p.batch + 1
                             : p.batch * ba_ceil_div(axis.size * per_token, tile_size);
}

/* True for one query token, or for up to DECODE_ROWS rows per KV head. With `invariant`, every
 * sequence takes the prefill path, so that a row has the same bits in prefill and in decode. */
BA_INLINE bool is_decode(const ba_problem &p, int64_t q_len) {
    return !p.invariant && q_len > 0 && q_len * p.group <= ba_max(p.group, DECODE_ROWS);
}

inline load_method choose_load_method(const ba_view &t, int channels, int32_t compute) {
    if (ba_takes_scale(t.dtype)) return LOAD_BY_SCALING;
    const bool aligned =
        !(((int64_t)(uintptr_t)t.data | t.stride[0] | t.stride[1] | t.stride[2]) & 15);
    if (!aligned || channels % 8 || t.stride[3] != ba_dtype_size(t.dtype)) return LOAD_BY_ELEMENT;
    return t.dtype == compute        ? LOAD_BY_COPY
           : t.dtype == BANDATTN_F32 ? LOAD_BY_F32_VECTOR
                                     : LOAD_BY_ELEMENT;
}

inline kernel_params make_params(const ba_problem &p) {
    kernel_params params = {};
    params.p = p;
    params.scoring = ba_scoring_of(&p);
    const ba_scoring &s = params.scoring;
    params.cap = s.cap_scale > 0 ? (float)fmin((double)s.dot_scale / s.cap_scale, FLT_MAX) : 0;
    params.modifies_scores = s.q_scale != 1 || p.softcap > 0 || p.mask.dtype || p.slopes.dtype;
    params.q_load = choose_load_method(p.q, p.dim, p.compute);
    params.k_load = choose_load_method(p.k, p.dim, p.compute);
    params.v_load = choose_load_method(p.v, p.v_dim, p.compute);
    return params;
}

/* Whether the call can run on a kernel's plain instantiation, which has no score modification,
 * dropout or key_range, and copies from a contiguous cache by stride. A row has the same bits on
 * either. */
inline bool is_plain(const kernel_params &params) {
    const ba_problem &p = params.p;
    return !params.modifies_scores && !p.dropout.on && !p.band.key_range.dtype &&
           !p.cache.table.dtype && !p.cache.ring && params.k_load == LOAD_BY_COPY &&
           params.v_load == LOAD_BY_COPY;
}

/* The MMA kernels multiply whole blocks, and a weight of 0 does not cancel a key or value that is
 * not finite. A mask or key_range may hide unused slots, or keep sequences apart. So in such a call
 * the generic kernels, which read only what a row sees, redo the results that are not finite. */
inline bool needs_redo(const ba_problem &p) { return p.mask.dtype || p.band.key_range.dtype; }

inline kernel_params for_redo(kernel_params params) {
    params.redoes = true;
    return params;
}

/* The API has checked `compute` already. A type that it gains later must not run as f32. */
inline bandattn_status check_compute(const ba_problem &p, bandattn_error *error) {
    if (p.compute == BANDATTN_F32 || is_16_bit(p.compute)) return BANDATTN_OK;
    if (error)
        (void)snprintf(error->message, sizeof error->message,
                       "compute is type %d: a GPU computes in f32, f16 or bf16", (int)p.compute);
    return BANDATTN_BAD_TYPE;
}

/* The caller's workspace may have any alignment, so its size includes this many spare bytes. */
constexpr size_t WORKSPACE_ALIGNMENT = 16;

inline void *align_workspace(void *workspace) {
    return (char *)workspace + (-(uintptr_t)workspace & (WORKSPACE_ALIGNMENT - 1));
}

} // namespace ba

#endif
