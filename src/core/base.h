/* Small things that every layer uses. Headers in core/ hold only inline functions on plain data,
 * so that GPU code can include them. */
#ifndef BA_CORE_BASE_H
#define BA_CORE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "bandattn.h"

#ifdef __CUDACC__
#define BA_INLINE static __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define BA_INLINE static inline __attribute__((host, device, always_inline))
#else
#define BA_INLINE static inline
#endif

#ifdef __cplusplus
#define BA_ZEROS \
    {}
#else
#define BA_ZEROS \
    { 0 }
#endif

#define BA_MAX_DIM 1024
#define BA_MAX_POSITION INT64_C(0x7fffffff)

BA_INLINE int64_t ba_min(int64_t a, int64_t b) { return a < b ? a : b; }
BA_INLINE int64_t ba_max(int64_t a, int64_t b) { return a > b ? a : b; }
BA_INLINE int64_t ba_clamp(int64_t x, int64_t lo, int64_t hi) { return ba_min(ba_max(x, lo), hi); }

/* For a >= 0 and b > 0. */
BA_INLINE int64_t ba_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BA_INLINE int64_t ba_round_up(int64_t a, int64_t b) { return ba_ceil_div(a, b) * b; }

#endif
