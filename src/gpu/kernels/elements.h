/* Scalar loads and stores of any element type, and reductions of floats across lanes.
 *
 * The API refuses unknown types. Should one get here, it is never taken for a known one: it loads
 * as NaN, and nothing is stored. */
#ifndef BA_GPU_ELEMENTS_H
#define BA_GPU_ELEMENTS_H

#include <fragment.h>

#include "gpu/params.h"

namespace ba {

constexpr int THREADS = WARPS * LANES;

GPU_FN float from_16_bits(uint16_t half, int32_t dtype) {
    const float as_f16 = from_f16(half), as_bf16 = ba_from_bf16(half);
    return dtype == BANDATTN_F16 ? as_f16 : as_bf16;
}

/* A bool loads as the bias that it stands for: 0 keeps a key and -inf hides it. */
GPU_FN float load_float(const char *at, int32_t dtype) {
    if (dtype == BANDATTN_F32) return *(const float *)at;
    if (dtype == BANDATTN_BOOL) return *at ? 0 : -INFINITY;
    return is_16_bit(dtype) ? from_16_bits(*(const uint16_t *)at, dtype) : NAN;
}

GPU_FN void store_float(char *at, int32_t dtype, float x) {
    if (dtype == BANDATTN_F32)
        *(float *)at = x;
    else if (is_16_bit(dtype))
        *(uint16_t *)at = dtype == BANDATTN_F16 ? to_f16(x) : ba_to_bf16(x);
}

/* An LSE is f32 or f64. */
GPU_FN double load_lse(const char *at, int32_t dtype) {
    return dtype == BANDATTN_F64 ? *(const double *)at : *(const float *)at;
}

GPU_FN void store_lse(char *at, int32_t dtype, double lse) {
    if (dtype == BANDATTN_F64)
        *(double *)at = lse;
    else
        *(float *)at = (float)lse;
}

/* Loads channel e of the vector at `row`, which lies in the tensor t. */
GPU_FN float load_channel(const ba_view &t, const char *row, int e) {
    return load_float(row + e * t.stride[3], t.dtype);
}

/* Loads up to N of the count > 0 channels from e on, and clears the rest of x. All loads of a type
 * are issued before the first is needed, and none is behind a branch of its own. */
template <int N>
GPU_FN void load_channels(const ba_view &t, const char *row, int e, int count, float (&x)[N]) {
    const auto load_each = [&](auto load) {
        const char *at = row + e * t.stride[3];
        UNROLL
        for (int i = 0; i < N; i++) {
            const float loaded = load(at);
            x[i] = i < count ? loaded : 0;
            at += i + 1 < count ? t.stride[3] : 0; /* it stays on the row's last channel */
        }
    };
    if (t.dtype == BANDATTN_F32)
        load_each([](const char *at) { return *(const float *)at; });
    else if (is_16_bit(t.dtype))
        load_each([&](const char *at) { return from_16_bits(*(const uint16_t *)at, t.dtype); });
    else
        load_each([](const char *) { return NAN; });
}

/* A row of a tensor that may be an int8 or fp8 cache, and then the row of its scales. */
struct scaled_row {
    const char *at, *scale_at;
};

/* Channel e before its scale. The loaders of the other formats stay out of the kernel. */
GPU_FN float load_code(const ba_view &t, const char *row, int e) {
#define LOAD_CODE(name, id, bytes, largest_code) \
    if ((largest_code) != 0 && t.dtype == (id)) return ba_load_##name(row, t.stride[3], e);
    BA_ELEMENT_FORMATS(LOAD_CODE)
#undef LOAD_CODE
    return NAN;
}

GPU_FN float load_channel(const ba_view &t, const ba_view &scale, scaled_row row, int e) {
    if (!row.scale_at) return load_channel(t, row.at, e);
    return load_code(t, row.at, e) * load_channel(scale, row.scale_at, e);
}

/* The dot product of x and y over the channels begin, begin + stride, and so on below `end`. */
GPU_FN float dot_product(const ba_view &a, const char *x, const ba_view &b, const char *y, int end,
                         int begin = 0, int stride = 1) {
    float acc = 0;
    for (int e = begin; e < end; e += stride)
        acc = fmaf(load_channel(a, x, e), load_channel(b, y, e), acc);
    return acc;
}

/* array[n], where n is no constant. Plain indexing would move the array out of registers. */
template <class T, int N> GPU_FN T get_in_registers(const T (&array)[N], int n) {
    T found = array[0];
    UNROLL
    for (int i = 1; i < N; i++)
        if (i == n) found = array[i];
    return found;
}

template <class T, int N> GPU_FN void set_in_registers(T (&array)[N], int n, const T &x) {
    UNROLL
    for (int i = 0; i < N; i++)
        array[i] = i == n ? T(x) : T(array[i]); /* with an `if`, hipcc uses scratch */
}

/* Reduces over the lanes of the warp. Every lane gets the same result. */
template <class Op> GPU_FN uint32_t reduce_warp(uint32_t x, Op op) {
    UNROLL
    for (int lanes = 1; lanes < LANES; lanes *= 2)
        x = op(x, shuffle_xor(x, lanes));
    return x;
}

struct add_floats {
    GPU_FN uint32_t operator()(uint32_t a, uint32_t b) const {
        return ba_bits_of_float(ba_float_of_bits(a) + ba_float_of_bits(b));
    }
};

struct max_floats {
    GPU_FN uint32_t operator()(uint32_t a, uint32_t b) const {
        return ba_bits_of_float(fmaxf(ba_float_of_bits(a), ba_float_of_bits(b)));
    }
};

GPU_FN float reduce_row_sum(float x) {
    return ba_float_of_bits(reduce_row(ba_bits_of_float(x), add_floats()));
}
GPU_FN float reduce_row_max(float x) {
    return ba_float_of_bits(reduce_row(ba_bits_of_float(x), max_floats()));
}
GPU_FN float reduce_warp_sum(float x) {
    return ba_float_of_bits(reduce_warp(ba_bits_of_float(x), add_floats()));
}
GPU_FN float reduce_warp_max(float x) {
    return ba_float_of_bits(reduce_warp(ba_bits_of_float(x), max_floats()));
}

} // namespace ba

#endif
