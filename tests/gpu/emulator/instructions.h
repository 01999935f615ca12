/* Software versions of the instructions in src/gpu/cuda/instructions.h, after the layouts in the
 * PTX ISA. This directory comes first on the include path, so the kernels and the tile layer
 * compile unchanged for the host. */
#ifndef EMULATED_INSTRUCTIONS_H
#define EMULATED_INSTRUCTIONS_H

#include "core/dtype.h"
#include "machine.h"

#define GPU_FN inline
#define GPU_KERNEL(threads) __attribute__((unused))
#define GPU_ARGUMENT(type) const type &
#define UNROLL
#define ROLLED

namespace ba {

using emulator::barrier_or, emulator::block_index, emulator::copy_async, emulator::shared_memory;
using emulator::thread_index, emulator::wait_for_copies;

inline void barrier() { barrier_or(false); }

inline void warp_barrier() {
    emulator::across_warp(nullptr, [](void *const *) {});
}

uint32_t shuffle_xor(uint32_t x, int lanes);
template <int32_t T> void mma_m16n8k16(float *c, const uint32_t *a, const uint32_t *b);
template <bool TRANSPOSED> void ldmatrix_x4(uint32_t *r, const char *row);

template <int32_t T> uint32_t round_pair(float low, float high) {
    const auto round = T == BANDATTN_F16 ? ba_to_f16 : ba_to_bf16;
    return (uint32_t)round(high) << 16 | round(low);
}

inline float from_f16(uint16_t h) { return ba_from_f16(h); }
inline uint16_t to_f16(float x) { return ba_to_f16(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

} // namespace ba

#endif
