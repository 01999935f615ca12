/* Writing a quantised cache with append, and reading it back with dequantize. */
#include <fenv.h>

#include "support/generate.h"
#include "support/plain.h"
#include "support/quantized.h"

static const int32_t CODE_TYPES[] = {I8, E4M3, E5M2};

static double largest_code(int32_t dtype) {
    return dtype == I8 ? 127 : dtype == E4M3 ? 448 : 57344;
}

/* By a search of all finite codes. A tie goes to the even one. */
static double nearest_code(int32_t dtype, double x) {
    double best = 0;
    x = fmin(fmax(x, -1e6), 1e6);
    for (int code = 0; code < 256; code++) {
        const double y = number_of_code(dtype, (uint8_t)code);
        if (fabs(y - x) < fabs(best - x) || (fabs(y - x) == fabs(best - x) && code % 2 == 0))
            best = y;
    }
    return best;
}

static bandattn_append_args append_of(const quantized *cache, const bandattn_tensor *k) {
    return (bandattn_append_args){
        sizeof(bandattn_append_args), .k_cache = cache->codes,   .k = *k,
        .at = bandattn_all(0),        .k_format = cache->format, .k_scale = cache->scale};
}

static void run_append(const bandattn_append_args *a) {
    bandattn_error error = {""};
    CHECK(!bandattn_append(test_context, a, &error), "refused: %s", error.message);
}

static void check_dequantize(const quantized *q, int32_t dtype) {
    const bandattn_tensor in_f32 = decoded(q, F32);
    const bandattn_dequantize_args a = {
        sizeof a, q->format, q->codes, q->scale,
        new_tensor(dtype, generate_layout(), in_f32.rank, in_f32.shape)};
    bandattn_error error = {""};
    CHECK(!bandattn_dequantize(test_context, &a, &error), "refused: %s", error.message);
    for (int64_t n = count_of(&in_f32) - 1; n >= 0; n--) {
        const double got = get(&a.out, n), wanted = rounded(get(&in_f32, n), dtype);
        if (!CHECK(got == wanted || (isnan(got) && isnan(wanted)),
                   "element %" PRId64 " is %g, not %g", n, got, wanted))
            return;
    }
    CHECK(surroundings_untouched(&a.out), "bytes around out were written");
}

static void every_code_is_read(void) {
    for (int n = 0; n < COUNT(CODE_TYPES); n++) {
        for (layout how = PLAIN; how < LAYOUTS; how++) {
            const quantized q = {TENSOR(CODE_TYPES[n], how, 256), LIST(F32, 1), 0};
            for (int code = 0; code < 256; code++)
                *byte_at(&q.codes, code) = (uint8_t)code;
            check_dequantize(&q, F32);
        }
    }
}

static void any_cache_is_read(void) {
    for (int seed = 0; seed < trials(100); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t shape[] = {PICK(1, 2), random_int(0, 5), PICK(1, 3),
                                 PICK(1, 7, 32, 50, 96, 1024)};
        const int rank = (int)random_int(1, 4);
        quantized q = new_quantized(generate_quantized_kind(shape[3]), rank, shape + 4 - rank);
        if (!q.format) q.scale = generate_scale(rank, shape + 4 - rank, 0.1);
        for (int64_t n = count_of(&q.codes) - 1; n >= 0; n--)
            *byte_at(&q.codes, n) = (uint8_t)random_int(0, 255);
        check_dequantize(&q, generate_float_type());
    }
}

/* Each code, each midpoint between two, and the floats on either side of that. */
static void codes_round_to_nearest_even_and_saturate(void) {
    for (int n = 0; n < COUNT(CODE_TYPES); n++) {
        const int32_t dtype = CODE_TYPES[n];
        const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 257, 1, 4);
        for (int64_t code = 0; code < 256; code++) {
            const double x = number_of_code(dtype, (uint8_t)code);
            const float middle = (float)((x + number_of_code(dtype, (uint8_t)(code + 1))) / 2);
            const double row[] = {x, middle, nextafterf(middle, -INFINITY),
                                  nextafterf(middle, INFINITY)};
            for (int e = 0; e < 4; e++)
                put(&k, 4 * code + e, row[e]);
        }
        const bandattn_tensor last = slice(k, 1, 256, 1),
                              extremes = LIST(F32, INFINITY, -1e30, 470, NAN);
        copy_into(&last, &extremes);
        const quantized q = {new_tensor(dtype, PLAIN, 4, k.shape), LIST(F32, 1), 0};
        const bandattn_append_args a = append_of(&q, &k);
        if (!test_on_gpu) fesetround(FE_UPWARD);
        run_append(&a);
        fesetround(FE_TONEAREST);
        for (int64_t at = 0; at < count_of(&k); at++) {
            const double x = get(&k, at), got = number_of_code(dtype, *byte_at(&q.codes, at));
            CHECK(!isnan(x)     ? got == nearest_code(dtype, x)
                  : dtype == I8 ? got == 0
                                : isnan(got),
                  "%a became %g in type %d", x, got, dtype);
        }
    }
}

