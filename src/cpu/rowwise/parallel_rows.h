/* A parallel loop for the calls that work row by row. It divides their items evenly among threads,
 * and runs them in the kernels' floating-point mode. */
#ifndef BA_CPU_PARALLEL_ROWS_H
#define BA_CPU_PARALLEL_ROWS_H

#include "core/band.h"
#include "cpu/kernels/kernel.h"
#include "runtime/cpu.h"
#include "runtime/threads.h"

typedef void (*ba_rows_body)(const void *problem, const ba_converter *convert, ba_range items);

/* `elements` is the size of the whole job, which decides how many threads it is worth. */
void ba_parallel_rows(ba_rows_body body, const void *problem, int64_t items, double elements,
                      ba_features allowed, const ba_threads *threads);

#endif
