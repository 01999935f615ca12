/* The pipelined loop over a tile's blocks of keys.
 *
 * Each step loads one block from the tensors `a` and `b`, which are K and V in the forward pass,
 * and calls on_a() and then on_b(first_key, visible). One panel is loaded while the other is in
 * use. The caller's resident operands are ready by the first call.
 *
 * `visible` has the range of each of the lane's rows. In the interior of a plain call, where every
 * row sees the whole block, it is a `whole_block`, and the steps run in a loop of their own. */
#ifndef BA_GPU_MAIN_LOOP_H
#define BA_GPU_MAIN_LOOP_H

#include "gpu/kernels/block_iterator.h"

namespace ba {

/* The keys lo <= key < hi that one row sees, counted from the start of the current block. */
struct visible_range {
    int lo, hi;
    GPU_FN bool sees(int key) const { return key >= lo && key < hi; }
    GPU_FN bool sees_all(int keys) const { return lo <= 0 && hi >= keys; }
    GPU_FN visible_range from(int key) const { return {lo - key, hi - key}; }
};

struct whole_block {
    GPU_FN whole_block operator[](int /*row*/) const { return {}; }
    static GPU_FN bool sees(int /*key*/) { return true; }
    static GPU_FN bool sees_all(int /*keys*/) { return true; }
    static GPU_FN whole_block from(int /*key*/) { return {}; }
};

/* A lane's rows, when each of ROW_WARPS warps has M fragments of 16 rows. */
template <int M, int ROW_WARPS = WARPS> struct fragment_rows {
    static constexpr int PER_LANE = M * ROWS_PER_LANE, IN_TILE = ROW_WARPS * M * 16;
    static GPU_FN int first_of_warp() { return warp_index() % ROW_WARPS * M * 16; }
    static GPU_FN int at(int n) {
        return first_of_warp() + n / ROWS_PER_LANE * 16 + fragment_row(n % ROWS_PER_LANE);
    }
};

template <class Rows, int KEYS>
GPU_FN void find_visible_ranges(const ba_problem &p, const block_iterator<KEYS> &iterator, int part,
                                int64_t first_key, visible_range (&visible)[Rows::PER_LANE]) {
    const query_tile &tile = iterator.tile;
    NO_UNROLL
    for (int n = 0; n < Rows::PER_LANE; n++) {
        const ba_range own =
            Rows::at(n) < tile.valid_rows
                ? ba_intersect(iterator.keys[part],
                               visible_keys(p, tile.seq, part, tile.at(Rows::at(n)).i))
                : ba_range{0, 0};
        set_in_registers(visible, n,
                         ba_range_size(own)
                             ? visible_range{(int)(own.lo - first_key),
                                             (int)ba_min(own.hi - first_key, INT32_MAX)}
                             : visible_range{0, 0});
    }
}

/* Whether key_range and the mask let any row of the tile see a key of the block at `first_key`,
 * which is `distance` keys after the one that `visible` counts from. Every thread must call this.
 */
template <class Rows, int KEYS>
GPU_FN bool any_row_sees(const ba_problem &p, const query_tile &tile, int64_t first_key,
                         const visible_range *visible, int distance) {
    bool sees = false;
    UNROLL
    for (int n = 0; n < Rows::PER_LANE; n++) {
        const visible_range own = visible[n].from(distance);
        const int end = own.hi < KEYS ? own.hi : KEYS;
        NO_UNROLL
        for (int key = (own.lo > 0 ? own.lo : 0) + lane_in_row(); !sees && key < end;
             key += LANES_PER_ROW)
            sees = mask_allows(p, tile.seq, tile.at(Rows::at(n)), first_key + key);
    }
    return barrier_or(sees);
}

/* The blocks, counted from `first_key`, that every row sees whole, as it does the block after. Both
 * ends of a row's range grow with its position. */
template <class Rows, int KEYS>
GPU_FN visible_range interior_of(const ba_problem &p, const block_iterator<KEYS> &iterator,
                                 int part, int64_t first_key) {
    const query_tile &tile = iterator.tile;
    if (tile.valid_rows < Rows::IN_TILE) return {0, 0};
    const int64_t first = tile.first_token, last = tile.at(Rows::IN_TILE - 1).i;
    const ba_range all = ba_intersect(ba_band_span(&p.band, &tile.seq, part, first, first + 1),
                                      ba_band_span(&p.band, &tile.seq, part, last, last + 1));
    if (!ba_range_size(all)) return {0, 0};
    return {(int)((all.lo - first_key + KEYS - 1) / KEYS), (int)((all.hi - first_key) / KEYS) - 1};
}

/* One thread per key looks up its addresses. A key outside the range gets NULL and is never read,
 * because it may hold NaN or have no page. */
template <int KEYS>
GPU_FN void find_addresses(const ba_problem &p, block_iterator<KEYS> &iterator, int part,
                           int64_t first_key, int side, const row_source &a, const row_source &b) {
    if (thread_index() >= KEYS) return;
    const query_tile &tile = iterator.tile;
    const int64_t j = first_key + thread_index();
    const bool valid = contains(iterator.keys[part], j);
    const cache_index index = valid ? cache_index_of(p.cache, tile.seq, j) : cache_index{};
    iterator.addresses[side][0][thread_index()] =
        valid ? kv_address(a.view, index, tile.kv_head) : nullptr;
    iterator.addresses[side][1][thread_index()] =
        valid ? kv_address(b.view, index, tile.kv_head) : nullptr;
    if (!a.scale && !b.scale) return;
    iterator.slots[side][thread_index()][0] = (int32_t)index.outer;
    iterator.slots[side][thread_index()][1] = (int32_t)index.inner;
}

template <class Loader, int KEYS>
GPU_FN void start_by_addresses(Loader &loader, const block_iterator<KEYS> &iterator, int side,
                               int tensor, const row_source &from) {
    const auto at = [&](int key) { return iterator.addresses[side][tensor][key]; };
    if (!from.scale || from.method != LOAD_BY_SCALING) return loader.start(from, at);
    loader.dequantize(from, [&](int key) {
        const int32_t *slot = iterator.slots[side][key];
        return scaled_row{at(key),
                          kv_address(*from.scale, {slot[0], slot[1]}, iterator.tile.kv_head)};
    });
}

/* The steps of `count` interior blocks from `first_key` on. The first block of `a` is on its way,
 * and when this returns, so is that of the block after the last. */
template <int KEYS, class LoaderA, class LoaderB, class OnA, class OnB>
GPU_FN void iterate_interior(const ba_problem &p, const query_tile &tile, int64_t first_key,
                             int count, LoaderA &loader_a, const row_source &a, LoaderB loader_b,
                             const row_source &b, OnA on_a, OnB on_b) {
    const auto rows_in = [&](const row_source &from, int64_t j) {
        const char *first =
            kv_address(from.view, cache_index_of(p.cache, tile.seq, j), tile.kv_head);
        return [&from, first](int row) { return first + row * from.view.stride[1]; };
    };
    auto next_a = LoaderA::cursor_at(a, rows_in(a, first_key + KEYS));
    auto next_b = LoaderB::cursor_at(b, rows_in(b, first_key));
    NO_UNROLL
    for (; count > 0; count--) {
        loader_a.finish();
        barrier();
        loader_b.start_by_stride(next_b, LoaderB::ROWS_APART * b.view.stride[1]);
        on_a();
        loader_b.finish();
        barrier();
        loader_a.start_by_stride(next_a, LoaderA::ROWS_APART * a.view.stride[1]);
        on_b(0, whole_block{}); /* nothing in a plain call depends on the position */
    }
}

template <class T, class Rows, bool PLAIN, int KEYS, int A, int B, class OnA, class OnB>
GPU_FN void iterate_blocks(const ba_problem &p, block_iterator<KEYS> &iterator, panel<A> panel_a,
                           const row_source &a, panel<B> panel_b, const row_source &b, OnA on_a,
                           OnB on_b) {
    const query_tile &tile = iterator.tile;
    const bool warp_has_rows = Rows::first_of_warp() < tile.valid_rows;
    const bool skips = !PLAIN && (p.band.key_range.dtype || p.mask.dtype);
    NO_UNROLL
    for (int part = 0; part < BA_PARTS; part++) {
        const ba_range blocks = blocks_of<KEYS>(tile.seq, iterator.keys[part]);
        const int count = (int)ba_range_size(blocks);
        if (!count) continue;
        const int64_t first_key = tile.seq.kv_start + blocks.lo * KEYS;
        const auto key_of = [&](int block) { return first_key + (int64_t)block * KEYS; };
        visible_range visible[Rows::PER_LANE] = {};
        find_visible_ranges<Rows>(p, iterator, part, key_of(-1), visible);

        /* Block -1 is the pipeline's prologue. Running it inside the loop avoids a second copy of
         * the loading code. */
        panel_loader<T, KEYS, A> loader_a(panel_a);
        NO_UNROLL
        for (int block = -1, next, side = 0; block < count; block = next, side ^= 1) {
            panel_loader<T, KEYS, B> loader_b(panel_b);
            if constexpr (PLAIN) {
                const visible_range interior = interior_of<Rows>(p, iterator, part, first_key);
                if (interior.sees(block)) {
                    iterate_interior<KEYS>(p, tile, key_of(block), interior.hi - block, loader_a, a,
                                           loader_b, b, on_a, on_b);
                    block = interior.hi;
                    find_addresses(p, iterator, part, key_of(block), side, a, b);
                    find_visible_ranges<Rows>(p, iterator, part, key_of(block), visible);
                }
            }
            next = block + 1;
            NO_UNROLL
            while (skips && next < count &&
                   !any_row_sees<Rows, KEYS>(p, tile, key_of(next), visible, (next - block) * KEYS))
                next++;

            loader_a.finish();
            barrier();
            if (block >= 0) start_by_addresses(loader_b, iterator, side, 1, b);
            find_addresses(p, iterator, part, key_of(next), side ^ 1, a, b);
            if (block >= 0 && warp_has_rows) on_a();
            loader_b.finish();
            barrier();
            if (next < count) start_by_addresses(loader_a, iterator, side ^ 1, 0, a);
            if (block >= 0 && warp_has_rows) on_b(key_of(block), visible);
            UNROLL
            for (int n = 0; n < Rows::PER_LANE; n++)
                visible[n] = visible[n].from((next - block) * KEYS);
        }
    }
    wait_for_copies();
}

} // namespace ba

#endif
