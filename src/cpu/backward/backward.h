/* The CPU back end's backward pass. */
#ifndef BA_CPU_BACKWARD_H
#define BA_CPU_BACKWARD_H

#include "core/gradients.h"
#include "runtime/cpu.h"
#include "runtime/threads.h"

/* Reads only the problem's sizes and `compute`. */
size_t ba_backward_workspace(const ba_problem *p, ba_features allowed, int32_t threads);

/* Returns false if it was interrupted. */
bool ba_backward(const ba_problem *p, const ba_gradients *g, ba_features allowed,
                 const ba_threads *threads, void *workspace);

#endif
