/* Decode in f32 over a 16-bit cache, on plain FMAs. As in the MMA kernel, a thread block streams
 * one split of the keys through shared memory, once for up to 16 rows, and merge_splits follows.
 * Each warp takes every fourth row. In Q K^T a lane takes keys, and in P V it takes channels. */
#ifndef BA_GPU_DECODE_F32_H
#define BA_GPU_DECODE_F32_H

#include "gpu/kernels/main_loop.h"
#include "gpu/kernels/split_kv.h"

namespace ba {

struct decode_f32_traits {
    static constexpr int WIDTH = 128, KEYS = 64, ROWS = 16;
    struct rows {
        static constexpr int PER_LANE = ROWS / WARPS;
        static GPU_FN int first_of_warp() { return warp_index(); }
        static GPU_FN int at(int n) { return warp_index() + n * WARPS; }
    };
    struct memory {
        vec8 k[KEYS * WIDTH / 8], v[KEYS * WIDTH / 8];
        float q[ROWS][WIDTH], weights[ROWS][KEYS];
        block_iterator<KEYS> iterator;
    };
    static_assert(sizeof(memory) <= SHARED_BYTES, "too much shared memory");
};

template <class T> GPU_FN float widen(uint32_t pair, int half) {
    return from_16_bits((uint16_t)(pair >> 16 * half), T::DTYPE);
}

/* T is the cache's type. */
template <class T>
GPU_KERNEL(THREADS)
void attention_decode_f32(GPU_ARGUMENT(kernel_params) params) {
    using traits = decode_f32_traits;
    using rows = traits::rows;
    constexpr int WIDTH = traits::WIDTH, KEYS = traits::KEYS, OWN = rows::PER_LANE;
    constexpr int LANE_KEYS = KEYS / LANES, LANE_CHANNELS = WIDTH / LANES;
    auto &memory = *(traits::memory *)shared_memory();
    const ba_problem &p = params.p;
    const query_tile &tile = memory.iterator.tile;
    if (!thread_index()) plan_forward(params, thread_block_index(), traits::ROWS, memory.iterator);
    barrier();
    if (!tile.rows) return;

    NO_UNROLL
    for (int n = thread_index(); n < traits::ROWS * WIDTH; n += THREADS) {
        const int row = n / WIDTH, e = n % WIDTH;
        memory.q[row][e] = row < tile.rows && e < p.dim
                               ? load_channel(p.q, query_row(p.q, tile.seq, tile.at(row)), e)
                               : 0;
    }
    const panel<WIDTH> k = {memory.k}, v = {memory.v};
    const int lane = lane_index(), first_channel = lane * LANE_CHANNELS;
    float scores[OWN][LANE_KEYS], acc_o[OWN][LANE_CHANNELS] = {}, row_max[OWN], row_sum[OWN] = {};
    UNROLL
    for (float &max : row_max)
        max = -INFINITY;
    const auto for_each_row = [&](auto visit) {
        UNROLL
        for (int n = 0; n < OWN; n++)
            if (rows::at(n) < tile.rows) visit(n, rows::at(n));
    };

    const auto on_keys = [&] {
        UNROLL
        for (int i = 0; i < LANE_KEYS; i++) {
            for_each_row([&](int n, int) { scores[n][i] = 0; });
            NO_UNROLL
            for (int e = 0; e < p.dim; e += 8) {
                const vec8 key = *(const vec8 *)k.at(lane + i * LANES, e / 8);
                for_each_row([&](int n, int row) {
                    float dot = 0; /* short sums keep the error near that of a pairwise sum */
                    UNROLL
                    for (int c = 0; c < 8; c++)
                        dot = fmaf(memory.q[row][e + c], widen<T>(key.pairs[c / 2], c % 2), dot);
                    scores[n][i] += dot;
                });
            }
        }
    };
    const auto on_values = [&](int64_t first_key, const visible_range *visible) {
        for_each_row([&](int n, int row) {
            const score_mod mod = score_mod_of(params, tile.seq, tile.at(row), first_key);
            const float old_max = row_max[n];
            UNROLL
            for (int i = 0, key = lane; i < LANE_KEYS; i++, key += LANES) {
                float &x = scores[n][i];
                x = !visible[n].sees(key)    ? -INFINITY
                    : params.modifies_scores ? modify_score(params, mod, x, key)
                                             : x;
                row_max[n] = fmaxf(row_max[n], x);
            }
            row_max[n] = reduce_warp_max(row_max[n]);
            const float rescale = softmax_weight(params, old_max, row_max[n]);
            row_sum[n] *= rescale;
            UNROLL
            for (float &x : acc_o[n])
                x *= rescale;
            UNROLL
            for (int i = 0, key = lane; i < LANE_KEYS; i++, key += LANES) {
                const float weight = softmax_weight(params, scores[n][i], row_max[n]);
                row_sum[n] += weight;
                memory.weights[row][key] =
                    dropout_factor(params, tile.seq, tile.at(row), first_key + key) != 0 ? weight
                                                                                         : 0;
            }
        });
        warp_barrier();
        NO_UNROLL
        for (int key = 0; key < KEYS; key++) {
            const uint32_t *pairs =
                (const uint32_t *)v.at(key, first_channel / 8) + first_channel % 8 / 2;
            for_each_row([&](int n, int row) {
                UNROLL
                for (int c = 0; c < LANE_CHANNELS; c++)
                    acc_o[n][c] =
                        fmaf(memory.weights[row][key], widen<T>(pairs[c / 2], c % 2), acc_o[n][c]);
            });
        }
    };
    iterate_blocks<T, rows, false>(p, memory.iterator, k, {p.k, params.k_load, 0, p.dim}, v,
                                   {p.v, params.v_load, 0, p.v_dim}, on_keys, on_values);

    for_each_row([&](int n, int row) {
        const query own = tile.at(row);
        float *to =
            partial_at(params, tile.seq.index, tile.kv_head, split_of(params, thread_block_index()),
                       own.i * p.group + own.head % tile.group);
        const float sum = reduce_warp_sum(row_sum[n]);
        if (!lane) to[0] = row_max[n], to[1] = sum;
        UNROLL
        for (int c = 0; c < LANE_CHANNELS; c++)
            if (first_channel + c < p.v_dim) to[2 + first_channel + c] = acc_o[n][c];
    });
}

} // namespace ba

#endif
