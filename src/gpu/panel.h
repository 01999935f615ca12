/* How 16-bit operands lie in shared memory. */
#ifndef BA_GPU_PANEL_H
#define BA_GPU_PANEL_H

#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define GPU_FN __device__ __forceinline__
#else
#define GPU_FN inline
#endif

namespace ba {

/* Eight numbers: what a lane copies at once, and its share of an operand. */
struct alignas(16) chunk {
    uint32_t pairs[4];
};

/* Rows of WIDTH numbers. The chunks of each row are permuted, so that a column of them meets no
 * bank twice. */
template <int WIDTH> struct panel {
    static_assert(WIDTH % 64 == 0, "the permutation needs whole runs of 8 chunks");
    chunk *memory;
    GPU_FN char *at(int row, int n) const {
        return (char *)memory + (row * WIDTH * 2 + (n ^ (row & 7)) * 16);
    }

    /* From a corner at whole runs on. Offsets known here fold into the instructions. */
    GPU_FN panel from(int row, int channel) const { return {memory + (row * WIDTH + channel) / 8}; }
};

} // namespace ba

#endif
