/* The integer kernel's view of int8 and of each block format in core/format_table.h: a channel is
 * d * code + offset, where the codes are signed bytes around 0. */
#ifndef BA_CPU_FORMAT_CODES_H
#define BA_CPU_FORMAT_CODES_H

#include "core/kv_format.h"
#include "cpu/kernels/simd/quads.h"

#define INTEGER_FORMATS(X) X(i8, BANDATTN_I8, ) BA_BLOCK_FORMATS(X)

INLINE block_codes five_bit_codes(const char *bits_at) {
    uint32_t bits;
    memcpy(&bits, bits_at, sizeof bits);
    return minus(with_fifth_bits(load_nibbles(bits_at + sizeof bits), bits), 16);
}

INLINE block_codes codes_of_i8(const char *block) { return load_bytes(block); }
INLINE block_codes codes_of_q8_0(const char *block) { return load_bytes(block + BA_AFTER_SCALE); }

INLINE block_codes codes_of_q4_0(const char *block) {
    return minus(load_nibbles(block + BA_AFTER_SCALE), 8);
}

INLINE block_codes codes_of_q4_1(const char *block) {
    return minus(load_nibbles(block + BA_AFTER_MINIMUM), 8);
}

INLINE block_codes codes_of_q5_0(const char *block) {
    return five_bit_codes(block + BA_AFTER_SCALE);
}
INLINE block_codes codes_of_q5_1(const char *block) {
    return five_bit_codes(block + BA_AFTER_MINIMUM);
}

INLINE block_codes codes_of_iq4_nl(const char *block) {
    static const int8_t values[] = {BA_IQ4_NL_VALUES};
    return looked_up(load_nibbles(block + BA_AFTER_SCALE), values);
}

INLINE block_codes codes_of(const char *block, int32_t format) {
#define CODES_CASE(name, id, ...) \
    case id: return codes_of_##name(block);
    switch (format) {
        INTEGER_FORMATS(CODES_CASE)
    default: __builtin_unreachable(); /* dispatch.c has checked it */
    }
#undef CODES_CASE
}

/* The largest magnitude of a code. */
INLINE float code_peak(int32_t format) {
    if (format == BANDATTN_Q4_0 || format == BANDATTN_Q4_1) return 8;
    return format == BANDATTN_Q5_0 || format == BANDATTN_Q5_1 ? 16 : 128;
}

/* Such a block has an f16 minimum after its d, and its offset is that plus d * code_peak. */
INLINE bool has_minimum(int32_t format) {
    return format == BANDATTN_Q4_1 || format == BANDATTN_Q5_1;
}

#endif
