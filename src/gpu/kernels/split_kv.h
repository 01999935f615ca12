/* How the forward pass's tiles and splits fall to thread blocks, and the merge of their partials.
 */
#ifndef BA_GPU_SPLIT_KV_H
#define BA_GPU_SPLIT_KV_H

#include "gpu/kernels/block_iterator.h"
#include "gpu/kernels/scores.h"

namespace ba {

/* One of a row's partials: row_max, row_sum, then the unnormalised output. */
GPU_FN float *partial_at(const kernel_params &params, int64_t b, int64_t kv_head, int partial,
                         int64_t row) {
    return params.partials +
           (((b * params.p.kv_heads + kv_head) * params.splits * params.split_partials + partial) *
                params.split_rows +
            row) *
               (params.p.v_dim + 2);
}

/* Finds the thread block's tile and keys. Thread blocks are ordered by KV head, so that those which
 * run together share keys in L2. Within a head the last tiles come first, because under a causal
 * mask they are the most expensive. */
template <int KEYS>
GPU_FN void plan_forward(const kernel_params &params, int64_t index, int tile_size,
                         block_iterator<KEYS> &iterator) {
    const ba_problem &p = params.p;
    const auto [kv_head, from_last] = divide_index(index, params.tiles);
    const auto [n, split] = divide_index(params.tiles - 1 - from_last, ba_max(params.splits, 1));
    const auto [sequence, decode_tile] =
        divide_index(n, ba_ceil_div(ba_max(params.split_rows, 1), tile_size));
    const tile_index where = params.splits ? tile_index{sequence, decode_tile}
                                           : find_tile(p, p.queries, p.group, tile_size, n);
    query_tile tile(p, clamped_sequence(p, where.sequence), kv_head, where.tile * tile_size,
                    tile_size);
    const bool decode = is_decode(p, tile.seq.q_len);
    /* The decode launch skips prefill sequences, and the prefill launch visits no keys of decode
     * ones. */
    if (params.splits) tile.rows = tile.valid_rows = decode ? tile.valid_rows : 0;
    init_block_iterator(p, iterator, tile, (int)split, params.splits > 0);
    if (decode && !params.splits)
        iterator.keys[BA_SINK_PART] = iterator.keys[BA_MAIN_PART] = {0, 0};
}

/* The split of the thread block that plan_forward got this index for. */
GPU_FN int split_of(const kernel_params &params, int64_t index) {
    const int64_t from_last = divide_index(index, params.tiles).remainder;
    return (int)divide_index(params.tiles - 1 - from_last, params.splits).remainder;
}

/* The second kernel of split-KV. A thread block merges the partials of one row, in the order of
 * the splits. An empty split adds nothing. */
static GPU_KERNEL(THREADS) void merge_splits(GPU_ARGUMENT(kernel_params) params) {
    const ba_problem &p = params.p;
    const index_division block = divide_index(thread_block_index(), params.split_rows);
    const index_division kv = divide_index(block.quotient, p.kv_heads);
    const int64_t b = kv.quotient, head = kv.remainder, row = block.remainder;
    const ba_sequence seq = clamped_sequence(p, b);
    if (!is_decode(p, seq.q_len) || row >= seq.q_len * p.group) return;
    const auto partial = [&](int n) { return partial_at(params, b, head, n, row); };
    const int count = params.splits * params.split_partials;
    float row_max = -INFINITY, row_sum = 0;
    for (int n = 0; n < count; n++)
        row_max = fmaxf(row_max, partial(n)[0]);
    for (int n = 0; n < count; n++)
        row_sum = fmaf(partial(n)[1], softmax_weight(params, partial(n)[0], row_max), row_sum);

    const query q = {row / p.group, (int)(head * p.group + row % p.group)};
    const float factor =
        finalize_row(params, seq, q, row_max, row_sum, !thread_index()) * keep_scale(params);
    for (int e = thread_index(); e < p.v_dim; e += THREADS) {
        float x = 0;
        for (int n = 0; n < count; n++)
            x = fmaf(partial(n)[2 + e], softmax_weight(params, partial(n)[0], row_max), x);
        store_float(query_row(p.out, seq, q) + e * p.out.stride[3], p.out.dtype,
                    fmaf(x, factor, 0));
    }
}

} // namespace ba

#endif
