/* The generic forward kernel, in f32. It is the plainest statement of the algorithm here. */
#ifndef BA_GPU_GENERIC_FORWARD_H
#define BA_GPU_GENERIC_FORWARD_H

#include "gpu/kernels/generic.h"

namespace ba {

static GPU_KERNEL(THREADS) void attention_forward_generic(GPU_ARGUMENT(kernel_params) params) {
    const ba_problem &p = params.p;
    warp_accumulator &acc_o = ((warp_accumulator *)shared_memory())[warp_index()];
    ba_sequence seq;
    query q;
    if (!find_row(params, seq, q)) return;
    if (params.leaves_decode && is_decode(p, seq.q_len) && q.i < seq.q_len) return;
    if (params.redoes &&
        (isnan(lse_of(p.lse, seq, q)) || is_finite_row(p.out, query_row(p.out, seq, q), p.v_dim)))
        return;
    warp_softmax softmax;
    acc_o.clear(p.v_dim);
    for_each_key_block(params, seq, q, [&](int64_t key, const query_key_pair &pair) {
        const float weight = softmax.update(params, pair.score);
        acc_o.add(p.v, p.v_scale, pair.v,
                  pair.v.at ? weight * dropout_factor(params, seq, q, key) : 0, p.v_dim,
                  softmax.rescale);
    });
    acc_o.store(p.out, query_row(p.out, seq, q), p.v_dim,
                finalize_row(params, seq, q, softmax.row_max, softmax.row_sum, !lane_index()));
}

} // namespace ba

#endif
