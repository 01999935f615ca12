#include "cpu/blocks/selection.h"

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

/* Radix sort of numbers under `limit`. Returns the one of the two arrays that has the result. */
static uint32_t *sort(uint32_t *from, uint32_t *to, int64_t count, int64_t limit) {
    for (int shift = 0; (limit - 1) >> shift; shift += DIGIT_BITS) {
        uint32_t next[DIGITS + 1] = {0};
        for (int64_t n = 0; n < count; n++)
            next[(from[n] >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++)
            next[digit] += next[digit - 1];
        for (int64_t n = 0; n < count; n++)
            to[next[(from[n] >> shift) % DIGITS]++] = from[n];
        uint32_t *sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}

ba_selection ba_select(const ba_key_blocks *k, const ba_sequence *seq, int64_t i, int64_t h,
                       uint32_t *room) {
    ba_selection s = {room, 0, k->block_keys};
    if (!k->entries) return s;
    const ba_view list = ba_list_of(k, seq, i, h);
    const int64_t limit = ba_ceil_div(seq->kv_len, k->block_keys);
    int64_t count = 0;
    bool sorted = true;
    for (int64_t n = 0; n < k->entries; n++) {
        const int64_t block = ba_index_at(&list, n, 0, 0);
        if (block < 0 || block >= limit) continue;
        sorted &= !count || room[count - 1] <= block;
        room[count++] = (uint32_t)block;
    }
    const uint32_t *rising = sorted ? room : sort(room, room + k->entries, count, limit);
    for (int64_t n = 0; n < count; n++)
        if (!s.count || rising[n] != room[s.count - 1]) room[s.count++] = rising[n];
    return s;
}

/* How many selected keys lie before position j >= 0. */
static int64_t keys_before(const ba_selection *s, int64_t j) {
    const int64_t block = j / s->block_keys;
    int64_t lo = 0;
    for (int64_t hi = s->count; lo < hi;) {
        const int64_t middle = (lo + hi) / 2;
        if (s->blocks[middle] < block)
            lo = middle + 1;
        else
            hi = middle;
    }
    return lo * s->block_keys + (lo < s->count && s->blocks[lo] == block ? j % s->block_keys : 0);
}

ba_range ba_indices_in(const ba_selection *s, ba_range positions) {
    if (!ba_range_size(positions)) return (ba_range){0, 0};
    return (ba_range){keys_before(s, positions.lo), keys_before(s, positions.hi)};
}

void ba_list_positions(const ba_selection *s, ba_range indices, uint32_t *positions) {
    const uint32_t *block = s->blocks + indices.lo / s->block_keys;
    for (int64_t n = 0, key = indices.lo % s->block_keys; n < indices.hi - indices.lo; n++) {
        positions[n] = (uint32_t)(*block * s->block_keys + key);
        if (++key < s->block_keys) continue;
        key = 0;
        block++;
    }
}
