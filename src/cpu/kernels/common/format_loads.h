/* The vector loader of each format in core/format_table.h.
 *
 * A loader widens the next n channels, at most VEC, from channel e of a block on. In a block format
 * e is a multiple of VEC and n is VEC. In the others e counts the elements after the given one, and
 * n is under VEC only with VEC_LOADS_PARTS. Formats that take a scale load as multiples of
 * code_unit. */
#ifndef BA_CPU_FORMAT_LOADS_H
#define BA_CPU_FORMAT_LOADS_H

#include "cpu/kernels/common/rows.h"

INLINE vec vec_load_block_f32(const char *block, size_t e, int n) {
    return load_elements(block + 4 * e, 4, BANDATTN_F32, n);
}

INLINE vec vec_load_block_f16(const char *block, size_t e, int n) {
    return load_elements(block + 2 * e, 2, BANDATTN_F16, n);
}

INLINE vec vec_load_block_bf16(const char *block, size_t e, int n) {
    return load_elements(block + 2 * e, 2, BANDATTN_BF16, n);
}

INLINE vec_codes load_codes(const char *at, int n) {
#ifdef VEC_LOADS_PARTS
    if (n < VEC) return vec_load_some_codes(at, n);
#endif
    (void)n;
    return vec_load_codes(at);
}

INLINE vec vec_load_block_i8(const char *block, size_t e, int n) {
    return vec_of_i8(load_codes(block + e, n));
}

INLINE vec vec_load_block_e4m3(const char *block, size_t e, int n) {
    return vec_of_e4m3(load_codes(block + e, n));
}

INLINE vec vec_load_block_e5m2(const char *block, size_t e, int n) {
    return vec_of_e5m2(load_codes(block + e, n));
}

INLINE float code_unit(int32_t format) { return format == BANDATTN_F8_E4M3 ? 0x1p8f : 1; }

INLINE vec splat_f16_at(const char *at) {
    uint16_t half;
    memcpy(&half, at, sizeof half);
    return vec_splat_f16(half);
}

INLINE vec vec_load_block_q8_0(const char *block, size_t e, int n) {
    (void)n;
    return vec_mul(vec_of_i8(vec_load_codes(block + BA_AFTER_SCALE + e)), splat_f16_at(block));
}

INLINE vec vec_load_block_q4_0(const char *block, size_t e, int n) {
    (void)n;
    return vec_of_nibbles(vec_load_codes(block + BA_AFTER_SCALE + e % 16), e >= 16,
                          splat_f16_at(block));
}

/* The codes of a format with 4 or 5 bits, less 8. */
INLINE vec load_small_codes(const char *codes, size_t e, int bits) {
    const char *nibbles = codes + (bits == 5 ? BA_FIFTH_BITS_BYTES : 0);
    const vec low = vec_of_nibbles(vec_load_codes(nibbles + e % 16), e >= 16, vec_splat(1));
    if (bits == 4) return low;
    uint32_t fifths;
    memcpy(&fifths, codes, sizeof fifths);
    return vec_add(low, vec_where_bits(fifths >> e, vec_splat(16)));
}

INLINE vec load_above_minimum(const char *block, size_t e, int bits) {
    return vec_fma(vec_add(load_small_codes(block + BA_AFTER_MINIMUM, e, bits), vec_splat(8)),
                   splat_f16_at(block), splat_f16_at(block + BA_AFTER_SCALE));
}

INLINE vec vec_load_block_q4_1(const char *block, size_t e, int n) {
    (void)n;
    return load_above_minimum(block, e, 4);
}

INLINE vec vec_load_block_q5_1(const char *block, size_t e, int n) {
    (void)n;
    return load_above_minimum(block, e, 5);
}

INLINE vec vec_load_block_q5_0(const char *block, size_t e, int n) {
    (void)n;
    return vec_mul(vec_sub(load_small_codes(block + BA_AFTER_SCALE, e, 5), vec_splat(8)),
                   splat_f16_at(block));
}

INLINE vec vec_load_block_iq4_nl(const char *block, size_t e, int n) {
    static const int8_t values[] = {BA_IQ4_NL_VALUES};
    (void)n;
    return vec_mul(vec_of_entries(vec_load_codes(block + BA_AFTER_SCALE + e % 16), e >= 16, values),
                   splat_f16_at(block));
}

/* Each call inlines every loader before the compiler drops all but one, so keep the calls few. */
INLINE vec vec_load_block(const char *block, size_t e, int n, int32_t format) {
#define LOAD_CASE(name, id, ...) \
    case id: return vec_load_block_##name(block, e, n);
    switch (format) {
        BA_KV_FORMATS(LOAD_CASE)
    default: return vec_splat(NAN); /* the API has refused it */
    }
#undef LOAD_CASE
}

#endif
