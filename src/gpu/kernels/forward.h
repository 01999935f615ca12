/* The forward pass on tiles. A block takes a tile of rows on one KV head: over all its keys
 * in prefill, and over one split of them in decode. */
#ifndef BA_GPU_FORWARD_H
#define BA_GPU_FORWARD_H

#include "gpu/kernels/lift.h"
#include "gpu/kernels/walk.h"

namespace ba {

/* For head sizes up to WIDTH. */
template <int WIDTH> struct forward_shape {
    /* Tiles of 16 rows for a warp. Two would halve its loads, but spill on CUDA. */
    static constexpr int M = 1;
    static constexpr int ROWS = WARPS * M * 16, KEYS = STREAMED<WIDTH, 64>;
    /* The channels whose sums fit in registers. */
    static constexpr int SLICE = WIDTH < 256 ? WIDTH : 256;
    struct memory {
        chunk k[KEYS * WIDTH / 8], v[KEYS * SLICE / 8];
        typename resident<M, WIDTH>::memory q;
        walk_memory<KEYS> walk;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

GPU_FN float *partial_at(const job &j, int64_t b, int64_t kv_head, int split, int64_t row) {
    return j.partials + (((b * j.p.kv_heads + kv_head) * j.splits + split) * j.split_rows + row) *
                            (j.p.v_dim + 2);
}

/* Blocks go by head, so that those which run together share keys, and the longest tiles first. */
template <int KEYS>
GPU_FN void plan_forward(const job &j, int64_t index, int size, walk_memory<KEYS> &walk) {
    const ba_problem &p = j.p;
    const int64_t head = index / j.tiles, n = j.tiles - 1 - index % j.tiles;
    const int64_t each = ba_ceil_div(j.split_rows, size);
    const tile_place place = j.splits ? tile_place{n / j.splits / each, n / j.splits % each}
                                      : find_tile(p, p.queries, p.group, size, n);
    row_tile tile(p, safe_sequence(p, place.sequence), head, place.tile * size, size);
    const bool decoded = is_decoded(p, tile.seq.q_len);
    if (j.splits) tile.rows = tile.real = decoded ? tile.real : 0;
    plan_walk(p, walk, tile, j.splits ? (int)(n % j.splits) : 0, j.splits > 0);
    if (decoded && !j.splits) walk.keys[BA_SINK_PART] = walk.keys[BA_MAIN_PART] = {0, 0};
}

template <int32_t T, int WIDTH> TILE_KERNEL(WIDTH) void attend(GPU_ARGUMENT(job) j) {
    using shape = forward_shape<WIDTH>;
    constexpr int M = shape::M, KEYS = shape::KEYS, SLICE = shape::SLICE;
    auto &memory = *(typename shape::memory *)shared_memory();
    const ba_problem &p = j.p;
    const row_tile &tile = memory.walk.tile;
    const uint32_t index = (uint32_t)block_index() / (uint32_t)j.slices;
    const int first_channel = (int)((uint32_t)block_index() % (uint32_t)j.slices) * SLICE;
    if (!thread_index()) plan_forward(j, index, shape::ROWS, memory.walk);
    barrier();
    if (!tile.rows) return;

    const panel<WIDTH> k = {memory.k};
    const panel<SLICE> v = {memory.v};
    resident<M, WIDTH> q;
    q.template load<T>(memory.q, {p.q, j.q_loading, 0, p.dim}, [&](int row) {
        return row < tile.real ? query_row(p.q, tile.seq, tile.at(row)) : nullptr;
    });

    sums out[M][SLICE / 16] = {}, scores[M][KEYS / 16];
    softmax rows[M * SLOTS];
    const auto with_keys = [&] { dot_rows<T>(scores, q, k, p.dim); };
    const auto with_values = [&](int64_t first_key, const sight *sights) {
        UNROLL
        for (int n = 0; n < M * SLOTS; n++) {
            score_row(j, tile, own_row<M>(n), n % SLOTS, first_key, sights[n], scores[n / SLOTS]);
            const float decay = rows[n].weigh(j, scores[n / SLOTS], n % SLOTS);
            scale_row(out[n / SLOTS], n % SLOTS, decay);
            scale_row(scores[n / SLOTS], n % SLOTS, LIFT<T>);
            if (!p.dropout.on) continue;
            const uint64_t kept =
                row_kept_keys(j, tile.seq, tile.at(own_row<M>(n)), first_key, KEYS);
            for_columns(scores[n / SLOTS], n % SLOTS,
                        [&](float &x, int key) { x = kept >> key & 1 ? x : 0; });
        }
        add_weighted<T>(out, scores, v);
    };
    walk_keys<T, KEYS, M>(p, memory.walk, k, {p.k, j.k_loading, 0, p.dim}, v,
                          {p.v, j.v_loading, first_channel, p.v_dim}, with_keys, with_values);

    /* Prefill leaves a decoded sequence's real rows alone, but still clears its padding. */
    const int first_row = !j.splits && is_decoded(p, tile.seq.q_len) ? tile.real : 0;
    const bool leads = !first_channel && !place_in_row();
    UNROLL
    for (int n = 0; n < M * SLOTS; n++) {
        const int row = own_row<M>(n);
        const float max = rows[n].max, sum = row_sum(rows[n].sum);
        if (row < first_row || row >= tile.rows) continue;
        const query own = tile.at(row);
        scale_row(out[n / SLOTS], n % SLOTS, 1 / LIFT<T>);
        if (j.splits) {
            const int split = (int)((j.tiles - 1 - index % j.tiles) % j.splits);
            float *to = partial_at(j, tile.seq.index, tile.head, split,
                                   own.i * p.group + own.head % tile.group);
            if (leads) to[0] = max, to[1] = sum;
            for_channels(out[n / SLOTS], n % SLOTS, first_channel, p.v_dim,
                         [&](float x, int, int e) { to[2 + e] = x; });
        } else {
            const float factor = close_row(j, tile.seq, own, max, sum, leads) * dropout_gain(j);
            store_row<T>(out[n / SLOTS], n % SLOTS, factor, p.out, query_row(p.out, tile.seq, own),
                         first_channel, p.v_dim);
        }
    }
}

/* A block joins the splits of one decoded row, in their order. An empty one adds nothing. */
static GPU_KERNEL(THREADS) void join_splits(GPU_ARGUMENT(job) j) {
    const ba_problem &p = j.p;
    const int64_t row = block_index() % j.split_rows, unit = block_index() / j.split_rows;
    const int64_t b = unit / p.kv_heads, head = unit % p.kv_heads;
    const ba_sequence seq = safe_sequence(p, b);
    if (!is_decoded(p, seq.q_len) || row >= seq.q_len * p.group) return;
    const auto partial = [&](int split) { return partial_at(j, b, head, split, row); };
    float max = -INFINITY, sum = 0;
    for (int split = 0; split < j.splits; split++)
        max = fmaxf(max, partial(split)[0]);
    for (int split = 0; split < j.splits; split++)
        sum = fmaf(partial(split)[1], weight_of(j, partial(split)[0], max), sum);

    const query q = {row / p.group, (int)(head * p.group + row % p.group)};
    const float factor = close_row(j, seq, q, max, sum, !thread_index()) * dropout_gain(j);
    for (int e = thread_index(); e < p.v_dim; e += THREADS) {
        float x = 0;
        for (int split = 0; split < j.splits; split++)
            x = fmaf(partial(split)[2 + e], weight_of(j, partial(split)[0], max), x);
        store_float(query_row(p.out, seq, q) + e * p.out.stride[3], p.out.dtype,
                    fmaf(x, factor, 0));
    }
}

} // namespace ba

#endif
