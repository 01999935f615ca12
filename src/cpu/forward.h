/* The CPU back end's forward pass. */
#ifndef BA_CPU_FORWARD_H
#define BA_CPU_FORWARD_H

#include "core/problem.h"
#include "runtime/threads.h"

/* Reads only the problem's sizes and `compute`. */
size_t ba_forward_workspace(const ba_problem *p, int max_isa, int32_t threads);

void ba_forward(const ba_problem *p, int max_isa, const ba_threads *threads, void *workspace);

#endif
