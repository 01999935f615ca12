/* Rows that a kernel fetches a few at a time between its products. Left to the hardware, rows that
 * lie a page apart arrive one miss after another; asked for in a burst, most are dropped. */
#ifndef BA_CPU_PREFETCH_H
#define BA_CPU_PREFETCH_H

#include "cpu/kernels/rows.h"

typedef struct prefetcher {
    const ba_ahead *list, *end;
    int row;
    int rate, due; /* in 256ths of a row */
} prefetcher;

/* Spreads the rows of BA_AHEAD_LISTS lists evenly over `turns` calls of prefetch_turn. */
INLINE prefetcher prefetcher_of(const ba_ahead *lists, int turns) {
    int rows = 0;
    for (int i = 0; i < BA_AHEAD_LISTS; i++)
        rows += lists[i].rows;
    return (prefetcher){lists, lists + BA_AHEAD_LISTS, 0, rows * 256 / max_int(turns, 1) + 1, 0};
}

INLINE void prefetch_turn(prefetcher *p) {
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
