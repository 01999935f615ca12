/* The backward pass's first kernel on tiles. A block takes a tile of rows over their keys,
 * as the forward pass does, and leaves their terms and dQ. No two blocks add to one number, here or
 * in the second kernel. That takes seven products for five, and gives the same bits every time. */
#ifndef BA_GPU_QUERY_GRADIENTS_H
#define BA_GPU_QUERY_GRADIENTS_H

#include "gpu/kernels/lift.h"
#include "gpu/kernels/row_terms.h"
#include "gpu/kernels/walk.h"

namespace ba {

template <int WIDTH> struct query_shape {
    static constexpr int ROWS = WARPS * 16, KEYS = STREAMED<WIDTH, 32>;
    struct memory {
        chunk k[KEYS * WIDTH / 8], v[KEYS * WIDTH / 8];
        typename resident<1, WIDTH>::memory q, d_out;
        walk_memory<KEYS> walk;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

template <int32_t T, int WIDTH> TILE_KERNEL(WIDTH) void query_gradients(GPU_ARGUMENT(job) j) {
    using shape = query_shape<WIDTH>;
    constexpr int ROWS = shape::ROWS, KEYS = shape::KEYS;
    auto &memory = *(typename shape::memory *)shared_memory();
    const ba_problem &p = j.p;
    const row_tile &tile = memory.walk.tile;
    if (!thread_index()) {
        const tile_place place =
            find_tile(p, p.queries, p.group, ROWS, j.tiles - 1 - block_index() % j.tiles);
        plan_walk(p, memory.walk,
                  row_tile(p, safe_sequence(p, place.sequence), block_index() / j.tiles,
                           place.tile * ROWS, ROWS),
                  0, false);
    }
    barrier();
    if (!tile.rows) return;

    resident<1, WIDTH> q, d_out;
    const panel<WIDTH> k = {memory.k}, v = {memory.v};
    const auto rows_of = [&](const ba_view &t) {
        return [&](int row) {
            return t.dtype && row < tile.real ? query_row(t, tile.seq, tile.at(row)) : nullptr;
        };
    };
    q.template load<T>(memory.q, {p.q, j.q_loading, 0, p.dim}, rows_of(p.q));
    d_out.template load<T>(memory.d_out, {j.g.d_out, j.d_out_loading, 0, p.v_dim},
                           rows_of(j.g.d_out));

    sums d_q[1][WIDTH / 16] = {}, scores[1][KEYS / 16], d_weights[1][KEYS / 16];
    softmax measured[SLOTS];
    running_lift<T> lifts[SLOTS];
    row_terms terms[SLOTS] = {};
    bool measures =
        thread_index() < tile.real && needs_measuring(j, tile.seq, tile.at(thread_index()));
    measures = barrier_or(measures);

    const auto with_values = [&] { dot_rows<T>(d_weights, d_out, v, p.v_dim); };
    const auto with_keys = [&](int64_t first_key, const sight *sights) {
        dot_rows<T>(scores, q, k, p.dim);
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            const int row = own_row<1>(slot);
            const shaping s = j.shaped && row < tile.real
                                  ? shaping_of(j, tile.seq, tile.at(row), first_key)
                                  : shaping{};
            const uint64_t kept =
                p.dropout.on ? row_kept_keys(j, tile.seq, tile.at(row), first_key, KEYS) : ~0ULL;
            const int place = afresh(place_in_row());
            for_row(scores[0], slot, [&](float &x, int n) {
                const int key = column_of(n, place);
                float &d = d_weights[0][n / ELEMENTS].x[n % ELEMENTS], cap_slope = 1;
                x = !sights[slot].sees(key) ? -INFINITY
                    : j.shaped              ? score_of(j, s, x, key, cap_slope)
                                            : x;
                const float weight =
                    terms[slot].shift == -INFINITY ? 0 : weight_again(j, x, terms[slot]);
                d = score_gradient(weight, d, kept >> key & 1 ? dropout_gain(j) : 0, terms[slot]);
                d = d == 0 ? 0 : d * cap_slope;
            });
            if (measures)
                measured[slot].weigh(j, scores[0], slot);
            else
                lifts[slot].raise(d_weights[0], d_q[0], slot);
        }
        if (!measures) add_weighted<T>(d_q, d_weights, k);
    };

    /* A tile with a row that needs measuring walks twice. */
    ROLLED
    for (;; measures = false) {
        ROLLED
        for (int slot = 0; !measures && slot < SLOTS; slot++) {
            const int row = own_row<1>(slot);
            const query own = tile.at(row);
            softmax state = measured[0];
            UNROLL
            for (int n = 1; n < SLOTS; n++)
                if (n == slot) state = measured[n];
            const float dot = row_sum(output_dot(j, tile.seq, own, place_in_row(), ROW_LANES)),
                        sum = row_sum(state.sum);
            if (row >= tile.rows) continue;
            const row_terms found = terms_of(j, tile.seq, own, dot, state.max, sum);
            if (!place_in_row()) terms_at(j, tile.seq, own) = found;
            UNROLL
            for (int n = 0; n < SLOTS; n++)
                if (n == slot) terms[n] = found;
        }
        if (measures || j.g.d_q.dtype)
            walk_keys<T, KEYS, 1>(p, memory.walk, v, {p.v, j.v_loading, 0, p.v_dim}, k,
                                  {p.k, j.k_loading, 0, p.dim}, with_values, with_keys);
        if (!measures) break;
    }
    wait_for_copies();

    UNROLL
    for (int slot = 0; slot < SLOTS; slot++) {
        const int row = own_row<1>(slot);
        if (!j.g.d_q.dtype || row >= tile.rows) continue;
        lifts[slot].lower(d_q[0], slot);
        store_row<T>(d_q[0], slot, (float)p.scale, j.g.d_q,
                     query_row(j.g.d_q, tile.seq, tile.at(row)), 0, p.dim);
    }
}

} // namespace ba

#endif
