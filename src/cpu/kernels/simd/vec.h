/* The thin layer under the vector kernels. Each instruction set's header defines:
 *
 *   VEC_ISA                   its name
 *   vec, VEC                  VEC lanes of f32
 *   vec_max(a, b), vec_min    NaN if b is; if only a is, NaN or b
 *   vec_if_less(a, b, x, y)   a < b ? x : y
 *   vec_shift_to_exponent(x)  the bits of x, shifted left by 23; or vec_exp2 itself
 *   vec_multiply_wide         the two halves of the product of each lane's bits with a number
 *   vec_sum4(to, a, b, c, d)  the sums of the lanes of a, b, c and d, stored as four floats
 *   vec_transpose(v)          of VEC vectors, in place
 *   vec_codes                 VEC bytes of a quantised cache, which vec_of_i8 and its like widen
 *   vec_of_e4m3               a 256th of each number, which is what moving it into an f16 gives
 *   vec_of_nibbles(c, h, d)   d * (nibble - 8), for the low nibbles or with h the high ones
 *   vec_of_entries(c, h, t)   the same nibbles' entries in a table of 16 signed bytes
 *   vec_where_bits(bits, x)   x in the lanes whose bit is set, and else 0
 *   loads, stores and arithmetic that their names explain, and the register tiles of the
 *   micro-kernels, which vec_portable.h explains. A kernel may define STRIP_VECS first.
 */
#ifndef BA_CPU_VEC_H
#define BA_CPU_VEC_H

#include "core/dtype.h"

/* Builds that only test the kernels' logic define BA_COMPACT, and compile many times as fast. */
#ifdef BA_COMPACT
#define INLINE static inline __attribute__((unused))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(BA_VEC_AVX512)
#include "cpu/kernels/simd/vec_avx512.h"
#elif defined(BA_VEC_AVX2)
#include "cpu/kernels/simd/vec_avx2.h"
#elif defined(BA_VEC_NEON)
#include "cpu/kernels/simd/vec_neon.h"
#else
#include "cpu/kernels/simd/vec_portable.h"
#endif

/* first, first + 1, ... */
INLINE vec vec_count_from(float first) {
    static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_add(vec_splat(first), vec_load(lanes));
}

#endif
