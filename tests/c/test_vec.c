/* One instruction set's vector header by itself, and the scalar number formats under it. */
#include "cpu/kernels/common/softmax.h"
#include "support/check.h"

static float first_lane(vec v) {
    float lanes[VEC];
    vec_store(lanes, v);
    return lanes[0];
}

static double decoded(uint16_t h, int fraction_bits, int bias) {
    const int exponent = (h & 0x7fff) >> fraction_bits, fraction = h & ((1 << fraction_bits) - 1);
    double size = ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                        max_int(exponent, 1) - bias - fraction_bits);
    if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
    return h & 0x8000 ? -size : size;
}

static uint16_t stored(float x, int32_t dtype) {
    uint16_t lanes[2 * VEC], scalar; /* the compiler also sees the path for f32 */
    vec_store_as(lanes, dtype, vec_splat(x));
    ba_store_real(&scalar, dtype, x);
    CHECK(isnan(x) || lanes[VEC - 1] == scalar, "vector and scalar round %a differently", x);
    return lanes[VEC - 1];
}

static void check_format(int32_t dtype, int fraction_bits, int bias) {
    for (int n = 0; n < 65536; n++) {
        const uint16_t h = (uint16_t)n, next = (uint16_t)(n + 1);
        uint16_t lanes[2 * VEC] = {h};
        const double x = decoded(h, fraction_bits, bias), y = decoded(next, fraction_bits, bias);
        const float loaded = first_lane(vec_load_as(lanes, dtype));
        CHECK(isnan(x) ? isnan(loaded) && isnan(ba_load_real(&h, dtype))
                       : loaded == x && ba_load_real(&h, dtype) == x,
              "%04x loads as %a", n, loaded);
        if (isnan(x)) continue;
        CHECK(stored((float)x, dtype) == h, "%04x does not round-trip", n);
        if (isinf(x)) continue;
        const double above = isinf(y) ? copysign(ldexp(1, bias + 1), x) : y;
        const float middle = (float)((x + above) / 2);
        CHECK(stored(middle, dtype) == (n % 2 ? next : h) &&
                  stored(nextafterf(middle, (float)x), dtype) == h &&
                  stored(nextafterf(middle, (float)y), dtype) == next,
              "wrong rounding after %04x", n);
    }
    CHECK(isnan(decoded(stored(ba_float_of_bits(0x7fffffff), dtype), fraction_bits, bias)) &&
              isnan(decoded(stored(ba_float_of_bits(0x7f800001), dtype), fraction_bits, bias)),
          "a NaN was lost");
}

static void every_16_bit_number(void) {
    check_format(BANDATTN_F16, 10, 15);
    check_format(BANDATTN_BF16, 7, 127);
}

static void moves_across_lanes(void) {
    float square[VEC][VEC], sums[4];
    vec v[VEC];
    for (int i = 0; i < VEC; i++)
        v[i] = vec_count_from((float)(100 * i));
    vec_sum4(sums, v[0], v[1], v[2], v[3]);
    for (int i = 0; i < 4; i++) {
        const int sum = 100 * i * VEC + VEC * (VEC - 1) / 2;
        CHECK(sums[i] == (float)sum && vec_reduce_add(v[i]) == sums[i], "sum %d is %g", i, sums[i]);
    }
    vec_transpose(v);
    for (int i = 0; i < VEC; i++) {
        vec_store(square[i], v[i]);
        for (int j = 0; j < VEC; j++)
            CHECK(square[i][j] == (float)(100 * j + i), "lane %d of vector %d", j, i);
        square[i][i] = 1e6f;
        CHECK(vec_reduce_max(vec_load(square[i])) == 1e6f, "the maximum in lane %d", i);
    }
}

static void exp2_and_tanh(void) {
    for (int n = 0; n <= 200000; n++) {
        const float x = (float)n * (-125.0f / 200000), z = (float)n * (9.0f / 200000) + 1e-9f;
        const double power = first_lane(vec_exp2(vec_splat(x)));
        const double ratio = first_lane(vec_tanh_ratio(vec_splat(z)));
        CHECK(fabs(power / exp2((double)x) - 1) <= 2.4e-7, "2^%g is %g", x, power);
        CHECK(fabs(ratio * z / tanh((double)z) - 1) <= 4e-7, "tanh %g is %g", z, ratio * z);
    }
    CHECK(first_lane(vec_exp2(vec_splat(0))) == 1 &&
              first_lane(vec_exp2(vec_splat(-INFINITY))) == 0 &&
              isnan(first_lane(vec_exp2(vec_splat(NAN)))),
          "a special value of 2^x is wrong");
}

static void an_unknown_type_is_taken_for_no_other(void) {
    enum { UNKNOWN = 99 };
    double memory[VEC] = {0};
    CHECK(ba_dtype_size(UNKNOWN) == 0, "it has a size");
    CHECK(isnan(ba_load_real(memory, UNKNOWN)) && isnan(first_lane(vec_load_as(memory, UNKNOWN))),
          "it loads as a number");
    ba_store_real(memory, UNKNOWN, 1);
    vec_store_as(memory, UNKNOWN, vec_splat(1));
    CHECK(memory[0] == 0, "it is stored");
}

int test_vec(void);
int test_vec(void) {
    const test tests[] = {TEST(every_16_bit_number), TEST(moves_across_lanes), TEST(exp2_and_tanh),
                          TEST(an_unknown_type_is_taken_for_no_other)};
    return run_once(tests, COUNT(tests));
}
