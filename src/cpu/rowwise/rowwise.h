/* The CPU back end's calls that work row by row. None allocates. */
#ifndef BA_CPU_ROWWISE_H
#define BA_CPU_ROWWISE_H

#include "core/rowwise.h"
#include "runtime/cpu.h"
#include "runtime/threads.h"

void ba_cpu_append(const ba_append *p, ba_features allowed, const ba_threads *threads);
void ba_cpu_dequantize(const ba_dequantize *p, ba_features allowed, const ba_threads *threads);
void ba_cpu_rotary(const ba_rotary *p, ba_features allowed, const ba_threads *threads);
void ba_cpu_merge(const ba_merge *p, ba_features allowed, const ba_threads *threads);

#endif
