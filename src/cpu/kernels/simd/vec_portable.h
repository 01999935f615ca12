/* Four lanes in the compiler's generic vectors, which become the baseline of any architecture. */
#ifndef BA_CPU_VEC_PORTABLE_H
#define BA_CPU_VEC_PORTABLE_H

#define VEC_ISA portable
#define VEC 4
#define STRIP_VECS 2          /* vectors of rows in a strip of the prefill kernel */
#define STRIP_ACCUMULATORS 8  /* the accumulators that it holds in registers */
#define DECODE_ACCUMULATORS 8 /* and those of the decode kernel */

typedef float vec __attribute__((vector_size(16)));
typedef uint32_t vec_bits __attribute__((vector_size(16)));
typedef uint16_t vec_halves __attribute__((vector_size(8)));

INLINE vec vec_splat(float x) { return (vec){x, x, x, x}; }

INLINE vec vec_load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void vec_store(void *p, vec v) { memcpy(p, &v, sizeof v); }

INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_sub(vec a, vec b) { return a - b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }
INLINE vec vec_div(vec a, vec b) { return a / b; }
INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

INLINE vec vec_if_less(vec a, vec b, vec x, vec y) {
    const vec_bits less = (vec_bits)(a < b);
    return (vec)((less & (vec_bits)x) | (~less & (vec_bits)y));
}

INLINE vec vec_max(vec a, vec b) { return vec_if_less(b, a, a, b); }
INLINE vec vec_min(vec a, vec b) { return vec_if_less(a, b, a, b); }
INLINE vec vec_abs(vec x) { return (vec)((vec_bits)x & 0x7fffffff); }
INLINE vec vec_shift_to_exponent(vec x) { return (vec)((vec_bits)x << 23); }

INLINE vec vec_xor(vec a, vec b) { return (vec)((vec_bits)a ^ (vec_bits)b); }

INLINE void vec_multiply_wide(vec x, uint32_t by, vec *high, vec *low) {
    vec_bits upper = (vec_bits)x;
    UNROLL
    for (int i = 0; i < VEC; i++)
        upper[i] = (uint32_t)((uint64_t)upper[i] * by >> 32);
    *high = (vec)upper;
    *low = (vec)((vec_bits)x * by);
}

INLINE float vec_reduce_add(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE float vec_reduce_max(vec v) {
    v = vec_max(v, (vec){v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE void vec_transpose(vec *v) {
    const vec a = v[0], b = v[1], c = v[2], d = v[3];
    UNROLL
    for (int i = 0; i < VEC; i++)
        v[i] = (vec){a[i], b[i], c[i], d[i]};
}

INLINE void vec_sum4(float *to, vec a, vec b, vec c, vec d) {
    vec v[] = {a, b, c, d};
    vec_transpose(v);
    vec_store(to, (v[0] + v[2]) + (v[1] + v[3]));
}

INLINE vec_bits vec_widen(const void *p) {
    vec_halves halves;
    memcpy(&halves, p, sizeof halves);
    return __builtin_convertvector(halves, vec_bits);
}

INLINE vec vec_load_bf16(const void *p) { return (vec)(vec_widen(p) << 16); }

/* From the low 16 bits of each lane. */
INLINE vec vec_of_f16(vec_bits h) {
    const vec moved = (vec)(((h & 0x7fff) << 13) + ((127 - 15) << 23));
    const vec tiny = vec_splat(0x1p-14f), huge = vec_splat(0x1p16f);
    const vec subnormal = moved + moved - tiny, special = (vec)((vec_bits)moved | 0x7f800000);
    const vec size = vec_if_less(moved, tiny, subnormal, vec_if_less(moved, huge, moved, special));
    return (vec)((vec_bits)size | (h & 0x8000) << 16);
}

INLINE vec vec_load_f16(const void *p) { return vec_of_f16(vec_widen(p)); }

INLINE vec vec_load_bool(const void *p) {
    const uint8_t *b = p;
    return (vec)((vec_bits)((vec_bits){b[0], b[1], b[2], b[3]} == 0) << 23);
}

typedef int32_t vec_codes __attribute__((vector_size(16))); /* with their signs extended */

INLINE vec_codes vec_load_codes(const void *p) {
    const int8_t *b = p;
    return (vec_codes){b[0], b[1], b[2], b[3]};
}

INLINE vec vec_splat_f16(uint16_t h) { return vec_splat(ba_from_f16(h)); }
INLINE vec vec_of_i8(vec_codes c) { return __builtin_convertvector(c, vec); }
INLINE vec vec_of_e5m2(vec_codes c) { return vec_of_f16((vec_bits)c << 8); }

/* As in vec_avx2.h. */
INLINE vec vec_of_e4m3(vec_codes c) {
    const vec_bits moved = (vec_bits)c << 7;
    return vec_of_f16(moved ^ ((moved + 0x80) & 0x4000));
}

INLINE vec vec_of_nibbles(vec_codes c, bool high, vec scale) {
    return vec_of_i8((c >> 4 * high & 15) - 8) * scale;
}

INLINE vec vec_of_entries(vec_codes c, bool high, const int8_t *table) {
    const vec_codes n = c >> 4 * high & 15;
    return vec_of_i8((vec_codes){table[n[0]], table[n[1]], table[n[2]], table[n[3]]});
}

INLINE vec vec_where_bits(uint32_t bits, vec x) {
    return (vec)((vec_bits)(((vec_bits){1, 2, 4, 8} & bits) != 0) & (vec_bits)x);
}

INLINE void vec_store_f16(void *p, vec v) {
    for (int i = 0; i < VEC; i++)
        ((uint16_t *)p)[i] = ba_to_f16(v[i]);
}

INLINE void vec_store_bf16(void *p, vec v) {
    for (int i = 0; i < VEC; i++)
        ((uint16_t *)p)[i] = ba_to_bf16(v[i]);
}

#endif
