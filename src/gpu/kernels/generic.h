/* What the generic kernels share. They use f32 FMAs and no matrix instructions, so they take any
 * head size on any GPU. A warp takes one row. Each lane computes the score of one key, and then
 * accumulates its own channels of the output. */
#ifndef BA_GPU_GENERIC_H
#define BA_GPU_GENERIC_H

#include "gpu/kernels/scores.h"

namespace ba {

/* A warp's accumulator in shared memory, for a weighted sum of vectors from one tensor. */
struct warp_accumulator {
    float acc[BA_MAX_DIM];
    float weights[LANES];
    scaled_row rows[LANES];

    GPU_FN void clear(int channels) {
        for (int e = lane_index(); e < channels; e += LANES)
            acc[e] = 0;
    }

    /* Rescales the accumulator and adds one weighted vector from each lane. A vector of weight 0 is
     * not read. */
    GPU_FN void add(const ba_view &t, const ba_view &scale, scaled_row row, float weight,
                    int channels, float rescale) {
        weights[lane_index()] = weight;
        rows[lane_index()] = row;
        warp_barrier();
        for (int e = lane_index(); e < channels; e += LANES) {
            float block_sum = 0;
            for (int n = 0; n < LANES; n++)
                if (weights[n] != 0)
                    block_sum = fmaf(weights[n], load_channel(t, scale, rows[n], e), block_sum);
            acc[e] = fmaf(acc[e], rescale, block_sum);
        }
        warp_barrier();
    }

    /* For a tensor of floats, and without a rescale. */
    GPU_FN void add(const ba_view &t, const char *row, float weight, int channels) {
        add(t, t, {row, nullptr}, weight, channels, 1);
    }

    GPU_FN void store(const ba_view &t, char *row, int channels, float factor) const {
        for (int e = lane_index(); e < channels; e += LANES)
            store_float(row + e * t.stride[3], t.dtype, fmaf(acc[e], factor, 0));
    }
};

/* Whether x is finite in all lanes of the warp. */
GPU_FN bool all_finite(float x) { return reduce_warp_sum(x * 0) == 0; }

/* For a whole warp. The row of an absent tensor is finite. */
GPU_FN bool is_finite_row(const ba_view &t, const char *row, int channels) {
    float flag = 0;
    for (int e = lane_index(); t.dtype && e < channels; e += LANES)
        flag = fmaf(load_channel(t, row, e), 0, flag);
    return all_finite(flag);
}

/* One row against one key. Their addresses are NULL if the key is not visible. */
struct query_key_pair {
    scaled_row k, v;
    float score, cap_derivative;
};

GPU_FN query_key_pair score_pair(const kernel_params &params, const ba_sequence &seq, query q,
                                 int64_t key, bool visible) {
    const ba_problem &p = params.p;
    query_key_pair pair = {{}, {}, -INFINITY, 1};
    if (!visible) return pair;
    const cache_index index = cache_index_of(p.cache, seq, key);
    pair.k = cache_row(p.k, p.k_scale, index, q.head / p.group);
    pair.v = cache_row(p.v, p.v_scale, index, q.head / p.group);
    const char *row = query_row(p.q, seq, q);
    float dot = 0;
    for (int e = 0; e < p.dim; e++)
        dot = fmaf(load_channel(p.q, row, e), load_channel(p.k, p.k_scale, pair.k, e), dot);
    pair.score =
        modify_score(params, score_mod_of(params, seq, q, key), dot, 0, pair.cap_derivative);
    return pair;
}

/* Finds this warp's row, in a launch whose tiles have WARPS rows. Returns false if it has none. */
GPU_FN bool find_row(const kernel_params &params, ba_sequence &seq, query &q) {
    const ba_problem &p = params.p;
    const tile_index where = find_tile(p, p.queries, p.heads, WARPS, thread_block_index());
    const int64_t row = where.tile * WARPS + warp_index();
    seq = clamped_sequence(p, where.sequence);
    q = {row / p.heads, (int)(row % p.heads)};
    return q.i < seq.q_size;
}

/* For each block of LANES keys that the row sees, calls visit(position, pair) on all lanes, with
 * one key in each. Blocks are aligned to kv_start. */
template <class Visit>
GPU_FN void for_each_key_block(const kernel_params &params, const ba_sequence &seq, query q,
                               Visit visit) {
    for (int part = first_part(params.p); part < BA_PARTS; part++) {
        const ba_range keys = visible_keys(params.p, seq, part, q.i);
        if (!ba_range_size(keys)) continue;
        for (int64_t first_key = keys.lo - (keys.lo - seq.kv_start) % LANES; first_key < keys.hi;
             first_key += LANES) {
            const int64_t key = first_key + lane_index();
            visit(key, score_pair(params, seq, q, key, contains(keys, key)));
        }
    }
}

/* One row's online softmax. All lanes hold the same state. */
struct warp_softmax {
    float row_max = -INFINITY, row_sum = 0, rescale = 1;

    /* Takes one score from each lane and returns its weight. Sets the accumulator's `rescale`. */
    GPU_FN float update(const kernel_params &params, float score) {
        const float old_max = row_max;
        row_max = reduce_warp_max(fmaxf(row_max, score));
        const float weight = softmax_weight(params, score, row_max);
        rescale = softmax_weight(params, old_max, row_max);
        row_sum = fmaf(row_sum, rescale, reduce_warp_sum(weight));
        return weight;
    }
};

} // namespace ba

#endif