/* `row` counts the rows of k, and `slot` those of the cache. */
static void check_scaled_row(const quantized *q, const bandattn_tensor *k, int64_t row,
                             int64_t slot, bool computed) {
    const int64_t dim = k->shape[3];
    double largest = 0;
    for (int64_t e = 0; e < dim; e++) {
        const double x = get(k, row * dim + e),
                     scale = scale_of(&q->scale, 4, q->codes.shape, slot * dim + e);
        const double got = number_of_code(q->codes.dtype, *byte_at(&q->codes, slot * dim + e));
        CHECK(got == (scale == 0 ? 0 : nearest_code(q->codes.dtype, (float)(x / scale))),
              "%g over %g became %g", x, scale, got);
        largest = fmax(largest, fabs(x));
    }
    double wanted = (float)(largest / largest_code(q->codes.dtype));
    if (q->scale.dtype == F16 && wanted < 0x1p-14) wanted = ceil(wanted * 0x1p24) * 0x1p-24;
    CHECK(!computed || get(&q->scale, slot) == rounded(wanted, q->scale.dtype),
          "the scale of a row that reaches %g is %g", largest, get(&q->scale, slot));
}

/* Every number lies within half a step of the original, but for the one code that is clipped where
 * the codes are centred. iq4_nl's steps are at most 24 of its 127, before its scale is fitted. */
static void check_block_row(const quantized *q, const bandattn_tensor *numbers,
                            const bandattn_tensor *k, int64_t row, int64_t slot) {
    const int64_t dim = k->shape[3];
    const int codes = largest_block_code(q->format);
    for (int64_t block = 0; block < dim; block += 32) {
        double least = INFINITY, most = -INFINITY;
        for (int64_t e = block; e < block + 32; e++)
            least = fmin(least, get(k, row * dim + e)), most = fmax(most, get(k, row * dim + e));
        const double largest = fmax(most, -least);
        const double step = (has_minimum(q->format) ? most - least : largest) / codes *
                            (q->format == IQ4_NL ? 36 : 1);
        for (int64_t e = block; e < block + 32; e++) {
            const double x = get(k, row * dim + e), got = get(numbers, slot * dim + e);
            const bool clipped =
                (q->format == Q4_0 || q->format == Q5_0) && fabs(x) > (codes - 0.5) * step;
            CHECK(fabs(got - x) <= (clipped ? step : step / 2) +
                                       largest * (has_minimum(q->format) ? 0x1p-9 : 0x1p-10),
                  "%g became %g in format %d", x, got, q->format);
        }
    }
}

static void tokens_go_to_their_slots(void) {
    enum { BATCH = 2, PAGE = 4, TOKENS = 3 };
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t heads = PICK(1, 5), dim = PICK(1, 20, 32, 96),
                      shape[] = {BATCH, PAGE, heads, dim};
        const bool paged = ONE_IN(2), ring = ONE_IN(2), computed = seed % 2, as_values = ONE_IN(2);
        const bandattn_tensor k =
            TENSOR(generate_float_type(), generate_layout(), BATCH, TOKENS, heads, dim);
        const bandattn_tensor zeros = slice(k, 1, 0, ONE_IN(4));
        fill_normal(&k, 1);
        fill(&zeros, 0);
        quantized q = new_quantized(generate_quantized_kind(dim), 4, shape);
        if (!q.format)
            q.scale = computed
                          ? TENSOR(generate_float_type(), generate_layout(), BATCH, PAGE, heads, 1)
                          : generate_scale(4, shape, 0.01);
        if (!q.format && seed % 4 == 0) { /* one for each channel */
            q.scale = TENSOR(generate_float_type(), generate_layout(), heads, dim);
            fill_normal(&q.scale, 0.01);
        }
        bandattn_append_args a = append_of(&q, &k);
        a.compute_k_scale = computed && !q.format;
        if (as_values)
            a = (bandattn_append_args){sizeof a,
                                       .k_cache = new_tensor(F16, PLAIN, 4, shape),
                                       .k = k,
                                       .v = k,
                                       .v_cache = q.codes,
                                       .v_format = q.format,
                                       .v_scale = q.scale,
                                       .compute_v_scale = a.compute_k_scale};
        const int64_t at = ring ? 10 : 1;
        a.at = bandattn_all(at);
        a.ring = ring;
        if (paged) a.block_table = bandattn_tensor2(LIST(I32, 1, 0).data, I32, BATCH, 1);
        run_append(&a);

        const bandattn_tensor numbers = decoded(&q, F32);
        for (int64_t row = 0; row < heads * BATCH * TOKENS; row++) {
            const int64_t b = row / heads / TOKENS, token = row / heads % TOKENS;
            const int64_t slot =
                ((paged ? 1 - b : b) * PAGE + (at + token) % PAGE) * heads + row % heads;
            if (q.format)
                check_block_row(&q, &numbers, &k, row, slot);
            else
                check_scaled_row(&q, &k, row, slot, computed);
        }
        const bandattn_tensor spare = slice(q.codes, 1, (at + TOKENS) % PAGE, 1);
        for (int64_t n = count_of(&spare) - 1; n >= 0; n--)
            CHECK(*byte_at(&spare, n) == 0xff, "a slot without a new token was written");
        CHECK(surroundings_untouched(&q.codes), "bytes around the cache were written");
    }
}

