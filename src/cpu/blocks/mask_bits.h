/* Reads a dense mask as bits, to tell which keys it hides and which it leaves unchanged. */
#ifndef BA_CPU_MASK_BITS_H
#define BA_CPU_MASK_BITS_H

#include "core/view.h"

#define BA_WORD_BITS 64

/* One bit for each key. */
typedef struct ba_mask_bits {
    uint64_t visible; /* true, or any number but -inf */
    uint64_t neutral; /* true or 0: the score stays as it is */
} ba_mask_bits;

/* The bits begin <= n < end, where 0 <= begin < end <= 64. */
static inline uint64_t ba_bit_range(int64_t begin, int64_t end) {
    return UINT64_MAX >> (BA_WORD_BITS - (end - begin)) << begin;
}

static inline int ba_lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
static inline int ba_end_of_bits(uint64_t bits) { return BA_WORD_BITS - __builtin_clzll(bits); }

/* Whether the `count` elements of a mask's row from `at` on are known to be the same. It may say no
 * for a row that is not contiguous. */
bool ba_mask_is_uniform(const ba_view *mask, const char *at, int64_t count);

/* Reads 1 to 64 elements of a mask's row, from `at` on. */
ba_mask_bits ba_read_mask_bits(const ba_view *mask, const char *at, int count);

/* How many of the `count` elements from `at` on come before the first that keeps its key. */
int64_t ba_hidden_run(const ba_view *mask, const char *at, int64_t count);

#endif
