/* The thin layer under the integer decode kernel, which multiplies 8-bit codes by 16-bit factors. A
 * quad is four codes in a 32-bit lane. Each instruction set's header defines:
 *
 *   block_codes                     the 32 codes of a block, as signed bytes in their order
 *   load_bytes(p), load_nibbles(p)  those of 32 bytes, or of 16 with the low nibbles first
 *   with_fifth_bits(x, bits)        x + 16 where the code's bit is set
 *   minus(x, n), looked_up(x, table)
 *   quads_by_key(x, to, stride)     of VEC blocks: 8 vectors `stride` apart, with a block in each
 * lane quads_by_channel(x, to)         of 4 blocks: 32 / VEC vectors, with a channel in each lane
 *   store_factors(to, x)            rounds VEC floats, of at most FACTOR_PEAK, into VEC / 2 words
 *   in_order_of_keys(x)             the order in which that takes the factors for quads_by_key
 *   quads, load_quads(p)            a vector of them, ready to multiply
 *   lane_sums, no_sums()            an integer for each lane, which floats_of(s) converts
 *   add_products(s, x, factors)     s + each quad of x dotted with the four factors in two words
 *   max_of_magnitudes(a, b)         of two absolute values, and NaN if either is
 *   largest_magnitude(x)            the same of a vector's lanes
 *   QUAD_ROWS                       the rows of a register tile, which is two vectors wide
 */
#ifndef BA_CPU_QUADS_H
#define BA_CPU_QUADS_H

#ifdef BA_VEC_NEON
#include "cpu/kernels/simd/quads_neon.h"
#else
#include "cpu/kernels/simd/quads_x86.h"
#endif

#endif