/* Users store these bytes. The scale is 1 or -1, so that the codes can be read off. */
static void the_bytes_of_a_block(void) {
    const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 1, 1, 32), first = slice(k, 3, 0, 6);
    const bandattn_tensor for_q8 = LIST(F32, 0.5, -0.5, 2.5, 0.49999997, -127, 126.5);
    const bandattn_tensor for_q4 = LIST(F32, 0.5, -0.5, 8, -8, 2.6, -7);
    const uint8_t q8[34] = {0x00, 0x3c, 1, 0xff, 3, 0, 0x81, 127};
    uint8_t q4[18] = {0x00, 0xbc, 0x88, 0x89, 0x80, 0x8f, 0x85, 0x8f};
    memset(q4 + 8, 0x88, 10);
    for (int32_t format = Q8_0; format <= Q4_0; format++) {
        fill(&k, 0);
        copy_into(&first, format == Q8_0 ? &for_q8 : &for_q4);
        const quantized q = new_quantized(format, 4, k.shape);
        const bandattn_append_args a = append_of(&q, &k);
        run_append(&a);
        for (int n = 0; n < count_of(&q.codes); n++)
            CHECK(*byte_at(&q.codes, n) == (format == Q8_0 ? q8 : q4)[n], "byte %d is %#x", n,
                  *byte_at(&q.codes, n));
    }
}

/* A row of `x`, but for one channel of -x / 2, as it comes back from a cache. */
static bandattn_tensor after_storing(quantized q, double x) {
    const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 1, 1, 32);
    fill(&k, x);
    put(&k, 1, -x / 2);
    bandattn_append_args a = append_of(&q, &k);
    a.compute_k_scale = !q.format;
    run_append(&a);
    check_dequantize(&q, F32);
    return decoded(&q, F32);
}

static void a_block_too_large_for_its_scale_saturates(void) {
    const struct {
        int32_t format;
        double x, first, second;
    } cases[] = {{Q4_0, -1e6, -8 * 65504.0, 7 * 65504.0},
                 {Q4_0, 3e38, 8 * 65504.0, -7 * 65504.0},
                 {Q8_0, 1e7, 127 * 65504.0, -76 * 65504.0},
                 {Q8_0, -3e38, -127 * 65504.0, 127 * 65504.0}};
    for (int n = 0; n < COUNT(cases); n++) {
        const bandattn_tensor got =
            after_storing(new_quantized(cases[n].format, 4, (int64_t[]){1, 1, 1, 32}), cases[n].x);
        CHECK(get(&got, 0) == cases[n].first && get(&got, 1) == cases[n].second,
              "%g became %g and %g", cases[n].x, get(&got, 0), get(&got, 1));
    }
}

static void a_block_under_the_lowest_minimum_saturates(void) {
    const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 1, 1, 32);
    fill(&k, -1e5);
    put(&k, 1, -9e4);
    for (int32_t format = Q4_1; format <= Q5_1; format += Q5_1 - Q4_1) {
        const quantized q = appended(&k, format);
        const bandattn_tensor got = decoded(&q, F32);
        CHECK(get(&got, 0) == -65504 && get(&got, 1) == -65504, "it became %g and %g", get(&got, 0),
              get(&got, 1));
    }
}

