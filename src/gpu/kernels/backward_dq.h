/* The backward pass's first kernel on matrix instructions: dQ and the row statistics. A thread
 * block takes one tile of rows and visits their keys, as in the forward pass.
 *
 * dK and dV have a kernel of their own, so no two thread blocks add to the same element and no
 * atomics are needed. Both kernels compute S and dP, which makes seven matrix products in place of
 * five, but the gradients have the same bits in every run. */
#ifndef BA_GPU_BACKWARD_DQ_H
#define BA_GPU_BACKWARD_DQ_H

#include "gpu/kernels/prescale.h"
#include "gpu/kernels/row_stats.h"
#include "gpu/kernels/softmax.h"

namespace ba {

/* Tile sizes and shared memory, for head sizes up to WIDTH. */
template <int WIDTH> struct dq_traits {
    static constexpr int ROWS = WARPS * 16, KEYS = PANEL_ROWS<WIDTH, 32>;
    struct memory {
        vec8 k[KEYS * WIDTH / 8], v[KEYS * WIDTH / 8];
        typename resident_operand<1, WIDTH>::memory q, d_out;
        block_iterator<KEYS> iterator;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

/* PLAIN is for calls that is_plain allows. */
template <class T, int WIDTH, bool PLAIN>
MMA_KERNEL(WIDTH)
void attention_backward_dq(GPU_ARGUMENT(kernel_params) params) {
    using traits = dq_traits<WIDTH>;
    using rows = fragment_rows<1>;
    constexpr int ROWS = traits::ROWS, KEYS = traits::KEYS;
    const bool modifies_scores = !PLAIN && params.modifies_scores,
               drops = !PLAIN && params.p.dropout.on;
    auto &memory = *(typename traits::memory *)shared_memory();
    const ba_problem &p = params.p;
    const query_tile &tile = memory.iterator.tile;
    if (!thread_index()) {
        const auto [kv_head, from_last] = divide_index(thread_block_index(), params.tiles);
        const tile_index where =
            find_tile(p, p.queries, p.group, ROWS, params.tiles - 1 - from_last);
        init_block_iterator(
            p, memory.iterator,
            query_tile(p, clamped_sequence(p, where.sequence), kv_head, where.tile * ROWS, ROWS), 0,
            false);
    }
    barrier();
    if (!tile.rows) return;

    resident_operand<1, WIDTH> q, d_out;
    const panel<WIDTH> k = {memory.k}, v = {memory.v};
    const auto rows_of = [&](const ba_view &t) {
        return [&](int row) {
            return t.dtype && row < tile.valid_rows ? query_row(t, tile.seq, tile.at(row))
                                                    : nullptr;
        };
    };
    q.template load<T>(memory.q, {p.q, params.q_load, 0, p.dim}, rows_of(p.q));
    d_out.template load<T>(memory.d_out, {params.g.d_out, params.d_out_load, 0, p.v_dim},
                           rows_of(params.g.d_out));

    acc_fragment acc_dq[1][WIDTH / 16] = {}, scores[1][KEYS / 16], d_weights[1][KEYS / 16];
    online_softmax recomputed[ROWS_PER_LANE];
    online_prescale<T> prescales[ROWS_PER_LANE];
    row_stats stats[ROWS_PER_LANE] = {};
    bool recomputing = thread_index() < tile.valid_rows &&
                       needs_recomputing(params, tile.seq, tile.at(thread_index()));
    recomputing = barrier_or(recomputing);

    /* One step: dP = dO V^T, S = Q K^T, dP becomes dS in place, and dQ += dS K. */
    const auto on_values = [&] { gemm_nt<T>(d_weights, d_out, v, p.v_dim); };
    const auto on_keys = [&](int64_t first_key, auto visible) {
        gemm_nt<T>(scores, q, k, p.dim);
        UNROLL
        for (int lane_row = 0; lane_row < ROWS_PER_LANE; lane_row++) {
            const int row = rows::at(lane_row);
            const score_mod mod = modifies_scores && row < tile.valid_rows
                                      ? score_mod_of(params, tile.seq, tile.at(row), first_key)
                                      : score_mod{};
            const uint64_t kept =
                drops ? row_dropout_mask(params, tile.seq, tile.at(row), first_key, KEYS) : ~0ULL;
            const int lane = optimisation_barrier(lane_in_row());
            for_each_in_row(scores[0], lane_row, [&](float &x, int n) {
                const int key = column_of(n, lane);
                float &d = d_weights[0][n / ACC_ELEMENTS].x[n % ACC_ELEMENTS], cap_derivative = 1;
                x = !visible[lane_row].sees(key) ? -INFINITY
                    : modifies_scores            ? modify_score(params, mod, x, key, cap_derivative)
                                                 : x;
                const float weight = stats[lane_row].shift == -INFINITY
                                         ? 0
                                         : recompute_weight(params, x, stats[lane_row]);
                d = score_gradient(weight, d,
                                   PLAIN             ? 1
                                   : kept >> key & 1 ? keep_scale(params)
                                                     : 0,
                                   stats[lane_row]);
                if (!PLAIN) d = d == 0 ? 0 : d * cap_derivative;
            });
            if (recomputing)
                recomputed[lane_row].update(params, scores[0], lane_row);
            else
                prescales[lane_row].apply(d_weights[0], acc_dq[0], lane_row);
        }
        if (!recomputing) gemm_nn<T>(acc_dq, d_weights, k);
    };

    /* If any row needs its softmax recomputed, a first pass over the keys does only that. The last
     * pass stores the row statistics and accumulates dQ. Both run from one loop, so that the kernel
     * has one copy of the main loop. */
    NO_UNROLL
    for (;; recomputing = false) {
        NO_UNROLL
        for (int lane_row = 0; !recomputing && lane_row < ROWS_PER_LANE; lane_row++) {
            const int row = rows::at(lane_row);
            const query own = tile.at(row);
            const online_softmax state = get_in_registers(recomputed, lane_row);
            const float dot = reduce_row_sum(
                            output_dot(params, tile.seq, own, lane_in_row(), LANES_PER_ROW)),
                        sum = reduce_row_sum(state.row_sum);
            if (row >= tile.rows) continue;
            const row_stats found =
                compute_row_stats(params, tile.seq, own, dot, state.row_max, sum);
            if (!lane_in_row()) stats_at(params, tile.seq, own) = found;
            set_in_registers(stats, lane_row, found);
        }
        if (recomputing || params.g.d_q.dtype)
            iterate_blocks<T, rows, PLAIN>(
                p, memory.iterator, v, {p.v, PLAIN ? LOAD_BY_COPY : params.v_load, 0, p.v_dim}, k,
                {p.k, PLAIN ? LOAD_BY_COPY : params.k_load, 0, p.dim}, on_values, on_keys);
        if (!recomputing) break;
    }
    wait_for_copies();

    UNROLL
    for (int lane_row = 0; lane_row < ROWS_PER_LANE; lane_row++) {
        const int row = rows::at(lane_row);
        if (!params.g.d_q.dtype || row >= tile.rows) continue;
        prescales[lane_row].undo(acc_dq[0], lane_row);
        store_row<T>(acc_dq[0], lane_row, (float)p.scale, params.g.d_q,
                     query_row(params.g.d_q, tile.seq, tile.at(row)), 0, p.dim);
    }
}

} // namespace ba

#endif
