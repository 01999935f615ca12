/* The definition in float64. Both functions return false if memory runs out, before writing. */
#ifndef BA_REFERENCE_H
#define BA_REFERENCE_H

#include "core/problem.h"

bool ba_reference_attention(const ba_problem *p);

/* The problem's `out` is the matrix, with `keys` entries on its last axis. */
bool ba_reference_weights(const ba_problem *p, int32_t kind, int64_t keys);

#endif
