/* The backward pass's second kernel on matrix instructions: dK and dV. A thread block keeps the
 * accumulators of one block of keys in registers, and loops over the tiles of rows that see them.
 * The products are transposed, so a fragment has keys down its side and query rows across. */
#ifndef BA_GPU_BACKWARD_DKDV_H
#define BA_GPU_BACKWARD_DKDV_H

#include "gpu/kernels/prescale.h"
#include "gpu/kernels/row_stats.h"

namespace ba {

/* What the thread block needs to know about one row. Bit n of a mask is for the block's key n. */
struct row_info {
    row_stats stats;
    uint64_t visible, kept; /* by the band, and by dropout */
    const char *q, *d_out;
    score_mod mod;
};

/* The same in the interior of a plain call, where the row sees and keeps every key. */
struct whole_row {
    row_stats stats;
    static constexpr uint64_t visible = ~0ULL;
};

/* Tile sizes and shared memory, for head sizes up to WIDTH. */
template <int WIDTH, bool PLAIN> struct dkdv_traits {
    static constexpr int KEYS = WARPS * 16, ROWS = PANEL_ROWS<WIDTH, 32>;
    /* The channels whose two accumulators fit in registers. A larger head is cut into slices, and
     * each slice has its own thread block. */
    static constexpr int SLICE = WIDTH < 128 ? WIDTH : 128, SLICES = WIDTH / SLICE;
    static_assert(KEYS <= 64, "a row's keys are the bits of one word");
    struct memory {
        /* The interior loop loads one tile while it uses the other. */
        vec8 q[1 + PLAIN][ROWS * WIDTH / 8], d_out[1 + PLAIN][ROWS * WIDTH / 8];
        whole_row whole_rows[2][PLAIN ? ROWS : 1];
        typename resident_operand<1, WIDTH>::memory k, v;
        row_info rows[ROWS];
        ba_sequence seq;
        ba_range visible_span[BA_PARTS]; /* keys outside these are never read */
        ba_range tokens;                 /* covers the queries that see any key of the block */
        ba_range interior;               /* whole tiles of rows that see every key of the block */
        int64_t first_slot;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

GPU_FN uint64_t bits_below(int64_t n) { return n <= 0 ? 0 : n >= 64 ? ~0ULL : (1ULL << n) - 1; }

/* Whether the mask allows any of the keys whose bits are set. */
GPU_FN bool mask_allows_any(const ba_problem &p, const ba_sequence &seq, query q, int64_t j,
                            uint64_t keys) {
    NO_UNROLL
    for (; keys; keys >>= 1, j++)
        if (keys & 1 && mask_allows(p, seq, q, j)) return true;
    return false;
}

/* A row that sees none of the keys gets NULL addresses. It is never read, since it may hold NaN. */
template <bool PLAIN>
GPU_FN row_info row_info_of(const kernel_params &params, const ba_sequence &seq, query q,
                            int64_t first_key, int keys) {
    row_info info = {};
    NO_UNROLL
    for (int part = first_part(params.p); part < BA_PARTS; part++) {
        const ba_range own = visible_keys(params.p, seq, part, q.i);
        info.visible |=
            bits_below(ba_min(own.hi - first_key, keys)) & ~bits_below(own.lo - first_key);
    }
    if (!PLAIN && params.p.mask.dtype &&
        !mask_allows_any(params.p, seq, q, first_key, info.visible))
        return {};
    if (info.visible) info.stats = stats_at(params, seq, q);
    if (!info.visible || info.stats.shift == -INFINITY) return {};
    info.kept =
        !PLAIN && params.p.dropout.on ? dropout_mask(params, seq, q, first_key, keys) : ~0ULL;
    info.q = query_row(params.p.q, seq, q);
    info.d_out = params.g.d_out.dtype ? query_row(params.g.d_out, seq, q) : nullptr;
    if (!PLAIN) info.mod = score_mod_of(params, seq, q, first_key);
    return info;
}

/* Finds the thread block's keys, and the queries that see them. One thread calls this. */
template <class Memory>
GPU_FN void plan_dkdv(const kernel_params &params, int64_t index, int keys, Memory &memory) {
    const ba_problem &p = params.p;
    const tile_index where = find_tile(p, p.cache.slots, 1, keys, index);
    const ba_sequence seq = memory.seq = clamped_sequence(p, where.sequence);
    const int64_t first_key = seq.kv_origin + (memory.first_slot = where.tile * keys);
    memory.tokens = {BA_UNBOUNDED, 0};
    NO_UNROLL
    for (int part = 0; part < BA_PARTS; part++) {
        const ba_range tokens = queries_seeing(p, seq, part, {first_key, first_key + keys});
        memory.visible_span[part] = ba_range_size(tokens)
                                        ? ba_band_span(&p.band, &seq, part, 0, seq.q_len)
                                        : ba_range{0, 0};
        if (ba_range_size(tokens))
            memory.tokens = {ba_min(memory.tokens.lo, tokens.lo),
                             ba_max(memory.tokens.hi, tokens.hi)};
    }
    if (!ba_range_size(memory.tokens)) memory.tokens = {0, 0};
}

/* The rows of the tiles in which every row sees all of `keys`, if they can be copied by stride. */
template <class Loader>
GPU_FN ba_range interior_rows(const kernel_params &params, const ba_sequence &seq, ba_range keys,
                              int tile_size) {
    const ba_problem &p = params.p;
    if (params.q_load != LOAD_BY_COPY || params.d_out_load != LOAD_BY_COPY ||
        Loader::ROWS_APART % p.group)
        return {0, 0};
    const auto span = [&](int64_t i) {
        return ba_band_span(&p.band, &seq, BA_MAIN_PART, i, i + 1);
    };
    const int64_t lo =
        find_last(seq.q_len + 1, [&](int64_t i) { return span(i - 1).hi < keys.hi; });
    const int64_t hi =
        find_last(seq.q_len + 1, [&](int64_t i) { return span(i - 1).lo <= keys.lo; });
    return {ba_round_up(lo * p.group, tile_size), hi * p.group / tile_size * tile_size};
}

/* Calls step(side, rows) for each interior tile, whose Q and dO are then in the panels of that
 * side. */
template <class T, int WIDTH, class Memory, class Step>
GPU_FN void iterate_interior_rows(const kernel_params &params, Memory &memory, int64_t kv_head,
                                  Step step) {
    constexpr int ROWS = dkdv_traits<WIDTH, true>::ROWS;
    using loader = panel_loader<T, ROWS, WIDTH>;
    const ba_problem &p = params.p;
    const ba_view &d_out = params.g.d_out;
    const int group = (int)p.group, tokens_apart = loader::ROWS_APART / group;
    const int64_t first_token = memory.interior.lo / group;
    const auto query_at = [&](int row) {
        return query{first_token + row / group, (int)kv_head * group + row % group};
    };
    auto next_q = loader::cursor_at({p.q, LOAD_BY_COPY, 0, p.dim}, [&](int row) {
        return query_row(p.q, memory.seq, query_at(row));
    });
    auto next_d_out = loader::cursor_at({d_out, LOAD_BY_COPY, 0, p.v_dim}, [&](int row) {
        return query_row(d_out, memory.seq, query_at(row));
    });
    const row_stats *next_stats = &stats_at(params, memory.seq, query_at(thread_index() % ROWS));

    /* Tile -1 is the pipeline's prologue. */
    NO_UNROLL
    for (int tile = -1, count = (int)(ba_range_size(memory.interior) / ROWS); tile < count;
         tile++) {
        const int side = tile & 1;
        const bool loads = tile + 1 < count, loads_stats = loads && thread_index() < ROWS;
        loader q_loader({memory.q[!side]}), d_out_loader({memory.d_out[!side]});
        async_copy stats;
        char *own_stats = (char *)&memory.whole_rows[!side][thread_index() % ROWS];
        barrier();
        if (loads) {
            q_loader.start_by_stride(next_q, tokens_apart * p.q.stride[1]);
            d_out_loader.start_by_stride(next_d_out, tokens_apart * d_out.stride[1]);
        }
        if (loads_stats) stats.start(own_stats, (const char *)next_stats, true);
        next_stats += tokens_apart * loader::COPIES_PER_THREAD;
        if (tile >= 0) step(side, memory.whole_rows[side]);
        if (loads_stats) stats.finish(own_stats);
        q_loader.finish();
        d_out_loader.finish();
    }
}

/* PLAIN is for calls that is_plain allows. */
template <class T, int WIDTH, bool PLAIN>
MMA_KERNEL(2 * WIDTH)
void attention_backward_dkdv(GPU_ARGUMENT(kernel_params) params) {
    using traits = dkdv_traits<WIDTH, PLAIN>;
    constexpr int KEYS = traits::KEYS, ROWS = traits::ROWS, SLICE = traits::SLICE;
    auto &memory = *(typename traits::memory *)shared_memory();
    const ba_problem &p = params.p;
    const ba_sequence &seq = memory.seq;
    const index_division index = divide_index(thread_block_index() / traits::SLICES, params.tiles);
    const int64_t kv_head = index.quotient;
    const int first_channel = (int)(thread_block_index() % traits::SLICES) * SLICE;
    if (!thread_index()) {
        plan_dkdv(params, index.remainder, KEYS, memory);
        const int64_t first_key = seq.kv_origin + memory.first_slot;
        if (PLAIN)
            memory.interior = interior_rows<panel_loader<T, ROWS, WIDTH>>(
                params, seq, {first_key, first_key + KEYS}, ROWS);
    }
    barrier();
    if (memory.first_slot >= seq.kv_size) return;

    resident_operand<1, WIDTH> k, v;
    const auto address_in = [&](const ba_view &t, int key) {
        return kv_address(t, {seq.index, seq.kv_first + memory.first_slot + key}, kv_head);
    };
    const auto keys_in = [&](const ba_view &t) {
        return [&](int key) {
            const int64_t position = seq.kv_origin + memory.first_slot + key;
            return contains(memory.visible_span[0], position) ||
                           contains(memory.visible_span[1], position)
                       ? address_in(t, key)
                       : nullptr;
        };
    };
    k.template load<T>(memory.k, {p.k, params.k_load, 0, p.dim}, keys_in(p.k));
    v.template load<T>(memory.v, {p.v, params.v_load, 0, p.v_dim}, keys_in(p.v));

    acc_fragment acc_dk[1][SLICE / 16] = {}, acc_dv[1][SLICE / 16] = {};
    online_prescale<T> prescales[ROWS_PER_LANE];
    const auto step = [&](int side, const auto *rows) {
        const panel<WIDTH> q = {memory.q[side]}, d_out = {memory.d_out[side]};
        /* S^T = K Q^T and dP^T = V dO^T, which become P^T and dS^T in place. */
        acc_fragment weights[1][ROWS / 16], d_scores[1][ROWS / 16];
        gemm_nt<T>(weights, k, q, p.dim);
        gemm_nt<T>(d_scores, v, d_out, p.v_dim);
        const int lane = optimisation_barrier(lane_in_row());
        UNROLL
        for (int n = 0; n < ROWS / 16 * ACC_ELEMENTS; n++) {
            const auto &row = rows[column_of(n, lane)];
            const int key = warp_index() * 16 + fragment_row(lane_row_of(n % ACC_ELEMENTS));
            float &x = weights[0][n / ACC_ELEMENTS].x[n % ACC_ELEMENTS],
                  &d = d_scores[0][n / ACC_ELEMENTS].x[n % ACC_ELEMENTS];
            float cap_derivative = 1, factor = 1;
            const bool sees = row.visible >> key & 1;
            if constexpr (!PLAIN) {
                if (sees && params.modifies_scores)
                    x = modify_score(params, row.mod, x, key, cap_derivative);
                factor = row.kept >> key & 1 ? keep_scale(params) : 0;
            }
            x = sees ? recompute_weight(params, x, row.stats) : 0;
            d = score_gradient(x, d, factor, row.stats);
            if (!PLAIN) d = d == 0 ? 0 : d * cap_derivative;
            x = factor != 0 ? x * WEIGHT_PRESCALE<T> : 0;
        }
        UNROLL
        for (int lane_row = 0; lane_row < ROWS_PER_LANE; lane_row++)
            prescales[lane_row].apply(d_scores[0], acc_dk[0], lane_row);
        /* dV += P^T dO, and dK += dS^T Q. */
        gemm_nn<T>(acc_dv, weights, d_out, first_channel);
        gemm_nn<T>(acc_dk, d_scores, q, first_channel);
    };

    NO_UNROLL
    for (int64_t first_row = memory.tokens.lo * p.group / ROWS * ROWS;
         first_row < memory.tokens.hi * p.group; first_row += ROWS) {
        if constexpr (PLAIN) {
            if (contains(memory.interior, first_row)) {
                iterate_interior_rows<T, WIDTH>(params, memory, kv_head, step);
                first_row = memory.interior.hi - ROWS;
                continue;
            }
        }
        barrier();
        bool visible = false;
        if (thread_index() < ROWS) {
            const int64_t row = first_row + thread_index();
            const query own = {row / p.group, (int)(kv_head * p.group + row % p.group)};
            memory.rows[thread_index()] =
                row_info_of<PLAIN>(params, seq, own, seq.kv_origin + memory.first_slot, KEYS);
            visible = memory.rows[thread_index()].visible != 0;
        }
        if (!barrier_or(visible)) continue;
        panel_loader<T, ROWS, WIDTH> q_loader({memory.q[0]}), d_out_loader({memory.d_out[0]});
        q_loader.start({p.q, params.q_load, 0, p.dim}, [&](int row) { return memory.rows[row].q; });
        d_out_loader.start({params.g.d_out, params.d_out_load, 0, p.v_dim},
                           [&](int row) { return memory.rows[row].d_out; });
        q_loader.finish();
        d_out_loader.finish();
        barrier();

        step(0, memory.rows);
    }
    wait_for_copies();

    const ba_gradients &g = params.g;
    UNROLL
    for (int lane_row = 0; lane_row < ROWS_PER_LANE; lane_row++) {
        const int key = warp_index() * 16 + fragment_row(lane_row);
        if (memory.first_slot + key >= seq.kv_size) continue;
        prescales[lane_row].undo(acc_dk[0], lane_row);
        if (g.d_k.dtype)
            store_row<T>(acc_dk[0], lane_row, (float)p.scale, g.d_k, address_in(g.d_k, key),
                         first_channel, p.dim);
        if (g.d_v.dtype)
            store_row<T>(acc_dv[0], lane_row, keep_scale(params) / WEIGHT_PRESCALE<T>, g.d_v,
                         address_in(g.d_v, key), first_channel, p.v_dim);
    }
}

} // namespace ba

#endif
