#ifndef BA_GPU_GENERIC_FORWARD_H
#define BA_GPU_GENERIC_FORWARD_H

#include "gpu/kernels/generic.h"

namespace ba {

static GPU_KERNEL(THREADS) void attend_generic(GPU_ARGUMENT(job) j) {
    const ba_problem &p = j.p;
    weighted_sums &out = ((weighted_sums *)shared_memory())[warp_index()];
    ba_sequence seq;
    query q;
    if (!find_row(j, seq, q)) return;
    warp_softmax row;
    out.clear(p.v_dim);
    for_keys(j, seq, q, [&](int64_t key, const pairing &pair) {
        const float weight = row.weigh(j, pair.score);
        out.add(p.v, pair.v, pair.v ? weight * dropout_factor(j, seq, q, key) : 0, p.v_dim,
                row.decay);
    });
    out.store(p.out, query_row(p.out, seq, q), p.v_dim,
              close_row(j, seq, q, row.max, row.sum, !lane_index()));
}

} // namespace ba

#endif
