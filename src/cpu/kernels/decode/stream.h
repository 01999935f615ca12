/* The decode kernel's software prefetch.
 *
 * A step reads its keys and then its values, and the next step does the same. The prefetch runs
 * through those rows in that order, a fixed distance ahead of the arithmetic. So it asks for memory
 * in the order of the addresses, and at an even rate, although the arithmetic goes head by head.
 *
 * It only costs time where the keys are in the CPU's cache. But a model's other layers push them
 * out between calls, and keys in memory take two to three times as long without it. */
#ifndef BA_CPU_STREAM_H
#define BA_CPU_STREAM_H

#include "cpu/kernels/common/rows.h"

/* Twice the bytes that a core keeps in flight, and at most one block. */
enum { PREFETCH_BYTES = 8192, PREFETCH_ROWS = 128 };

enum { OWN_KEYS, OWN_VALUES, NEXT_KEYS, NEXT_VALUES, STREAM_LISTS };

/* Lists the rows of a step and of the next. `bytes` covers all heads of the tile. */
INLINE void list_stream(const ba_tile *tile, const ba_step *step, ba_prefetch_list *lists) {
    lists[OWN_KEYS] = ba_prefetch_list_of(&step->k, step->begin, step->end, tile->dim);
    lists[OWN_VALUES] = ba_prefetch_list_of(&step->v, step->begin,
                                            tile->v_in_k ? step->begin : step->end, tile->v_dim);
    lists[NEXT_KEYS] = step->prefetch[BA_NEXT_KEYS];
    lists[NEXT_VALUES] = step->prefetch[BA_NEXT_VALUES];
    for (int i = 0; i < STREAM_LISTS; i++) {
        const ptrdiff_t other_heads = (tile->heads - 1) * (i % 2 ? step->v : step->k).head_stride;
        lists[i].bytes += (int)ba_clamp(other_heads, 0, 1 << 20);
    }
}

/* A position in one of the lists. At the list's end it stays on the last row. */
typedef struct stream {
    uintptr_t at, end, pace; /* `pace` is the bytes from one prefetch to the next */
    char *const *row, *const *last_row;
    ptrdiff_t offset, bytes;
} stream;

/* How many prefetches a loop needs in an iteration that uses so many channels. */
INLINE int lines_in(int channels, int32_t type) {
    return (ba_row_bytes(type, round_up(channels, ba_format_of(type).channels)) + 63) / 64;
}

INLINE stream empty_stream(void) {
    static char *const nowhere = (char *)&nowhere; /* a valid address */
    return (stream){(uintptr_t)nowhere, UINTPTR_MAX, 0, &nowhere, &nowhere, 0, 0};
}

/* A stream that covers `count` rows of a list, from `row` on, in so many prefetches. */
INLINE stream stream_over(const ba_prefetch_list *l, int row, int count, int prefetches) {
    if (row >= l->rows) return empty_stream();
    const uintptr_t at = (uintptr_t)(l->at[row] + l->offset);
    const int pace = min_int((l->bytes * count - 1) / prefetches + 1, 64);
    /* Rows that lie end to end count as one, since the branch at a row's end is hard to predict. */
    const uintptr_t bytes = (uintptr_t)l->bytes;
    int last = min_int(row + count, l->rows) - 1;
    if ((uintptr_t)(l->at[last] + l->offset) != at + (uintptr_t)(last - row) * bytes) last = row;
    const uintptr_t end = (uintptr_t)(l->at[last] + l->offset) + bytes;
    return (stream){at,        end,     (uintptr_t)pace, l->at + last, l->at + l->rows - 1,
                    l->offset, l->bytes};
}

/* The stream for the work on a bundle of keys that starts at row `first` of a list, and that makes
 * `prefetches` in all. */
INLINE stream stream_for(const ba_prefetch_list *lists, int list, int first, const int bundle_keys,
                         int prefetches) {
    int row = first + bundle_keys;
    while (row < first + PREFETCH_ROWS && (row - first) * lists[list].bytes < PREFETCH_BYTES)
        row += bundle_keys;
    for (; list < STREAM_LISTS && row >= lists[list].rows; list++)
        row = (row - lists[list].rows) / bundle_keys * bundle_keys;
    return list == STREAM_LISTS ? empty_stream()
                                : stream_over(&lists[list], row, bundle_keys, prefetches);
}

INLINE void prefetch_stream(stream *s, const int prefetches) {
    UNROLL
    for (int i = 0; i < prefetches; i++) {
        prefetch_line(s->at);
        s->at += s->pace;
        if (__builtin_expect(s->at >= s->end, 0)) {
            s->row += s->row != s->last_row;
            s->at = (uintptr_t)(*s->row + s->offset);
            s->end = s->at + (uintptr_t)s->bytes;
        }
    }
}

/* Some prefetches of a stream, for a loop that cannot afford a test for the end of a row in each.
 */
typedef struct sweep {
    uintptr_t at, pace;
} sweep;

/* If they do not lie in one row, they are made at once, and the sweep stands still. */
INLINE sweep take_sweep(stream *s, int prefetches) {
    const sweep taken = {s->at, s->pace};
    if (s->at + (uintptr_t)prefetches * s->pace < s->end) {
        s->at += (uintptr_t)prefetches * s->pace;
        return taken;
    }
    for (int i = 0; i < prefetches; i++)
        prefetch_stream(s, 1);
    return (sweep){taken.at, 0};
}

INLINE void prefetch_sweep(sweep *s) {
    prefetch_line(s->at);
    s->at += s->pace;
}

#endif
