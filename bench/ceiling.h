/* What the hardware can do right now. Each call takes some tens of milliseconds. */
#ifndef BENCH_CEILING_H
#define BENCH_CEILING_H

#include "bandattn.h"

double bench_seconds(void);

/* FLOP/s of a loop on registers alone: bf16 tiles for BANDATTN_ISA_AMX, and else f32 FMA. */
double bench_compute_ceiling(int isa, int threads);

/* Bytes/s of a streaming read of a buffer far larger than any cache. */
double bench_read_ceiling(int isa, int threads);

#endif
