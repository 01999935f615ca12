/* Lets a real GPU reach the tests' tensors where they are, between their unreadable pages. */
#include <cuda_runtime_api.h>

#include "support/check.h"
#include "support/tensors.h"

void share_with_device(void *memory, size_t bytes, bool shares) {
    if (!bytes) return;
    const cudaError_t result = shares ? cudaHostRegister(memory, bytes, cudaHostRegisterMapped)
                                      : cudaHostUnregister(memory);
    CHECK(result == cudaSuccess, "the GPU cannot map a tensor: %s", cudaGetErrorString(result));
}
