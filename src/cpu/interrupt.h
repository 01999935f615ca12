/* Ends a call early. Worker 0 asks the caller's should_stop, and tells the other workers. */
#ifndef BA_CPU_INTERRUPT_H
#define BA_CPU_INTERRUPT_H

#include <stdatomic.h>

#include "cpu/kernels/kernel.h"
#include "runtime/float_mode.h"

typedef struct ba_interrupt {
    _Atomic bool *stopped;              /* one for the call */
    int32_t (*should_stop)(void *user); /* NULL for the other workers */
    void *user;
    ba_float_mode host_mode;
} ba_interrupt;

/* For use between the steps of a kernel, which `enter` sets up if it is not NULL. The host's code
 * runs in the host's floating-point mode, and may itself use AMX. */
static inline bool ba_is_interrupted(const ba_interrupt *interrupt,
                                     void (*enter)(ba_host_state *)) {
    if (interrupt->should_stop && !*interrupt->stopped) {
        const ba_float_mode mode = ba_swap_float_mode(interrupt->host_mode);
        if (interrupt->should_stop(interrupt->user)) *interrupt->stopped = true;
        ba_swap_float_mode(mode);
        if (enter) enter(&(ba_host_state){{0}});
    }
    return *interrupt->stopped;
}

#endif
