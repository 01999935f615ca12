/* Dropout's generator, its rate, and its edges. test_random.c compares the dropout mask on each
 * kernel. */
#include "core/dropout.h"
#include "support/backward.h"
#include "support/generate.h"

/* Known answers for Philox4x32-10, as its authors publish them with Random123. */
static void the_generator_is_philox(void) {
    uint32_t zeros[] = {0, 0, 0, 0}, pi[] = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
    ba_philox(zeros, 0);
    ba_philox(pi, 0x299f31d0a4093822);
    CHECK(
        !memcmp(zeros, (uint32_t[]){0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}, sizeof zeros),
        "wrong for zeros");
    CHECK(!memcmp(pi, (uint32_t[]){0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}, sizeof pi),
          "wrong for pi");
}

static void a_single_key(void) {
    call c = RAMP(.sq = 1, .sk = 1);
    const bandattn_gradients d = all_gradients(&c);
    fill(&d.d_out, 1);
    c.args.dropout = 0.5;
    int kept = 0;
    for (c.args.seed = 0; c.args.seed < 400; c.args.seed++) {
        attend(&c);
        differentiate(&c, &d);
        const double out = get(&c.args.out, 0);
        CHECK((out == 0 || out == 2) && get(&c.args.lse, 0) == 0, "out is %g", out);
        CHECK(same_bits(&d.d_v, &c.args.out), "the backward pass used another dropout mask");
        kept += out == 2;
    }
    CHECK(kept > 160 && kept < 240, "%d of 400 were kept", kept);
}

/* With V = 1, each row gives the share that it kept, over 1 - dropout. The rows of two sequences,
 * heads and positions must scatter as independent samples do. */
static void the_rate_and_independence(void) {
    call c = RAMP(.sq = 50, .sk = 1000, .batch = 2, .heads = 4, .dim = 1);
    fill(&c.args.v, 1);
    c.args.dropout = 0.1;
    attend(&c);
    double mean = 0, variance = 0, pairs[3] = {0};
    for (int n = 0; n < 400; n++) {
        const double x = get(&c.args.out, n) - 1;
        mean += x / 400;
        variance += x * x / 400;
        for (int axis = 0; axis < 3; axis++)
            pairs[axis] += x * (get(&c.args.out, (n + (int[]){1, 4, 200}[axis]) % 400) - 1) / 400;
    }
    const double expected = 0.1 / 0.9 / 1000;
    CHECK(fabs(mean) < 4 * sqrt(expected / 400), "the mean is off by %g", mean);
    CHECK(fabs(variance / expected - 1) < 0.3, "the variance is %g, not %g", variance, expected);
    for (int axis = 0; axis < 3; axis++)
        CHECK(fabs(pairs[axis]) < 0.3 * expected, "rows are alike along axis %d", axis);
}

static void rates_of_one_and_out_of_range(void) {
    call c = RAMP(.sq = 2, .sk = 4);
    c.args.dropout = 1;
    attend(&c);
    CHECK(get(&c.args.out, 0) == 0 && fabs(get(&c.args.lse, 0) - log(4)) < 1e-6, "1 must drop all");
    const double bad[] = {-0.1, 1.5, NAN};
    for (int i = 0; i < COUNT(bad); i++) {
        c.args.dropout = bad[i];
        CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "it must be 0 to 1");
    }
}

/* Draws the mask that a seed gives, by asking the reference for the weights of equal scores. */
static bandattn_tensor mask_of_seed(const call *c, const int64_t *shape) {
    call flat = *c;
    const bandattn_tensor weights = new_tensor(F64, PLAIN, 4, shape);
    flat.args.scale = bandattn_real_of(0);
    flat.args.alibi_slopes = (bandattn_tensor){0};
    CHECK(!bandattn_weights(args_of(&flat), BANDATTN_PROBABILITIES, &weights, NULL), "refused");
    const bandattn_tensor mask = new_tensor(BOOL, generate_layout(), 4, shape);
    for (int64_t n = 0; n < count_of(&mask); n++)
        put(&mask, n, get(&weights, n) != 0 ? (double)PICK(1, 2, 255) : 0);
    return mask;
}

