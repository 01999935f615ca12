/* The generic backward kernels, in f32, and the mask's gradient, which the MMA path uses too. */
#ifndef BA_GPU_GENERIC_BACKWARD_H
#define BA_GPU_GENERIC_BACKWARD_H

#include "gpu/kernels/generic.h"
#include "gpu/kernels/row_stats.h"

namespace ba {

struct pair_gradients {
    float weight, d_score; /* the weight is after dropout */
};

GPU_FN pair_gradients differentiate(const kernel_params &params, const ba_sequence &seq, query q,
                                    int64_t key, const query_key_pair &pair, const row_stats &row) {
    if (!pair.k.at || pair.score == -INFINITY || row.shift == -INFINITY) return {0, 0};
    const ba_view &d_out = params.g.d_out;
    const float weight = recompute_weight(params, pair.score, row),
                factor = dropout_factor(params, seq, q, key);
    const float d_weight = d_out.dtype ? dot_product(d_out, query_row(d_out, seq, q), params.p.v,
                                                     pair.v.at, params.p.v_dim)
                                       : 0;
    return {d_out.dtype ? weight * factor : 0, score_gradient(weight, d_weight, factor, row)};
}

/* For a whole warp. */
GPU_FN row_stats store_row_stats(const kernel_params &params, const ba_sequence &seq, query q) {
    warp_softmax recomputed;
    if (needs_recomputing(params, seq, q))
        for_each_key_block(params, seq, q, [&](int64_t, const query_key_pair &pair) {
            recomputed.update(params, pair.score);
        });
    const row_stats row = compute_row_stats(
        params, seq, q, reduce_warp_sum(output_dot(params, seq, q, lane_index(), LANES)),
        recomputed.row_max, recomputed.row_sum);
    if (!lane_index()) stats_at(params, seq, q) = row;
    return row;
}

/* A warp takes one row, with a key in each lane. It also stores the row statistics. */
static GPU_KERNEL(THREADS) void attention_backward_dq_generic(GPU_ARGUMENT(kernel_params) params) {
    const ba_problem &p = params.p;
    const ba_view &d_q = params.g.d_q;
    warp_accumulator &acc_dq = ((warp_accumulator *)shared_memory())[warp_index()];
    ba_sequence seq;
    query q;
    if (!find_row(params, seq, q)) return;
    const row_stats row =
        params.redoes ? stats_at(params, seq, q) : store_row_stats(params, seq, q);
    if (!d_q.dtype) return;
    if (params.redoes && ((row.shift != -INFINITY && !isfinite(row.delta)) ||
                          is_finite_row(d_q, query_row(d_q, seq, q), p.dim)))
        return;

    acc_dq.clear(p.dim);
    for_each_key_block(params, seq, q, [&](int64_t key, const query_key_pair &pair) {
        const float d_score = differentiate(params, seq, q, key, pair, row).d_score;
        acc_dq.add(p.k, pair.k.at, d_score == 0 ? 0 : d_score * pair.cap_derivative, p.dim);
    });
    acc_dq.store(d_q, query_row(d_q, seq, q), p.dim, (float)p.scale);
}

/* A warp takes one key, with a row in each lane. */
static GPU_KERNEL(THREADS) void attention_backward_dkdv_generic(GPU_ARGUMENT(kernel_params)
                                                                    params) {
    const ba_problem &p = params.p;
    warp_accumulator &acc_dk = ((warp_accumulator *)shared_memory())[2 * warp_index()],
                     &acc_dv = (&acc_dk)[1];
    const tile_index where = find_tile(p, p.cache.slots, p.kv_heads, WARPS, thread_block_index());
    const ba_sequence seq = clamped_sequence(p, where.sequence);
    const int64_t n = where.tile * WARPS + warp_index(), slot = n / p.kv_heads,
                  head = n % p.kv_heads;
    if (slot >= seq.kv_size) return;
    const cache_index to = {seq.index, seq.kv_first + slot};
    char *d_k = kv_address(params.g.d_k, to, head), *d_v = kv_address(params.g.d_v, to, head);
    if (params.redoes && is_finite_row(params.g.d_k, d_k, p.dim) &&
        is_finite_row(params.g.d_v, d_v, p.v_dim))
        return;
    const int64_t key = seq.kv_origin + slot;
    const int part = key < seq.kv_start + p.band.sink_tokens ? BA_SINK_PART : BA_MAIN_PART;
    const ba_range tokens = queries_seeing(p, seq, part, {key, key + 1});
    acc_dk.clear(p.dim);
    acc_dv.clear(p.v_dim);
    for (int64_t first_row = tokens.lo * p.group; first_row < tokens.hi * p.group;
         first_row += LANES) {
        const int64_t row = first_row + lane_index();
        const query q = {row / p.group, (int)(head * p.group + row % p.group)};
        const query_key_pair pair =
            score_pair(params, seq, q, key, contains(visible_keys(p, seq, part, q.i), key));
        const pair_gradients d =
            pair.k.at ? differentiate(params, seq, q, key, pair, stats_at(params, seq, q))
                      : pair_gradients{};
        if (params.redoes && !all_finite(d.d_score)) return; /* a row that sees the key spoils it */
        acc_dk.add(p.q, query_row(p.q, seq, q),
                   d.d_score == 0 ? 0 : d.d_score * pair.cap_derivative, p.dim);
        acc_dv.add(params.g.d_out, query_row(params.g.d_out, seq, q), d.weight, p.v_dim);
    }
    if (params.g.d_k.dtype) acc_dk.store(params.g.d_k, d_k, p.dim, (float)p.scale);
    if (params.g.d_v.dtype) acc_dv.store(params.g.d_v, d_v, p.v_dim, 1);
}

/* A thread takes one element of the mask's gradient, and sums dS in a fixed order over the axes
 * along which the mask is broadcast. */
static GPU_KERNEL(THREADS) void attention_backward_dmask(GPU_ARGUMENT(kernel_params) params) {
    const ba_problem &p = params.p;
    const ba_view &d_mask = params.g.d_mask;
    const int64_t sizes[] = {p.batch, p.heads, p.queries.size,
                             d_mask.stride[3] ? p.mask_keys : BA_UNBOUNDED};
    int64_t n = thread_block_index() * THREADS + thread_index();
    ba_range axes[4];
    UNROLL
    for (int axis = 3; axis >= 0; axis--) {
        axes[axis] = d_mask.stride[axis] ? ba_range{n % sizes[axis], n % sizes[axis] + 1}
                                         : ba_range{0, sizes[axis]};
        if (d_mask.stride[axis]) n /= sizes[axis];
    }
    if (n) return;

    double acc = 0;
    for (int64_t b = axes[0].lo; b < axes[0].hi; b++) {
        const ba_sequence seq = clamped_sequence(p, b);
        const ba_range own = {seq.kv_origin + axes[3].lo, seq.kv_origin + axes[3].hi};
        const ba_range tokens = ba_intersect(axes[2], {seq.q_first, seq.q_first + seq.q_len});
        for (query q = {tokens.lo - seq.q_first, 0}; q.i < tokens.hi - seq.q_first; q.i++) {
            for (int part = first_part(p); part < BA_PARTS; part++) {
                const ba_range keys = ba_intersect(own, visible_keys(p, seq, part, q.i));
                for (int64_t key = keys.lo; key < keys.hi; key++)
                    for (q.head = (int)axes[1].lo; q.head < axes[1].hi; q.head++)
                        acc += differentiate(params, seq, q, key,
                                             score_pair(params, seq, q, key, true),
                                             stats_at(params, seq, q))
                                   .d_score;
            }
        }
    }
    *(float *)ba_at(&d_mask, axes[0].lo, axes[1].lo, axes[2].lo, axes[3].lo) = (float)acc;
}

} // namespace ba

#endif
