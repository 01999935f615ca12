/* The backward pass without tiles, and the mask's gradient for every path. */
#ifndef BA_GPU_GENERIC_BACKWARD_H
#define BA_GPU_GENERIC_BACKWARD_H

#include "gpu/kernels/generic.h"
#include "gpu/kernels/row_terms.h"

namespace ba {

struct pair_gradients {
    float weight, d_score; /* the weight is after dropout */
};

GPU_FN pair_gradients differentiate(const job &j, const ba_sequence &seq, query q, int64_t key,
                                    const pairing &pair, const row_terms &row) {
    if (!pair.k || row.shift == -INFINITY) return {0, 0};
    const ba_view &d_out = j.g.d_out;
    const float weight = weight_again(j, pair.score, row), factor = dropout_factor(j, seq, q, key);
    const float d_weight =
        d_out.dtype ? dot_of(d_out, query_row(d_out, seq, q), j.p.v, pair.v, j.p.v_dim) : 0;
    return {d_out.dtype ? weight * factor : 0, score_gradient(weight, d_weight, factor, row)};
}

static GPU_KERNEL(THREADS) void query_gradients_generic(GPU_ARGUMENT(job) j) {
    const ba_problem &p = j.p;
    weighted_sums &d_q = ((weighted_sums *)shared_memory())[warp_index()];
    ba_sequence seq;
    query q;
    if (!find_row(j, seq, q)) return;
    warp_softmax measured;
    if (needs_measuring(j, seq, q))
        for_keys(j, seq, q, [&](int64_t, const pairing &pair) { measured.weigh(j, pair.score); });
    const row_terms row = terms_of(j, seq, q, warp_sum(output_dot(j, seq, q, lane_index(), LANES)),
                                   measured.max, measured.sum);
    if (!lane_index()) terms_at(j, seq, q) = row;
    if (!j.g.d_q.dtype) return;

    d_q.clear(p.dim);
    for_keys(j, seq, q, [&](int64_t key, const pairing &pair) {
        const float d_score = differentiate(j, seq, q, key, pair, row).d_score;
        d_q.add(p.k, pair.k, d_score == 0 ? 0 : d_score * pair.cap_slope, p.dim);
    });
    d_q.store(j.g.d_q, query_row(j.g.d_q, seq, q), p.dim, (float)p.scale);
}

/* A warp takes one key, with a row in each lane. */
static GPU_KERNEL(THREADS) void key_gradients_generic(GPU_ARGUMENT(job) j) {
    const ba_problem &p = j.p;
    weighted_sums &d_k = ((weighted_sums *)shared_memory())[2 * warp_index()], &d_v = (&d_k)[1];
    const tile_place place = find_tile(p, p.cache.slots, p.kv_heads, WARPS, block_index());
    const ba_sequence seq = safe_sequence(p, place.sequence);
    const int64_t n = place.tile * WARPS + warp_index(), slot = n / p.kv_heads,
                  head = n % p.kv_heads;
    if (slot >= seq.kv_size) return;
    const int64_t key = seq.kv_origin + slot;
    const int part = key < seq.kv_start + p.band.sink_tokens ? BA_SINK_PART : BA_MAIN_PART;
    const ba_range tokens = queries_seeing(p, seq, part, {key, key + 1});
    d_k.clear(p.dim);
    d_v.clear(p.v_dim);
    for (int64_t first = tokens.lo * p.group; first < tokens.hi * p.group; first += LANES) {
        const int64_t row = first + lane_index();
        const query q = {row / p.group, (int)(head * p.group + row % p.group)};
        const pairing pair = pair_with(j, seq, q, key, holds(keys_of(p, seq, part, q.i), key));
        const pair_gradients d =
            pair.k ? differentiate(j, seq, q, key, pair, terms_at(j, seq, q)) : pair_gradients{};
        d_k.add(p.q, query_row(p.q, seq, q), d.d_score == 0 ? 0 : d.d_score * pair.cap_slope,
                p.dim);
        d_v.add(j.g.d_out, query_row(j.g.d_out, seq, q), d.weight, p.v_dim);
    }
    const cache_place to = {seq.index, seq.kv_first + slot};
    if (j.g.d_k.dtype) d_k.store(j.g.d_k, cached_row(j.g.d_k, to, head), p.dim, (float)p.scale);
    if (j.g.d_v.dtype) d_v.store(j.g.d_v, cached_row(j.g.d_v, to, head), p.v_dim, 1);
}

/* A thread takes one element, and sums in a fixed order over the axes that the mask broadcasts. */
static GPU_KERNEL(THREADS) void mask_gradients(GPU_ARGUMENT(job) j) {
    const ba_problem &p = j.p;
    const ba_view &d_mask = j.g.d_mask;
    const int64_t sizes[] = {p.batch, p.heads, p.queries.size,
                             d_mask.stride[3] ? p.mask_keys : BA_UNBOUNDED};
    int64_t n = block_index() * THREADS + thread_index();
    ba_range axes[4];
    UNROLL
    for (int axis = 3; axis >= 0; axis--) {
        axes[axis] = d_mask.stride[axis] ? ba_range{n % sizes[axis], n % sizes[axis] + 1}
                                         : ba_range{0, sizes[axis]};
        if (d_mask.stride[axis]) n /= sizes[axis];
    }
    if (n) return;

    double sum = 0;
    for (int64_t b = axes[0].lo; b < axes[0].hi; b++) {
        const ba_sequence seq = safe_sequence(p, b);
        const ba_range own = {seq.kv_origin + axes[3].lo, seq.kv_origin + axes[3].hi};
        for (query q = {axes[2].lo, 0}; q.i < axes[2].hi; q.i++) {
            for (int part = first_part(p); part < BA_PARTS; part++) {
                const ba_range keys = ba_intersect(own, keys_of(p, seq, part, q.i));
                for (int64_t key = keys.lo; key < keys.hi; key++)
                    for (q.head = (int)axes[1].lo; q.head < axes[1].hi; q.head++)
                        sum += differentiate(j, seq, q, key, pair_with(j, seq, q, key, true),
                                             terms_at(j, seq, q))
                                   .d_score;
            }
        }
    }
    *(float *)ba_at(&d_mask, axes[0].lo, axes[1].lo, axes[2].lo, axes[3].lo) = (float)sum;
}

} // namespace ba

#endif
