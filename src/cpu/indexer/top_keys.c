#include "cpu/indexer/top_keys.h"

#include "core/dtype.h"

/* Any NaN is the best, so that it is not lost in silence. Adding 0 makes -0 and +0 a tie. */
static uint32_t rank_of(float score) {
    const uint32_t bits = ba_bits_of_float(score + 0.0f);
    return score != score ? UINT32_MAX : bits ^ (-(bits >> 31) | 0x80000000);
}

ba_top_keys ba_no_keys(ba_candidate *room, int64_t top) {
    return (ba_top_keys){room, 0, top, rank_of(-INFINITY)};
}

/* Finds the rank of the last key that fits, a byte at a time. Returns how many keys of just that
 * rank fit. */
static int64_t find_last_rank(const ba_top_keys *list, uint32_t *rank) {
    int64_t room = list->top;
    uint32_t known = 0;
    *rank = 0;
    for (int shift = 24; shift >= 0; known |= 255U << shift, shift -= 8) {
        uint32_t counts[256] = {0}, byte = 255;
        for (const ba_candidate *c = list->kept; c < list->kept + list->count; c++)
            counts[c->rank >> shift & 255] += (c->rank & known) == *rank;
        for (; counts[byte] < room; byte--)
            room -= counts[byte];
        *rank |= byte << shift;
    }
    return room;
}

void ba_keep_top(ba_top_keys *list) {
    if (list->count <= list->top) return;
    uint32_t last;
    int64_t ties = find_last_rank(list, &last);
    ba_candidate *to = list->kept;
    for (const ba_candidate *c = to, *end = c + list->count; c < end; c++) {
        const uint32_t rank = c->rank;
        *to = *c;
        to += rank == last ? ties-- > 0 : rank > last;
    }
    list->count = list->top;
    list->to_beat = last;
}

static void make_room(ba_top_keys *list) {
    if (list->count > 2 * list->top) ba_keep_top(list);
}

void ba_offer_scores(ba_top_keys *list, const float *scores, int64_t first, int count) {
    ba_candidate *to = list->kept + list->count;
    const uint32_t to_beat = list->to_beat;
    for (int n = 0; n < count; n++) {
        const uint32_t rank = rank_of(scores[n]);
        *to = (ba_candidate){rank, (uint32_t)(first + n)};
        to += rank > to_beat;
    }
    list->count = to - list->kept;
    make_room(list);
}

void ba_offer_candidates(ba_top_keys *list, const ba_candidate *candidates, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        list->kept[list->count] = candidates[n];
        list->count += candidates[n].rank > list->to_beat;
        make_room(list);
    }
}