static void a_computed_scale_stays_in_its_types_range(void) {
    const struct {
        int32_t codes, scale;
        double x, wanted, error;
    } cases[] = {{E5M2, F16, 1e-3, 1e-3, 0.125},      {E5M2, F16, 4.8e-3, 4.8e-3, 0.125},
                 {E4M3, F16, 3.9e-5, 3.9e-5, 0.0625}, {I8, F16, 1.1e-5, 1.1e-5, 0.01},
                 {E5M2, F32, 1e-35, 1e-35, 0.125},    {E5M2, BF16, 1e-36, 1e-36, 0.125},
                 {I8, F16, 1e7, 127 * 65504.0, 0},    {E4M3, F16, -1e30, -448 * 65504.0, 0}};
    for (int n = 0; n < COUNT(cases); n++) {
        const quantized q = {TENSOR(cases[n].codes, PLAIN, 1, 1, 1, 32),
                             TENSOR(cases[n].scale, PLAIN, 1, 1, 1, 1), 0};
        const bandattn_tensor got = after_storing(q, cases[n].x);
        CHECK(fabs(get(&got, 0) / cases[n].wanted - 1) <= cases[n].error, "%g became %g",
              cases[n].x, get(&got, 0));
    }
}

static void a_nan_is_not_lost(void) {
    const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 1, 1, 32);
    fill(&k, 1);
    put(&k, 9, NAN);
    for (int n = 0; n < 30; n++) {
        quantized q = new_quantized(generate_quantized_kind(32), 4, k.shape);
        if (!q.format) q.scale = TENSOR(F32, PLAIN, 1, 1, 1, 1);
        fill(&q.scale, 1);
        bandattn_append_args a = append_of(&q, &k);
        a.compute_k_scale = !q.format;
        run_append(&a);
        const bandattn_tensor numbers = decoded(&q, F32);
        CHECK(isnan(get(&numbers, 9)), "it became %g", get(&numbers, 9));
    }
}

#define REFUSES(words, ...)                                                                \
    do {                                                                                   \
        bandattn_append_args a = good;                                                     \
        bandattn_error error = {""};                                                       \
        __VA_ARGS__;                                                                       \
        CHECK(bandattn_append(test_context, &a, &error) && strstr(error.message, words) && \
                  untouched(&good.k_cache) && untouched(&good.k_scale),                    \
              "\"%s\" lacks \"%s\", or the cache was written", error.message, words);      \
    } while (0)

static void bad_appends(void) {
    const bandattn_tensor k = TENSOR(F32, PLAIN, 1, 2, 3, 40);
    const quantized q = {TENSOR(I8, PLAIN, 1, 4, 3, 40), TENSOR(F32, PLAIN, 1, 4, 3, 1), 0};
    bandattn_append_args good = append_of(&q, &k);
    good.compute_k_scale = 1;
    REFUSES("k_scale is not given", a.k_scale = (bandattn_tensor){0});
    REFUSES("k_scale has shape (1, 4, 1, 1): it must be the cache's shape with a last axis of 1",
            a.k_scale.shape[2] = 1);
    REFUSES("k_scale has strides that overlap", a.k_scale.stride[1] = 0);
    REFUSES("k_scale overlaps k", a.k_scale.data = k.data);
    REFUSES("there is no v_cache", a.compute_v_scale = 1);
    REFUSES("v_scale is to be computed, but v_cache is f16", a.v = k,
            a.v_cache = TENSOR(F16, PLAIN, 1, 4, 3, 40), a.compute_v_scale = 1);
    REFUSES(test_on_gpu ? "only the CPU" : "v_format is q8_0 and the head size is 40", a.v = k,
            a.v_cache = TENSOR(U8, PLAIN, 1, 4, 3, 34), a.v_format = Q8_0);
    REFUSES("k has type i8", a.k.dtype = I8);
}

int main(void) {
    const test tests[] = {TEST(every_code_is_read),
                          TEST(any_cache_is_read),
                          TEST(codes_round_to_nearest_even_and_saturate),
                          TEST(tokens_go_to_their_slots),
                          CPU_TEST(the_bytes_of_a_block),
                          CPU_TEST(a_block_too_large_for_its_scale_saturates),
                          CPU_TEST(a_block_under_the_lowest_minimum_saturates),
                          TEST(a_computed_scale_stays_in_its_types_range),
                          TEST(a_nan_is_not_lost),
                          TEST(bad_appends)};
    return run_on_every_kernel(tests, COUNT(tests));
}
