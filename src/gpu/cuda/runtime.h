/* Launches on the CUDA runtime. It is linked statically and finds the driver at its first call, so
 * the library loads on a machine without one. */
#ifndef BA_GPU_RUNTIME_H
#define BA_GPU_RUNTIME_H

#include <cuda_runtime.h>
#include <stdio.h>

#include "gpu/gpu.h"

namespace ba {

/* One call's use of a device. After a failure it does nothing more, and `finish` reports it. */
class queue {
  public:
    queue(const ba_device *device, bandattn_error *error)
        : stream_((cudaStream_t)device->stream), error_(error) {
        int current = 0;
        if (!succeeds(cudaGetDevice(&current), "finding a device") || current == device->index)
            return;
        if (succeeds(cudaSetDevice(device->index), "choosing device_index")) previous_ = current;
    }

    /* Whether the code that this device runs for a kernel has the tensor cores' instructions. */
    template <class Kernel> bool has_tiles(Kernel kernel) {
        cudaFuncAttributes attributes;
        return !status_ &&
               succeeds(cudaFuncGetAttributes(&attributes, kernel), "loading the kernels") &&
               attributes.ptxVersion >= 80;
    }

    void *workspace(void *given, size_t bytes) {
        if (given || status_) return given;
        succeeds(cudaMallocAsync(&owned_, bytes, stream_), "allocating a workspace");
        return owned_;
    }

    template <class Argument>
    void launch(void (*kernel)(Argument), int64_t blocks, int threads, int shared_bytes,
                const Argument &argument) {
        if (status_ || !blocks) return;
        if (shared_bytes > 48 << 10 &&
            !succeeds(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           shared_bytes),
                      "asking for shared memory"))
            return;
        void *arguments[] = {(void *)&argument};
        succeeds(blocks > INT32_MAX
                     ? cudaErrorInvalidConfiguration
                     : cudaLaunchKernel((const void *)kernel, (unsigned)blocks, (unsigned)threads,
                                        arguments, (size_t)shared_bytes, stream_),
                 "launching a kernel");
    }

    bandattn_status finish() {
        if (owned_) succeeds(cudaFreeAsync(owned_, stream_), "freeing a workspace");
        if (previous_ >= 0) succeeds(cudaSetDevice(previous_), "restoring the device");
        return status_;
    }

  private:
    bool succeeds(cudaError_t result, const char *doing) {
        if (result == cudaSuccess || status_) return !status_;
        (void)cudaGetLastError(); /* it is ours to report, not the host's to find */
        status_ = result == cudaErrorMemoryAllocation ? BANDATTN_NO_MEMORY : BANDATTN_DEVICE_ERROR;
        if (error_)
            (void)snprintf(error_->message, sizeof error_->message, "CUDA failed in %s: %s", doing,
                           cudaGetErrorString(result));
        return false;
    }

    cudaStream_t stream_;
    bandattn_error *error_;
    bandattn_status status_ = BANDATTN_OK;
    void *owned_ = nullptr;
    int previous_ = -1;
};

} // namespace ba

#endif
