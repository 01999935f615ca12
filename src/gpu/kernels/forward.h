/* The forward kernel on matrix instructions. A thread block takes one tile of rows on one KV head.
 * In prefill it visits all of the tile's keys and writes the output. In decode it visits one split
 * of them and writes a partial, and merge_splits follows. */
#ifndef BA_GPU_FORWARD_H
#define BA_GPU_FORWARD_H

#include "gpu/kernels/prescale.h"
#include "gpu/kernels/softmax.h"
#include "gpu/kernels/split_kv.h"

namespace ba {

/* What an instantiation is for. In a PLAIN one, see is_plain, a warp may take more rows. With
 * FEW_ROWS, in decode, all warps take the same 16 rows, and each a quarter of every block's keys.
 */
enum variant { GENERAL, PLAIN, FEW_ROWS };

/* Tile sizes and shared memory, for head sizes up to WIDTH. */
template <int WIDTH, variant VARIANT> struct forward_traits {
    static constexpr int M =
        VARIANT == PLAIN ? PLAIN_ROW_FRAGMENTS : 1; /* fragments of rows per warp */
    static constexpr int KEY_WARPS = VARIANT == FEW_ROWS ? WARPS : 1;
    using rows = fragment_rows<M, WARPS / KEY_WARPS>;
    using queries = resident_operand<M, WIDTH, WARPS / KEY_WARPS>;
    static constexpr int ROWS = rows::IN_TILE,
                         KEYS = VARIANT == FEW_ROWS ? 16 * WARPS : PANEL_ROWS<WIDTH, 64>;
    /* The output channels whose accumulator fits in registers. A larger head is cut into slices,
     * and each slice has its own thread block. */
    static constexpr int SLICE = WIDTH < 256 ? WIDTH : 256;
    struct memory {
        vec8 k[KEYS * WIDTH / 8], v[KEYS * SLICE / 8];
        typename queries::memory q;
        block_iterator<KEYS> iterator;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

template <class T, int WIDTH, variant VARIANT>
MMA_KERNEL(WIDTH)
void attention_forward(GPU_ARGUMENT(kernel_params) params) {
    using traits = forward_traits<WIDTH, VARIANT>;
    using rows = typename traits::rows;
    constexpr bool IS_PLAIN = VARIANT == PLAIN;
    constexpr int WARP_KEYS = traits::KEYS / traits::KEY_WARPS;
    constexpr int M = traits::M, SLICE = traits::SLICE;
    auto &memory = *(typename traits::memory *)shared_memory();
    const ba_problem &p = params.p;
    const query_tile &tile = memory.iterator.tile;
    const index_division block = divide_index(thread_block_index(), params.slices);
    const int64_t index = block.quotient;
    const int first_channel = (int)block.remainder * SLICE;
    if (!thread_index()) plan_forward(params, index, traits::ROWS, memory.iterator);
    barrier();
    if (!tile.rows) return;

    const panel<WIDTH> k = {memory.k};
    const panel<SLICE> v = {memory.v};
    typename traits::queries q;
    q.template load<T>(memory.q, {p.q, params.q_load, 0, p.dim}, [&](int row) {
        return row < tile.valid_rows ? query_row(p.q, tile.seq, tile.at(row)) : nullptr;
    });

    acc_fragment acc_o[M][SLICE / 16] = {}, scores[M][WARP_KEYS / 16];
    const int key_warp = warp_index() % traits::KEY_WARPS, own_key = key_warp * WARP_KEYS;
    online_softmax softmax[M * ROWS_PER_LANE];

    /* One step: S = Q K^T, online softmax turns S into P in place, and O = rescale O + P V. */
    const auto on_keys = [&] { gemm_nt<T>(scores, q, k.sub_panel(own_key, 0), p.dim); };
    const auto on_values = [&](int64_t first_key, auto visible) {
        first_key += own_key;
        UNROLL
        for (int n = 0; n < M * ROWS_PER_LANE; n++) {
            const int m = n / ROWS_PER_LANE, lane_row = n % ROWS_PER_LANE;
            modify_scores<IS_PLAIN>(params, tile, rows::at(n), lane_row, first_key,
                                    visible[n].from(own_key), scores[m]);
            const float rescale = softmax[n].update(params, scores[m], lane_row);
            scale_row(acc_o[m], lane_row, rescale);
            scale_row(scores[m], lane_row, WEIGHT_PRESCALE<T>);
            if (IS_PLAIN || !p.dropout.on) continue;
            const uint64_t kept =
                row_dropout_mask(params, tile.seq, tile.at(rows::at(n)), first_key, WARP_KEYS);
            for_each_column(scores[m], lane_row,
                            [&](float &x, int key) { x = kept >> key & 1 ? x : 0; });
        }
        gemm_nn<T>(acc_o, scores, v.sub_panel(own_key, 0));
    };
    const load_method k_load = IS_PLAIN ? LOAD_BY_COPY : params.k_load,
                      v_load = IS_PLAIN ? LOAD_BY_COPY : params.v_load;
    iterate_blocks<T, rows, IS_PLAIN>(
        p, memory.iterator, k, {p.k, k_load, 0, p.dim, IS_PLAIN ? nullptr : &p.k_scale}, v,
        {p.v, v_load, first_channel, p.v_dim, IS_PLAIN ? nullptr : &p.v_scale}, on_keys, on_values);

    /* The prefill launch leaves the valid rows of a decode sequence to merge_splits, but still
     * clears its padding. */
    const int first_row = !params.splits && is_decode(p, tile.seq.q_len) ? tile.valid_rows : 0;
    const bool writes_stats = !first_channel && !lane_in_row();
    UNROLL
    for (int n = 0; n < M * ROWS_PER_LANE; n++) {
        const int m = n / ROWS_PER_LANE, lane_row = n % ROWS_PER_LANE;
        const int row = rows::at(n);
        const float row_max = softmax[n].row_max, row_sum = reduce_row_sum(softmax[n].row_sum);
        if (row < first_row || row >= tile.rows) continue;
        const query own = tile.at(row);
        scale_row(acc_o[m], lane_row, 1 / WEIGHT_PRESCALE<T>);
        if (VARIANT == FEW_ROWS || (!IS_PLAIN && params.splits)) {
            float *to = partial_at(params, tile.seq.index, tile.kv_head,
                                   split_of(params, index) * traits::KEY_WARPS + key_warp,
                                   own.i * p.group + own.head % tile.group);
            if (writes_stats) to[0] = row_max, to[1] = row_sum;
            for_each_channel(acc_o[m], lane_row, first_channel, p.v_dim,
                             [&](float x, int, int e) { to[2 + e] = x; });
        } else {
            const float factor =
                finalize_row(params, tile.seq, own, row_max, row_sum, writes_stats) *
                keep_scale(params);
            store_row<T>(acc_o[m], lane_row, factor, p.out, query_row(p.out, tile.seq, own),
                         first_channel, p.v_dim);
        }
    }
}

} // namespace ba

#endif
