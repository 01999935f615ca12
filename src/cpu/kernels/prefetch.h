/* Rows that a kernel fetches a few at a time between its products. Left to the hardware, rows that
 * lie a page apart arrive one miss after another; asked for in a burst, most are dropped. */
#ifndef BA_CPU_PREFETCH_H
#define BA_CPU_PREFETCH_H

#include "cpu/kernels/rows.h"

typedef struct prefetcher {
    const ba_ahead *list;
    int row, rate, due; /* the last two count rows in 256ths */
} prefetcher;

/* Spreads the rows of both lists evenly over `turns` calls of prefetch_turn. */
INLINE prefetcher prefetcher_of(const ba_ahead *list, int turns) {
    return (prefetcher){list, 0, max_int(list[0].rows, list[1].rows) * 256 / turns + 1, 0};
}

INLINE void prefetch_turn(prefetcher *p) {
    for (p->due += p->rate; p->due >= 256; p->due -= 256, p->row++) {
        UNROLL
        for (int i = 0; i < 2; i++)
            if (p->row < p->list[i].rows)
                prefetch_bytes(p->list[i].at[p->row] + p->list[i].offset, p->list[i].bytes);
    }
}

/* What a step reads after head `head`: the next head's rows, or at last the caller's lists. */
INLINE const ba_ahead *ahead_of_head(const ba_tile *tile, const ba_step *step, int head,
                                     ba_ahead *room) {
    if (head + 1 == tile->heads) return step->ahead;
    for (int i = 0; i < 2; i++) {
        const ba_rows *rows = i ? &step->v : &step->k;
        room[i] = ba_ahead_of(rows, step->first, step->last, i ? tile->v_dim : tile->dim);
        room[i].offset += (head + 1) * rows->head_step;
    }
    return room;
}

#endif
