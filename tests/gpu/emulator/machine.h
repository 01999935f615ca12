/* A GPU's way of running threads, on one host thread, made as unforgiving as its rules allow.
 *
 * Each lane is a fiber. A warp runs as far ahead of the others as the barriers let it, and the
 * order of blocks, warps and lanes changes from launch to launch. Shared memory starts as NaN and
 * ends at an unreadable page. A copy spoils its target at once, and lands only at its wait.
 * Whatever the hardware would fault or hang on aborts. */
#ifndef EMULATOR_MACHINE_H
#define EMULATOR_MACHINE_H

#include <stdint.h>

#include <functional>

#include "hardware.h"

namespace emulator {

void launch(int64_t blocks, int threads, int shared_bytes, const std::function<void()> &kernel);

int thread_index();
int64_t block_index();
char *shared_memory();
void require_shared_chunk(const char *at);

bool barrier_or(bool x);

/* Once all lanes of the warp are here, the instruction runs on every lane's `call`. */
void across_warp(void *call, void (*instruction)(void *const *calls));

void copy_async(char *to, const char *from, bool there);
void wait_for_copies();

/* For tests of the emulator itself: the n-th barrier or wait of every thread is left out. */
struct sabotage {
    int barrier = -1, wait = -1;
};
extern sabotage left_out;

} // namespace emulator

#endif
