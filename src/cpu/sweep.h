/* Shares the items of a row-by-row call evenly among threads, in the kernels' floating-point mode.
 */
#ifndef BA_CPU_SWEEP_H
#define BA_CPU_SWEEP_H

#include "core/band.h"
#include "cpu/kernels/kernel.h"
#include "runtime/threads.h"

typedef void (*ba_sweep_body)(const void *problem, const ba_converter *convert, ba_range items);

/* `elements` is the size of the whole job, which decides how many threads it is worth. */
void ba_sweep(ba_sweep_body body, const void *problem, int64_t items, double elements, int max_isa,
              const ba_threads *threads);

#endif
