/* Software prefetch, paced between the calls of a micro-kernel. The hardware does not prefetch rows
 * that lie a page apart, and it drops most requests that come in a burst. */
#ifndef BA_CPU_PREFETCH_H
#define BA_CPU_PREFETCH_H

#include "cpu/kernels/common/rows.h"

typedef struct prefetcher {
    const ba_prefetch_list *list, *end;
    int row;
    int rate, due; /* in 256ths of a row */
} prefetcher;

/* Spreads the rows of BA_PREFETCH_LISTS lists evenly over `calls` calls of prefetch_some. */
INLINE prefetcher prefetcher_of(const ba_prefetch_list *lists, int calls) {
    int rows = 0;
    for (int i = 0; i < BA_PREFETCH_LISTS; i++)
        rows += lists[i].rows;
    return (prefetcher){lists, lists + BA_PREFETCH_LISTS, 0, rows * 256 / max_int(calls, 1) + 1, 0};
}

/* Each head of a prefill step prefetches the next head's keys and values, whose lists go in `room`.
 * The last prefetches the step's own lists. */
INLINE prefetcher prefetcher_on_head(const ba_tile *tile, const ba_step *step, int head, int calls,
                                     ba_prefetch_list *room) {
    if (head + 1 == tile->heads) return prefetcher_of(step->prefetch, calls);
    const ba_rows k = rows_of_head(&step->k, head + 1), v = rows_of_head(&step->v, head + 1);
    room[BA_OUTPUTS] = room[BA_NEXT_QUERIES] = (ba_prefetch_list){0};
    room[BA_NEXT_KEYS] = ba_prefetch_list_of(&k, step->begin, step->end, tile->dim);
    room[BA_NEXT_VALUES] = ba_prefetch_list_of(&v, step->begin, step->end, tile->v_dim);
    return prefetcher_of(room, calls);
}

INLINE void prefetch_some(prefetcher *p) {
    for (p->due += p->rate; p->due >= 256 && p->list != p->end;) {
        if (p->row < p->list->rows) {
            prefetch_bytes(p->list->at[p->row++] + p->list->offset, p->list->bytes);
            p->due -= 256;
        } else {
            p->list++;
            p->row = 0;
        }
    }
}

#endif