static void a_given_mask_has_the_bits_of_the_seed_that_drew_it(void) {
    for (int round = 0; round < 40; round++) {
        const sizes s = {.batch = 2,
                         .sq = random_int(1, 70),
                         .sk = random_int(1, 300),
                         .heads = 4,
                         .kv_heads = 2,
                         .dim = 16,
                         .v_dim = 16,
                         .dtype = generate_float_type()};
        call seeded = generate_call(s);
        seeded.args.dropout = 0.3;
        call given = seeded;
        given.args.out = copy_of(&seeded.args.out, seeded.args.out.dtype, PLAIN);
        given.args.dropout_mask = mask_of_seed(&seeded, (int64_t[]){s.batch, s.heads, s.sq, s.sk});
        given.args.seed++;
        attend(&seeded);
        attend(&given);
        CHECK(same_bits(&given.args.out, &seeded.args.out), "round %d: the output differs", round);
        const bandattn_gradients wanted = all_gradients(&seeded);
        bandattn_gradients found = all_gradients(&given);
        found.d_out = wanted.d_out;
        found.d_lse = wanted.d_lse;
        differentiate(&seeded, &wanted);
        differentiate(&given, &found);
        CHECK(same_bits(&found.d_q, &wanted.d_q) && same_bits(&found.d_k, &wanted.d_k) &&
                  same_bits(&found.d_v, &wanted.d_v),
              "round %d: a gradient differs", round);
    }
}

static void a_given_mask_follows_the_selected_keys(void) {
    call c = RAMP(.sq = 1, .sk = 12, .dim = 1);
    c.args.key_blocks = TENSOR(I32, PLAIN, 1, 1, 1, 2);
    put(&c.args.key_blocks, 0, 3);
    put(&c.args.key_blocks, 1, 1);
    c.args.block_size[0] = 1;
    c.args.block_size[1] = 3;
    c.args.dropout = 0.5;
    c.args.dropout_mask = LIST(BOOL, 1, 1, 1, 0, 1, 0, 1, 1, 1, 0, 0, 1);
    const double wanted = 2 * (get(&c.args.v, 4) + get(&c.args.v, 11)) / 6;
    attend(&c);
    CHECK(fabs(get(&c.args.out, 0) - wanted) < 1e-5, "out is %g", get(&c.args.out, 0));
}

static void a_bad_dropout_mask_is_refused(void) {
    call c = RAMP(.sq = 2, .sk = 4);
    c.args.dropout_mask = LIST(BOOL, 1, 0, 1, 1);
    if (test_on_gpu) {
        CHECK_REFUSED(&c, BANDATTN_UNSUPPORTED, "only the CPU has it");
        return;
    }
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "dropout_mask is set, but dropout is 0");
    c.args.dropout = 0.5;
    c.args.dropout_mask = LIST(BOOL, 1, 0, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "dropout_mask");
    c.args.ring = 1;
    c.band.kv_len = bandattn_all(4);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "dropout_mask has 3 keys");
    c.args.dropout_mask = LIST(F32, 1, 0, 1, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_TYPE, "dropout_mask");
}

int main(void) {
    const test tests[] = {TEST(the_generator_is_philox),
                          TEST(a_single_key),
                          TEST(the_rate_and_independence),
                          TEST(rates_of_one_and_out_of_range),
                          CPU_TEST(a_given_mask_has_the_bits_of_the_seed_that_drew_it),
                          CPU_TEST(a_given_mask_follows_the_selected_keys),
                          TEST(a_bad_dropout_mask_is_refused)};
    return run_on_every_kernel(tests, COUNT(tests));
}
