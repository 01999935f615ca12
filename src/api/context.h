#ifndef BA_API_CONTEXT_H
#define BA_API_CONTEXT_H

#include "api/error.h"
#include "gpu/gpu.h"
#include "runtime/cpu.h"
#include "runtime/threads.h"

struct bandattn_context {
    ba_threads threads;
    ba_features features; /* those that `max_isa` allows, whether or not the CPU has them */
    ba_device device;
};

/* The settings for one call: NULL becomes the default context, and the thread count is final. */
bandattn_status ba_resolve_context(const bandattn_context *given, bandattn_context *context,
                                   bandattn_error *error);

#endif
