/* Decode on the codes of a quantised cache is as exact as a flash kernel in f16 on the numbers that
 * the cache holds, and keeps rows and keys apart. */
#include "support/forms.h"
#include "support/generate.h"
#include "support/outliers.h"
#include "support/plain.h"
#include "support/quantized.h"

enum { ROWS = 32, KEYS = 200, DIM = 64 };

static const int32_t KINDS[] = {I8, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL};

static int32_t any_kind(void) { return KINDS[random_int(0, COUNT(KINDS) - 1)]; }

/* Returns V's numbers. */
static bandattn_tensor quantize_cache(call *c, int32_t k_kind, int32_t v_kind) {
    bandattn_args *a = &c->args;
    const quantized k = appended(&a->k, k_kind), v = appended(&a->v, v_kind);
    a->k = k.codes, a->k_scale = k.scale, a->k_format = k.format;
    a->v = v.codes, a->v_scale = v.scale, a->v_format = v.format;
    a->compute = F16;
    return decoded(&v, F32);
}

static call plain_call(void) {
    call c = random_call((sizes){.sq = ROWS, .sk = KEYS, .dim = DIM});
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    return c;
}

static call in_f32(const call *c) {
    call exact = with_new_outputs(c);
    exact.args.compute = F32;
    attend(&exact);
    return exact;
}

static double largest_difference(const bandattn_tensor *a, const bandattn_tensor *b) {
    double most = 0;
    for (int64_t n = count_of(a) - 1; n >= 0; n--) {
        const double x = get(a, n), y = get(b, n);
        if (x != y) most = isnan(x - y) ? INFINITY : fmax(most, fabs(x - y));
    }
    return most;
}

/* For numbers of unit size. test_quantized_cache.c holds the f32 kernels to the definition. */
static void check_against_f32(call *c) {
    attend(c);
    const call exact = in_f32(c);
    const double out = largest_difference(&c->args.out, &exact.args.out),
                 lse = largest_difference(&c->args.lse, &exact.args.lse);
    CHECK(out < 0x1p-10 && lse < 0x1p-10,
          "out is off by %g and the LSE by %g, in formats %d and %d", out, lse, c->args.k_format,
          c->args.v_format);
    CHECK(surroundings_untouched(&c->args.out), "bytes around out were written");
}

static void it_rounds_only_where_it_may(void) {
    for (int n = 0; n < COUNT(KINDS); n++, free_tensors()) {
        call c = plain_call();
        const bandattn_tensor values = quantize_cache(&c, KINDS[n], KINDS[n]);
        call exact = in_f32(&c), invariant = with_new_outputs(&c);
        invariant.args.invariant = 1;
        const double ratio = error_against_f16(&c, &values);
        CHECK(ratio > 0.05 && ratio < 1, "format %d has %g of f16's error", KINDS[n], ratio);
        CHECK(error_against_f16(&exact, &values) < 0.01, "f32 compute rounds in format %d",
              KINDS[n]);
        CHECK(error_against_f16(&invariant, &values) < 0.01, "invariant rounds in format %d",
              KINDS[n]);
    }
}

static void outliers_cost_a_few_times_the_error_of_f16(void) {
    const double sizes_of_outliers[] = {4, 9, 20, 32, 64, 300, 1000};
    for (int n = 0; n < OUTLIERS * COUNT(sizes_of_outliers) * 2; n++, free_tensors()) {
        seed_random((uint64_t)n);
        const double size = sizes_of_outliers[n / OUTLIERS / 2];
        call c = plain_call();
        c.band.causal = ONE_IN(2);
        add_outlier(&c.args, (outlier)(n % OUTLIERS), size);
        const int32_t kind = n / OUTLIERS % 2 ? any_kind() : Q8_0;
        const bandattn_tensor values = quantize_cache(&c, kind, kind);
        const double ratio = error_against_f16(&c, &values);
        CHECK(ratio <= 6, "outlier %d of size %g has %g times f16's error in format %d",
              n % OUTLIERS, size, ratio, kind);
    }
}

/* int8 has f32 scales, so its numbers can have any size. */
static void huge_and_tiny_operands(void) {
    const int exponents[][3] = {
        {40, -40, 0}, {-70, 70, 0}, {100, -100, 90}, {-45, -45, -80}, {45, 45, -59}};
    for (int n = 0; n < COUNT(exponents); n++, free_tensors()) {
        call c = plain_call();
        transform(c.args.q, ldexp(1, exponents[n][0]), 0);
        transform(c.args.k, ldexp(1, exponents[n][1]), 0);
        transform(c.args.v, ldexp(1, exponents[n][2]), 0);
        c.args.scale = bandattn_real_of(ldexp(1, -3 - exponents[n][0] - exponents[n][1]));
        const bandattn_tensor values = quantize_cache(&c, I8, I8);
        const double ratio = error_against_f16(&c, &values);
        CHECK(ratio <= 1.5, "case %d has %g times f16's error", n, ratio);
    }
}

