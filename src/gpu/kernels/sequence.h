/* Finds a thread block's sequence, and the addresses of its queries and keys.
 *
 * The host has not checked the lengths and block tables. Bad ones give a meaningless result, but
 * never an address outside a tensor. */
#ifndef BA_GPU_SEQUENCE_H
#define BA_GPU_SEQUENCE_H

#include "gpu/kernels/elements.h"

namespace ba {

/* Sequence b, with every offset and length clamped to what its tensors hold. */
GPU_FN ba_sequence clamped_sequence(const ba_problem &p, int64_t b) {
    const int64_t positions = BA_MAX_POSITION + 1;
    ba_sequence s = ba_backward_sequence(&p, b);
    s.q_first = ba_clamp(s.q_first, 0, p.queries.size);
    s.q_size = ba_clamp(s.q_size, 0, p.queries.size - s.q_first);
    s.q_len = ba_clamp(s.q_len, 0, s.q_size);
    s.q_offset = ba_clamp(s.q_offset, -positions, positions);
    s.kv_first = ba_clamp(s.kv_first, 0, p.cache.slots.size);
    s.kv_size = ba_clamp(s.kv_size, 0, p.cache.slots.size - s.kv_first);
    s.kv_origin = ba_clamp(s.kv_origin, 0, positions);
    s.kv_start = ba_clamp(s.kv_start, 0, positions);
    int64_t keys = p.cache.ring && s.kv_size ? positions : s.kv_size;
    if (p.mask.stride[3]) keys = ba_min(keys, p.mask_keys);
    if (p.cache.table.dtype && !p.cache.pages) keys = 0;
    s.kv_len = ba_clamp(s.kv_len, 0, ba_min(s.kv_origin + keys, positions));
    return s;
}

/* Binary search for the last n < count that passes a test which is true up to some n and false
 * after it. Returns 0 if none passes. test(0) is never called. */
template <class Test> GPU_FN int64_t find_last(int64_t count, Test test) {
    int64_t last = 0;
    while (count - last > 1) {
        const int64_t middle = (last + count) / 2;
        if (test(middle))
            last = middle;
        else
            count = middle;
    }
    return last;
}

/* A sequence, and a tile within it. */
struct tile_index {
    int64_t sequence, tile;
};

/* A grid has under 2^31 thread blocks, so its indices and counts need only a 32-bit division. */
struct index_division {
    int64_t quotient, remainder;
};

GPU_FN index_division divide_index(int64_t index, int64_t count) {
    return {(uint32_t)index / (uint32_t)count, (uint32_t)index % (uint32_t)count};
}

/* Finds the tile with a given index among those that count_tiles counted. That count is an upper
 * bound, so the tile may lie past the end of its sequence. */
GPU_FN tile_index find_tile(const ba_problem &p, const ba_tokens &axis, int64_t per_token,
                            int tile_size, int64_t index) {
    if (!axis.starts.dtype) {
        const auto [sequence, tile] =
            divide_index(index, ba_ceil_div(axis.size * per_token, tile_size));
        return {sequence, tile};
    }
    const auto first_tile = [&](int64_t b) {
        return ba_clamp(ba_index_at(&axis.starts, b, 0, 0), 0, axis.size) * per_token / tile_size +
               b;
    };
    const int64_t b = find_last(p.batch + 1, [&](int64_t n) { return first_tile(n) <= index; });
    return {b, ba_max(index - first_tile(b), 0)};
}

/* A slot of the KV cache as the first two indices of k and v: (sequence, slot), or if the cache is
 * paged, (page, slot in the page). */
struct cache_index {
    int64_t outer, inner;
};

GPU_FN cache_index cache_index_of(const ba_cache &cache, const ba_sequence &seq, int64_t j) {
    const uint32_t slot =
        cache.ring ? (uint32_t)j % (uint32_t)seq.kv_size : (uint32_t)(j - seq.kv_origin);
    if (!cache.table.dtype) return {seq.index, seq.kv_first + slot};
    const uint32_t size = (uint32_t)cache.page_size;
    return {ba_clamp(ba_index_at(&cache.table, seq.index, slot / size, 0), 0, cache.pages - 1),
            slot % size};
}

GPU_FN char *kv_address(const ba_view &t, cache_index index, int64_t head) {
    return ba_at(&t, index.outer, index.inner, head, 0);
}

GPU_FN scaled_row cache_row(const ba_view &t, const ba_view &scale, cache_index index,
                            int64_t head) {
    return {kv_address(t, index, head), scale.dtype ? kv_address(scale, index, head) : nullptr};
}

/* A row: query token i of a sequence, on one query head. */
struct query {
    int64_t i;
    int head;
};

GPU_FN char *query_row(const ba_view &t, const ba_sequence &seq, query q) {
    return ba_at(&t, seq.index, seq.q_first + q.i, q.head, 0);
}

GPU_FN char *lse_at(const ba_view &t, const ba_sequence &seq, query q) {
    return ba_at(&t, seq.index, q.head, seq.q_first + q.i, 0);
}

/* The row's LSE or its gradient. A tensor that is absent gives 0. */
GPU_FN double lse_of(const ba_view &t, const ba_sequence &seq, query q) {
    return t.dtype ? load_lse(lse_at(t, seq, q), t.dtype) : 0;
}

/* The keys that query i sees in one part of the band. A padding query sees none. */
GPU_FN ba_range visible_keys(const ba_problem &p, const ba_sequence &seq, int part, int64_t i) {
    return i < seq.q_len ? ba_band_keys(&p.band, &seq, part, i) : ba_range{0, 0};
}

/* Whether the dense mask, if there is one, lets the row see the key at position j. */
GPU_FN bool mask_allows(const ba_problem &p, const ba_sequence &seq, query q, int64_t j) {
    return !p.mask.dtype ||
           load_float(ba_mask_at(&p.mask, &seq, q.i, q.head, j), p.mask.dtype) != -INFINITY;
}

GPU_FN bool contains(ba_range keys, int64_t j) { return j >= keys.lo && j < keys.hi; }

/* Without sink tokens the sink part is empty, and loops over the parts skip it. */
GPU_FN int first_part(const ba_problem &p) {
    return p.band.sink_tokens ? BA_SINK_PART : BA_MAIN_PART;
}

/* A range that covers the queries which see any of `keys` in one part of the band. Both ends of a
 * query's visible range grow with its position, so two binary searches find it. */
GPU_FN ba_range queries_seeing(const ba_problem &p, const ba_sequence &seq, int part,
                               ba_range keys) {
    const auto span = [&](int64_t i) { return ba_band_span(&p.band, &seq, part, i, i + 1); };
    if (!seq.q_len ||
        !ba_range_size(ba_intersect(keys, ba_band_span(&p.band, &seq, part, 0, seq.q_len))))
        return {0, 0};
    return {find_last(seq.q_len, [&](int64_t i) { return span(i - 1).hi <= keys.lo; }),
            find_last(seq.q_len, [&](int64_t i) { return span(i).lo < keys.hi; }) + 1};
}

} // namespace ba

#endif
