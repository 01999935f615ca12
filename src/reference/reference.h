/* The definition in float64. Each function returns false if memory runs out, before writing. */
#ifndef BA_REFERENCE_H
#define BA_REFERENCE_H

#include "core/gradients.h"

bool ba_reference_attention(const ba_problem *p);

/* The problem's `out` is the matrix, with `keys` entries on its last axis. */
bool ba_reference_weights(const ba_problem *p, int32_t kind, int64_t keys);

bool ba_reference_backward(const ba_problem *p, const ba_gradients *g);

#endif