/* Every code is -128 and every factor is at its peak, over whole blocks of keys. */
static void nothing_overflows(void) {
    for (int sign = -1; sign <= 1; sign += 2, free_tensors()) {
        call c = random_call((sizes){.sq = 3, .sk = 256, .dim = 1024});
        fill(&c.args.q, sign);
        quantize_cache(&c, I8, I8);
        for (int64_t n = count_of(&c.args.k) - 1; n >= 0; n--)
            *byte_at(&c.args.k, n) = *byte_at(&c.args.v, n) = 0x80;
        c.args.k_scale = c.args.v_scale = LIST(F32, sign * 0x1p-7);
        c.args.scale = bandattn_real_of(0x1p-10);
        attend(&c);
        CHECK(fabs(get(&c.args.out, 0) + sign) < 0x1p-14 &&
                  fabs(get(&c.args.lse, 0) + 1 - log(256)) < 1e-4,
              "it gives %g with an LSE of %g", get(&c.args.out, 0), get(&c.args.lse, 0));
    }
}

static void every_count_of_rows(void) {
    for (int64_t rows = 1; rows <= ROWS + 1; rows++, free_tensors()) {
        seed_random((uint64_t)rows);
        call c = random_call(
            (sizes){.sq = 1, .sk = 150, .heads = 2 * rows, .kv_heads = 2, .dim = 96, .v_dim = 32});
        quantize_cache(&c, any_kind(), any_kind());
        check_against_f32(&c);
    }
}

static void any_option_layout_and_head_size(void) {
    for (int seed = 0; seed < trials(120); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t kv_heads = PICK(1, 2, 3), dim = PICK(32, 33, 64, 72, 128),
                      v_dim = PICK(32, 50, 96);
        call c = generate_call((sizes){PICK(1, 1, 2, 5), random_int(1, 400), PICK(1, 2),
                                       kv_heads * PICK(1, 2, 6), kv_heads, dim, v_dim, F32});
        if (ONE_IN(2)) c = with_pages(&c, PICK(1, 7, 64));
        c.args.out = new_tensor(F32, generate_layout(), c.args.out.rank, c.args.out.shape);
        quantize_cache(&c, dim % 32 ? I8 : any_kind(), v_dim % 32 ? I8 : any_kind());
        check_against_f32(&c);
    }
}

static void hidden_keys_and_other_rows_change_no_bit(void) {
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int32_t kind = any_kind();
        const int64_t first = random_int(ROWS, KEYS - 2), count = KEYS - 1 - first;
        call floats = plain_call();
        floats.args.mask = TENSOR(BOOL, PLAIN, ROWS, KEYS);
        for (int n = 0; n < ROWS * KEYS; n++)
            put(&floats.args.mask, n,
                n / KEYS >= ROWS / 2 || n % KEYS < first || n % KEYS == KEYS - 1);
        if (ONE_IN(2)) add_outlier(&floats.args, (outlier)random_int(0, OUTLIERS - 1), 64);
        call clean = with_new_outputs(&floats), c = with_new_outputs(&floats);
        quantize_cache(&clean, kind, kind);
        attend(&clean);
        const double size = ONE_IN(4) ? NAN : (double)PICK(0, 30, 10000);
        transform(channels(tokens(c.args.q, ROWS / 2, ROWS / 2), 0, PICK(1, DIM)), size, 0);
        transform(channels(tokens(c.args.k, first, count), 0, PICK(1, DIM)), size, 0);
        transform(channels(tokens(c.args.v, first, count), 0, PICK(1, DIM)), size, 0);
        quantize_cache(&c, kind, kind);
        attend(&c);
        const bandattn_tensor got = tokens(c.args.out, 0, ROWS / 2),
                              wanted = tokens(clean.args.out, 0, ROWS / 2);
        CHECK(same_bits(&got, &wanted), "a row's bits changed with a factor of %g in format %d",
              size, kind);
    }
}

static void threads_and_pages_change_no_bit(void) {
    for (int seed = 0; seed < trials(10); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int32_t kind = any_kind();
        call c = random_call((sizes){.sq = PICK(1, 3),
                                     .sk = random_int(600, 5000),
                                     .heads = PICK(2, 8),
                                     .kv_heads = 2,
                                     .dim = 32});
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        c.band.window = PICK(0, 0, 500);
        call paged = with_pages(&c, PICK(1, 16, 50));
        quantize_cache(&c, kind, kind);
        quantize_cache(&paged, kind, kind);
        check_against_f32(&c);
        attend(&paged);
        CHECK(same_results(&c, &paged), "pages change the bits");
        check_other_thread_counts(&c, context_with);
    }
}

int main(void) {
    const test tests[] = {TEST(it_rounds_only_where_it_may),
                          TEST(outliers_cost_a_few_times_the_error_of_f16),
                          TEST(huge_and_tiny_operands),
                          TEST(nothing_overflows),
                          TEST(every_count_of_rows),
                          TEST(any_option_layout_and_head_size),
                          TEST(hidden_keys_and_other_rows_change_no_bit),
                          TEST(threads_and_pages_change_no_bit)};
    return run_on_integer_kernels(tests, COUNT(tests));
}
