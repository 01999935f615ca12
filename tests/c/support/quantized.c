#include "support/quantized.h"

#include "support/generate.h"
#include "support/plain.h"

bool has_minimum(int32_t format) { return format == Q4_1 || format == Q5_1; }
static bool has_fifth_bits(int32_t format) { return format == Q5_0 || format == Q5_1; }

static int block_bytes(int32_t format) {
    return format == Q8_0 ? 34 : 18 + 2 * has_minimum(format) + 4 * has_fifth_bits(format);
}

int largest_block_code(int32_t format) {
    if (format == Q8_0 || format == IQ4_NL) return 127;
    return has_minimum(format)      ? (has_fifth_bits(format) ? 31 : 15)
           : has_fifth_bits(format) ? 16
                                    : 8;
}

int32_t generate_quantized_kind(int64_t dim) {
    return (int32_t)(dim % 32 || test_on_gpu || ONE_IN(3)
                         ? PICK(I8, E4M3, E5M2)
                         : PICK(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL));
}

quantized new_quantized(int32_t kind, int rank, const int64_t *shape) {
    const int32_t format = kind >= Q8_0 ? kind : 0;
    int64_t stored[4];
    memcpy(stored, shape, sizeof *shape * (size_t)rank);
    if (format) stored[rank - 1] = shape[rank - 1] / 32 * block_bytes(format);
    return (quantized){.codes = new_tensor(format ? U8 : kind, generate_layout(), rank, stored),
                       .format = format};
}

quantized appended(const bandattn_tensor *floats, int32_t kind) {
    quantized q = new_quantized(kind, 4, floats->shape);
    if (!q.format)
        q.scale = TENSOR(F32, PLAIN, floats->shape[0], floats->shape[1], floats->shape[2], 1);
    const bandattn_append_args a = {sizeof a,
                                    .k_cache = q.codes,
                                    .k = *floats,
                                    .at = bandattn_all(0),
                                    .k_format = q.format,
                                    .k_scale = q.scale,
                                    .compute_k_scale = !q.format};
    bandattn_error error = {""};
    CHECK(!bandattn_append(test_context, &a, &error), "refused: %s", error.message);
    return q;
}

bandattn_tensor generate_scale(int rank, const int64_t *shape, double size) {
    int64_t own[4];
    for (int axis = 0; axis < rank; axis++)
        own[axis] = ONE_IN(axis == rank - 1 ? 2 : 4) ? 1 : shape[axis];
    const int dropped = ONE_IN(2) ? 0 : (int)random_int(0, rank);
    const bandattn_tensor scale = new_tensor(ONE_IN(3) ? generate_float_type() : F32,
                                             generate_layout(), rank - dropped, own + dropped);
    for (int64_t n = count_of(&scale) - 1; n >= 0; n--)
        put(&scale, n, size * exp(0.3 * random_normal()) * (ONE_IN(10) ? -1 : 1));
    return scale;
}

uint8_t *byte_at(const bandattn_tensor *t, int64_t n) { return address_of(t, n); }

double number_of_code(int32_t dtype, uint8_t code) {
    if (dtype == I8) return code < 128 ? code : code - 256;
    const int bits = dtype == E4M3 ? 3 : 2, bias = dtype == E4M3 ? 7 : 15;
    const int exponent = (code & 0x7f) >> bits, fraction = code & ((1 << bits) - 1);
    double size = exponent ? ldexp(fraction + (1 << bits), exponent - bias - bits)
                           : ldexp(fraction, 1 - bias - bits);
    if (dtype == E4M3 && (code & 0x7f) == 0x7f) size = NAN;
    if (dtype == E5M2 && exponent == 31) size = fraction ? NAN : INFINITY;
    return code & 0x80 ? -size : size;
}

double scale_of(const bandattn_tensor *scale, int rank, const int64_t *shape, int64_t n) {
    int64_t index[4];
    for (int axis = rank - 1; axis >= 0; n /= shape[axis--])
        index[axis] = n % shape[axis];
    return get(scale, broadcast_index(scale, rank, index));
}

static double f16_at(const bandattn_tensor *t, int64_t n) {
    return ba_from_f16((uint16_t)(*byte_at(t, n) + 256 * *byte_at(t, n + 1)));
}

static double number_in_blocks(const quantized *q, int64_t n) {
    static const int iq4_nl[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
    const int64_t block = n / 32 * block_bytes(q->format), end = block + block_bytes(q->format),
                  e = n % 32;
    const double d = f16_at(&q->codes, block);
    if (q->format == Q8_0) return d * number_of_code(I8, *byte_at(&q->codes, block + 2 + e));
    const int both = *byte_at(&q->codes, end - 16 + e % 16);
    int code = e < 16 ? both % 16 : both / 16;
    if (has_fifth_bits(q->format))
        code += 16 * (*byte_at(&q->codes, end - 20 + e / 8) >> e % 8 & 1);
    if (has_minimum(q->format)) return (float)(d * code + f16_at(&q->codes, block + 2));
    return d * (q->format == IQ4_NL ? iq4_nl[code] : code - largest_block_code(q->format));
}

bandattn_tensor decoded(const quantized *q, int32_t dtype) {
    const int rank = q->codes.rank;
    int64_t shape[4];
    memcpy(shape, q->codes.shape, sizeof shape);
    if (q->format) shape[rank - 1] = shape[rank - 1] / block_bytes(q->format) * 32;
    const bandattn_tensor t = new_tensor(dtype, PLAIN, rank, shape);
    for (int64_t n = count_of(&t) - 1; n >= 0; n--)
        put(&t, n,
            q->format ? number_in_blocks(q, n)
                      : number_of_code(q->codes.dtype, *byte_at(&q->codes, n)) *
                            scale_of(&q->scale, rank, shape, n));
    return t;
}
