/* The CUDA runtime. It is linked statically and finds the driver at its first call, so the library
 * loads on a machine without one. */
#ifndef BA_GPU_RUNTIME_H
#define BA_GPU_RUNTIME_H

#include <cuda_runtime.h>

#include "gpu/gpu.h"

#define RUNTIME(name) cuda##name

namespace ba {

constexpr int32_t DEVICE = BANDATTN_CUDA;
constexpr size_t ARGUMENT_BYTES = 32764;

inline int64_t most_blocks(int /*threads*/) { return INT32_MAX; }

/* Whether the code that this device runs for a kernel has the tensor cores' instructions. */
inline cudaError_t find_tiles(const void *kernel, bool &found) {
    cudaFuncAttributes attributes = {};
    const cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
    found = attributes.ptxVersion >= 80;
    return result;
}

inline cudaError_t allow_shared_memory(const void *kernel, int bytes) {
    if (bytes <= 48 << 10) return cudaSuccess;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

} // namespace ba

#endif
