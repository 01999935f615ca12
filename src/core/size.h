/* Arithmetic on sizes that saturates. Axes go to 2^31 - 1, so a product of three can pass 2^64. */
#ifndef BA_CORE_SIZE_H
#define BA_CORE_SIZE_H

#include "core/base.h"

/* More elements or bytes than a machine can address. The API refuses a size that reaches it. */
#define BA_TOO_LARGE (INT64_C(1) << 56)

/* For a, b >= 0. */
BA_INLINE int64_t ba_size_product(int64_t a, int64_t b) {
    return b && a > BA_TOO_LARGE / b ? BA_TOO_LARGE : a * b;
}

BA_INLINE int64_t ba_size_sum(int64_t a, int64_t b) { return ba_min(a + b, BA_TOO_LARGE); }

#endif
