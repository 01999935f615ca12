/* Dropout's draw. It is a function of the seed and of where a weight lies, so the forward and the
 * backward pass, any kernel and any shard of the keys agree without a stored mask. */
#ifndef BA_CORE_DROPOUT_H
#define BA_CORE_DROPOUT_H

#include <math.h>

#include "core/base.h"

#define BA_DRAW_KEYS 8 /* one run of the generator gives 16 bits to each of so many keys */

typedef struct ba_dropout {
    bool on;
    uint32_t threshold; /* a weight whose draw is under it is dropped */
    uint64_t seed;
    double gain; /* of those that are kept */
} ba_dropout;

BA_INLINE ba_dropout ba_dropout_of(double rate, uint64_t seed) {
    const ba_dropout d = {rate > 0, (uint32_t)round(rate * 65536), seed,
                          rate < 1 ? 1 / (1 - rate) : 0};
    return d;
}

/* Philox4x32-10 (Salmon et al., 2011): its multipliers, and each round's half of the key. */
#define BA_PHILOX_ROUNDS 10
#define BA_PHILOX_0 0xd2511f53U
#define BA_PHILOX_2 0xcd9e8d57U

BA_INLINE uint32_t ba_philox_key(uint64_t seed, uint32_t turn, int half) {
    return (uint32_t)(seed >> 32 * half) + turn * (half ? 0xbb67ae85U : 0x9e3779b9U);
}

/* In place on the four words of a counter. */
BA_INLINE void ba_philox(uint32_t *x, uint64_t seed) {
    for (uint32_t turn = 0; turn < BA_PHILOX_ROUNDS; turn++) {
        const uint64_t a = (uint64_t)x[0] * BA_PHILOX_0, b = (uint64_t)x[2] * BA_PHILOX_2;
        x[0] = (uint32_t)(b >> 32) ^ x[1] ^ ba_philox_key(seed, turn, 0);
        x[1] = (uint32_t)b;
        x[2] = (uint32_t)(a >> 32) ^ x[3] ^ ba_philox_key(seed, turn, 1);
        x[3] = (uint32_t)a;
    }
}

/* The four words that hold the draws of the query at position p, for j and the keys around it. */
BA_INLINE void ba_draw_words(const ba_dropout *d, uint32_t sequence, uint32_t head, uint32_t p,
                             uint32_t j, uint32_t *words) {
    words[0] = j / BA_DRAW_KEYS;
    words[1] = p;
    words[2] = head;
    words[3] = sequence;
    ba_philox(words, d->seed);
}

BA_INLINE uint32_t ba_word_of_key(uint32_t j) { return j % BA_DRAW_KEYS / 2; }

BA_INLINE bool ba_keeps(const ba_dropout *d, uint32_t word, uint32_t j) {
    return (word >> j % 2 * 16 & 0xffff) >= d->threshold;
}

#endif
