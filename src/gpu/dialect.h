/* What CUDA and HIP spell alike. */
#ifndef BA_GPU_DIALECT_H
#define BA_GPU_DIALECT_H

#include "core/dtype.h"
#include "gpu/panel.h"

/* A block has a warp on each SIMD, so `blocks` is both CUDA's count of them and HIP's of waves. */
#define GPU_KERNEL_WITH(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define GPU_KERNEL(threads) __global__ __launch_bounds__(threads)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

namespace ba {

GPU_FN int thread_index() { return (int)threadIdx.x; }
GPU_FN int64_t block_index() { return blockIdx.x; }

GPU_FN char *shared_memory() {
    extern __shared__ __attribute__((aligned(128))) char memory[];
    return memory;
}

GPU_FN void barrier() { __syncthreads(); }
GPU_FN bool barrier_or(bool x) { return __syncthreads_or(x); }

} // namespace ba

#endif
