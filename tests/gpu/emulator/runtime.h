/* src/gpu/cuda/runtime.h on the emulator. Device 0 has tensor cores, and device 1 is older. */
#ifndef EMULATED_RUNTIME_H
#define EMULATED_RUNTIME_H

#include <stdio.h>

#include <vector>

#include "gpu/gpu.h"
#include "machine.h"

namespace ba {

class queue {
  public:
    queue(const ba_device *device, bandattn_error *error) : index_(device->index) {
        if (finish() && error)
            (void)snprintf(error->message, sizeof error->message,
                           "CUDA failed in choosing device_index");
    }

    template <class Kernel> bool has_tiles(Kernel /*kernel*/) const { return index_ == 0; }

    void *workspace(void *given, size_t bytes) {
        if (!given) owned_.assign(bytes, 0xff);
        return given ? given : owned_.data();
    }

    template <class Argument>
    void launch(void (*kernel)(const Argument &), int64_t blocks, int threads, int shared_bytes,
                const Argument &argument) {
        static_assert(sizeof argument < 32764, "a kernel's argument is too large");
        if (blocks) emulator::launch(blocks, threads, shared_bytes, [&] { kernel(argument); });
    }

    bandattn_status finish() const {
        return index_ == 0 || index_ == 1 ? BANDATTN_OK : BANDATTN_DEVICE_ERROR;
    }

  private:
    int32_t index_;
    std::vector<uint8_t> owned_;
};

} // namespace ba

#endif
