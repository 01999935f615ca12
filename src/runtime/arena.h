/* Divides a workspace into arrays that start on cache lines. With a NULL base the same code only
 * measures the workspace, so size and layout cannot disagree. The size saturates at BA_TOO_LARGE.
 */
#ifndef BA_RUNTIME_ARENA_H
#define BA_RUNTIME_ARENA_H

#include "core/size.h"

#define BA_LINE 64

typedef struct ba_arena {
    char *base;
    size_t used;
} ba_arena;

/* Starts at the first aligned byte, so `memory` needs BA_LINE bytes more than the arrays. */
static inline ba_arena ba_arena_on(void *memory) {
    return (ba_arena){(char *)memory + (-(uintptr_t)memory & (BA_LINE - 1)), 0};
}

/* For memory that is aligned already, as a kernel's scratch is. */
static inline ba_arena ba_arena_at(void *aligned) {
    if (!aligned) __builtin_unreachable(); /* Only an arena that measures has no base. */
    return (ba_arena){aligned, 0};
}

static inline void *ba_take(ba_arena *arena, int64_t count, size_t size) {
    void *array = arena->base ? arena->base + arena->used : NULL;
    const int64_t bytes = ba_round_up(ba_size_product(count, (int64_t)size), BA_LINE);
    arena->used = (size_t)ba_size_sum((int64_t)arena->used, bytes);
    return array;
}

#endif
