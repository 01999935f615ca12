/* src/gpu/hip/instructions.h in software, as gfx90a runs them. The layouts are those of AMD's
 * matrix instruction calculator. */
#ifndef EMULATED_INSTRUCTIONS_H
#define EMULATED_INSTRUCTIONS_H

#include "dialect.h"

namespace ba {

constexpr bool FLUSHES_SUBNORMALS = true;

template <int32_t T> void mfma_16x16x16(float *d, const uint32_t *a, const uint32_t *b);

/* It is only ever given a wave's number, which its lanes share. */
inline int uniform(int x) { return x; }

inline uint32_t permute(uint32_t high, uint32_t low, uint32_t choice) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    const auto byte = [&](int n) {
        return (uint32_t)(uint8_t)(bytes >> 8 * (choice >> 8 * n & 7));
    };
    return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}

inline chunk load_global(const char *from) { return *(const chunk *)from; }

} // namespace ba

#endif
