/* The int16 kernels are as exact as a flash kernel in f16 on any input, and their scales keep rows
 * and keys apart. */
#include <float.h>

#include "support/accuracy.h"
#include "support/outliers.h"
#include "support/plain.h"

enum { QUERIES = 96, KEYS = 200, DIM = 64 };

/* One head of normal numbers that are exact in f16, stored as f32 so that any scale fits. */
static call plain_call(int64_t dim) {
    call c =
        random_call((sizes){.sq = QUERIES, .sk = KEYS, .dim = dim, .v_dim = DIM, .dtype = F16});
    bandattn_tensor *inputs[] = {&c.args.q, &c.args.k, &c.args.v};
    for (int n = 0; n < COUNT(inputs); n++)
        *inputs[n] = copy_of(inputs[n], F32, PLAIN);
    c.args.compute = F16;
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    return c;
}

static void it_rounds_only_where_it_may(void) {
    call c = plain_call(DIM), in_f32 = with_new_outputs(&c), invariant = with_new_outputs(&c);
    in_f32.args.compute = F32;
    invariant.args.invariant = 1;
    const double rounded_error = error_against_f16(&c, &c.args.v),
                 error = error_against_f16(&in_f32, &in_f32.args.v);
    attend(&invariant);
    CHECK(rounded_error > 0.1 && rounded_error < 1, "the error is %g of f16's", rounded_error);
    CHECK(error < 0.01, "with f32 compute the error is %g of f16's", error);
    CHECK(same_results(&invariant, &in_f32), "invariant is not on the f32 kernels");
}

/* The sizes cross each limit in small steps, since the error is largest just under one. */
static void outliers_cost_a_few_times_the_error_of_f16(void) {
    const double sizes_of_outliers[] = {4, 6, 9, 13, 20, 32, 64, 300, 1000};
    for (int n = 0; n < OUTLIERS * COUNT(sizes_of_outliers); n++, free_tensors()) {
        seed_random((uint64_t)n);
        call c = plain_call(DIM);
        c.band.causal = n % 2;
        add_outlier(&c.args, (outlier)(n % OUTLIERS), sizes_of_outliers[n / OUTLIERS]);
        const double ratio = error_against_f16(&c, &c.args.v);
        CHECK(ratio <= 6, "outlier %d of size %g has %g times f16's error", n % OUTLIERS,
              sizes_of_outliers[n / OUTLIERS], ratio);
    }
}

static void huge_and_tiny_operands(void) {
    const int exponents[][3] = {{40, -40, 0},  {-70, 70, 0},  {100, -100, 90}, {-45, -45, -90},
                                {45, 45, -59}, {-100, 0, 59}, {0, 0, -61},     {0, 0, 61}};
    for (int n = 0; n < COUNT(exponents); n++, free_tensors()) {
        call c = plain_call(DIM);
        transform(c.args.q, ldexp(1, exponents[n][0]), 0);
        transform(c.args.k, ldexp(1, exponents[n][1]), 0);
        transform(c.args.v, ldexp(1, exponents[n][2]), 0);
        c.args.scale = bandattn_real_of(ldexp(1, -3 - exponents[n][0] - exponents[n][1]));
        const double ratio = error_against_f16(&c, &c.args.v);
        CHECK(ratio <= 1.5, "case %d has %g times f16's error", n, ratio);
    }
}

static void attention_to_one_key_gives_its_value(void) {
    call c = plain_call(DIM);
    c.args.mask = TENSOR(F32, PLAIN, QUERIES, KEYS);
    for (int n = 0; n < QUERIES * KEYS; n++)
        put(&c.args.mask, n, n % KEYS == n / KEYS ? 0 : -200);
    attend(&c);
    const bandattn_tensor wanted = tokens(c.args.v, 0, QUERIES);
    CHECK(same_bits(&c.args.out, &wanted), "the values were rounded");
}

/* Each weight but two is just under half a unit of its code. */
static void small_weights_are_not_lost(void) {
    call c = plain_call(DIM);
    fill(&c.args.q, 0);
    fill(&c.args.v, 1);
    c.args.mask = TENSOR(F32, PLAIN, KEYS);
    fill(&c.args.mask, log(0.49 / 32767));
    put(&c.args.mask, 0, 0);
    put(&c.args.mask, 1, 0);
    attend(&c);
    CHECK(fabs(get(&c.args.out, 0) - 1) < 0x1p-13, "the weights sum to %g", get(&c.args.out, 0));
}

/* Parallel queries and keys have the largest dot product, and equal values the largest sum. The
 * counts of channels and of heavy keys move which limit binds, and how the codes round. */
