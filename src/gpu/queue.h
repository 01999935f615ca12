/* Launches, on either runtime. */
#ifndef BA_GPU_QUEUE_H
#define BA_GPU_QUEUE_H

#include <runtime.h>
#include <stdio.h>

#include <type_traits>

namespace ba {

/* One call's use of a device. After a failure it does nothing more, and `finish` reports it. */
class queue {
  public:
    queue(const ba_device *device, bandattn_error *error)
        : stream_((RUNTIME(Stream_t))device->stream), error_(error) {
        int current = 0;
        if (!succeeds(RUNTIME(GetDevice)(&current), "finding a device") || current == device->index)
            return;
        if (succeeds(RUNTIME(SetDevice)(device->index), "choosing device_index"))
            previous_ = current;
    }

    template <class Kernel> bool has_tiles(Kernel *kernel) {
        bool found = false;
        return !status_ &&
               succeeds(find_tiles((const void *)kernel, found), "loading the kernels") && found;
    }

    void *workspace(void *given, size_t bytes) {
        if (given || status_) return given;
        succeeds(RUNTIME(MallocAsync)(&owned_, bytes, stream_), "allocating a workspace");
        return owned_;
    }

    template <class Parameter>
    void launch(void (*kernel)(Parameter), int64_t blocks, int threads, int shared_bytes,
                const std::decay_t<Parameter> &argument) {
        static_assert(sizeof argument <= ARGUMENT_BYTES, "a kernel's argument is too large");
        if (status_ || !blocks) return;
        const void *code = (const void *)kernel;
        void *arguments[] = {(void *)&argument};
        if (succeeds(allow_shared_memory(code, shared_bytes), "asking for shared memory"))
            succeeds(blocks > most_blocks(threads)
                         ? RUNTIME(ErrorInvalidConfiguration)
                         : RUNTIME(LaunchKernel)(code, (unsigned)blocks, (unsigned)threads,
                                                 arguments, (size_t)shared_bytes, stream_),
                     "launching a kernel");
    }

    bandattn_status finish() {
        if (owned_) succeeds(RUNTIME(FreeAsync)(owned_, stream_), "freeing a workspace");
        if (previous_ >= 0) succeeds(RUNTIME(SetDevice)(previous_), "restoring the device");
        return status_;
    }

  private:
    bool succeeds(RUNTIME(Error_t) result, const char *doing) {
        if (result == RUNTIME(Success) || status_) return !status_;
        (void)RUNTIME(GetLastError)(); /* it is ours to report, not the host's to find */
        status_ =
            result == RUNTIME(ErrorMemoryAllocation) ? BANDATTN_NO_MEMORY : BANDATTN_DEVICE_ERROR;
        if (error_)
            (void)snprintf(error_->message, sizeof error_->message, "%s failed in %s: %s",
                           ba_device_name(DEVICE), doing, RUNTIME(GetErrorString)(result));
        return false;
    }

    RUNTIME(Stream_t) stream_;
    bandattn_error *error_;
    bandattn_status status_ = BANDATTN_OK;
    void *owned_ = nullptr;
    int previous_ = -1;
};

} // namespace ba

#endif
