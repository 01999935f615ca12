/* The roofline's ceilings, peak FLOP/s and memory bandwidth, as measured right now. Each call
 * takes some tens of milliseconds. */
#ifndef BENCH_CEILING_H
#define BENCH_CEILING_H

#include "bandattn.h"

double bench_seconds(void);

/* Operations a second of a loop on registers alone, with the product that the named row of the
 * table of kernels uses. */
double bench_compute_ceiling(const char *kernels, int threads);

/* Bytes/s of a streaming read of a buffer far larger than any cache. */
double bench_read_ceiling(int isa, int threads);

#endif