static void nothing_overflows(void) {
    const int64_t dims[] = {1, 2, 3, 4, 5, 63, 255, 577, 1024}, heavy[] = {1, 7, 8, 9, 127, 128};
    for (int n = 0; n < 2 * COUNT(dims); n++, free_tensors()) {
        const int64_t dim = dims[n / 2];
        call c = plain_call(dim);
        fill(&c.args.q, 1);
        fill(&c.args.k, n % 2 ? -1 : 1);
        fill(&c.args.v, n % 4 < 2 ? -3 : 3);
        c.args.scale = bandattn_real_of(1 / (double)dim);
        c.args.mask = TENSOR(F32, PLAIN, KEYS);
        for (int j = 0; j < KEYS; j++)
            put(&c.args.mask, j, j < heavy[n % COUNT(heavy)] ? 0 : -30);
        attend(&c);
        const double lse = (n % 2 ? -1 : 1) + log((double)heavy[n % COUNT(heavy)]);
        CHECK(fabs(get(&c.args.lse, 0) - lse) < 1e-3 &&
                  fabs(get(&c.args.out, 0) / get(&c.args.v, 0) - 1) < 0x1p-12,
              "case %d gives %g with an LSE of %g", n, get(&c.args.out, 0), get(&c.args.lse, 0));
    }
}

/* The first half of the queries sees keys that the second half's do not touch. */
static void hide_later_keys(call *c, int how, int64_t first_hidden) {
    if (how == 0) {
        c->band.causal = 1;
        c->band.align = 0;
        c->band.q_offset = bandattn_all(first_hidden - QUERIES / 2);
        return;
    }
    c->args.mask = TENSOR(how == 1 ? BOOL : F32, PLAIN, QUERIES, KEYS);
    for (int n = 0; n < QUERIES * KEYS; n++) {
        const bool hidden =
            n / KEYS < QUERIES / 2 && n % KEYS >= first_hidden && n % KEYS != KEYS - 1;
        const double bias = !hidden ? 0 : how == 2 ? -INFINITY : -FLT_MAX;
        put(&c->args.mask, n, how == 1 ? (double)!hidden : bias);
    }
}

static void hidden_keys_and_other_rows_change_no_bit(void) {
    for (int seed = 0; seed < trials(80); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call clean = plain_call(DIM);
        const int64_t first = random_int(QUERIES / 2, KEYS - 2), count = KEYS - 1 - first;
        hide_later_keys(&clean, seed % 4, first);
        if (ONE_IN(2)) add_outlier(&clean.args, (outlier)random_int(0, OUTLIERS - 1), 20);
        attend(&clean);
        call c = with_new_outputs(&clean);
        const double size = (double)PICK(0, 30, 1000000);
        transform(channels(tokens(c.args.q, QUERIES / 2, QUERIES / 2), 0, PICK(1, DIM)), size, 0);
        transform(channels(tokens(c.args.k, first, count), 0, PICK(1, DIM)), size, 0);
        transform(channels(tokens(c.args.v, first, count), 0, PICK(1, DIM - 1, DIM)), size, 0);
        attend(&c);
        const bandattn_tensor got = tokens(c.args.out, 0, QUERIES / 2),
                              wanted = tokens(clean.args.out, 0, QUERIES / 2);
        CHECK(same_bits(&got, &wanted), "a row's bits changed");
    }
}

/* AVX-VNNI must give the bits of plain AVX2, on which the other tests run. */
static bandattn_context *twin_context(int32_t threads) {
    const ba_features own = test_features;
    if (own & BA_CPU_AVX_VNNI) test_features = BA_CPU_AVX2 | BA_CPU_FAST_MADDWD;
    bandattn_context *context = context_with(threads);
    test_features = own;
    return context;
}

/* Strips and tiles mix rows of both products, and each count of threads cuts them elsewhere. */
static void threads_change_no_bit_and_options_hold(void) {
    for (int seed = 0; seed < trials(24); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = random_call((sizes){.sq = random_int(33, 150),
                                     .sk = random_int(400, 700),
                                     .heads = 2,
                                     .kv_heads = 1,
                                     .dim = PICK(40, 65),
                                     .v_dim = 41,
                                     .dtype = F16});
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        c.band.window = PICK(0, 100, 300);
        c.band.sink_tokens = PICK(0, 4);
        c.args.softcap = (double)PICK(0, 0, 5);
        c.args.dropout = ONE_IN(4) ? 0.25 : 0;
        add_outlier(&c.args, (outlier)(seed % OUTLIERS), 16);
        check_against_reference(&c);
        check_other_thread_counts(&c, twin_context);
    }
}

int main(void) {
    const test tests[] = {TEST(it_rounds_only_where_it_may),
                          TEST(outliers_cost_a_few_times_the_error_of_f16),
                          TEST(huge_and_tiny_operands),
                          TEST(attention_to_one_key_gives_its_value),
                          TEST(small_weights_are_not_lost),
                          TEST(nothing_overflows),
                          TEST(hidden_keys_and_other_rows_change_no_bit),
                          TEST(threads_change_no_bit_and_options_hold)};
    return run_on_integer_kernels(tests, COUNT(tests));
}
