/* Numbers at the ends of f32, and NaN that must stay where it is. */
#include <float.h>

#include "support/accuracy.h"

/* Each test runs on the decode kernel's dot products, on its transposed keys and on the prefill
 * kernel, in f32 and in bf16. */
static const sizes shapes[] = {
    {.sq = 1, .dim = 32}, {.sq = 9, .dim = 1}, {.sq = PREFILL_ROWS, .dim = 1}};
enum { VARIANTS = 2 * COUNT(shapes), KEYS = 600, BEST = 555 };

/* Only channel 0 counts: the query is q, key BEST is `best` and the others are `rest`. V is the
 * key's number modulo 64, which bf16 holds exactly. */
static call one_hot(int variant, double q, double best, double rest) {
    const sizes *s = &shapes[variant / 2];
    call c = random_call((sizes){.sq = s->sq, .sk = KEYS, .dim = s->dim, .v_dim = 1});
    c.args.compute = variant % 2 ? BF16 : F32;
    c.args.scale = bandattn_real_of(1);
    const bandattn_tensor queries = slice(c.args.q, 3, 0, 1), keys = slice(c.args.k, 3, 0, 1);
    fill(&c.args.q, 0);
    fill(&queries, q);
    fill(&keys, rest);
    put(&keys, BEST, best);
    for (int j = 0; j < KEYS; j++)
        put(&c.args.v, j, j % 64);
    return c;
}

#define CHECK_EXACT(c) check_exact(c, __LINE__)

/* For problems whose operands and scores are exact, or whose weights are all 0 or equal. */
static void check_exact(call *c, int line) {
    call exact = with_new_outputs(c);
    attend(c);
    CHECK(!bandattn_reference(args_of(&exact), NULL), "the reference refused");
    const double tolerance = c->args.compute == BF16 && test_rounds_to_bf16 ? 0x1p-8 : 2e-6;
    for (int64_t n = 0; n < count_of(&c->args.out); n++) {
        const double out = get(&c->args.out, n), wanted = get(&exact.args.out, n);
        const double lse = get(&c->args.lse, n), wanted_lse = get(&exact.args.lse, n);
        check_that(fabs(out - wanted) <= tolerance * fabs(wanted) + 1e-30, __FILE__, line,
                   "out is %g, not %g", out, wanted);
        check_that(lse == wanted_lse || (isfinite(wanted_lse) &&
                                         fabs(lse - wanted_lse) <= tolerance * fabs(wanted_lse)),
                   __FILE__, line, "lse is %g, not %g", lse, wanted_lse);
    }
}

static void any_scale(void) {
    const double scales[] = {0, 0x1p-140, 0x1p-98, -0x1p-98, 1, -1, 1e20, -1e30, FLT_MAX, -FLT_MAX};
    for (int n = 0; n < VARIANTS * COUNT(scales) * 4; n++, free_tensors()) {
        call c = one_hot(n % VARIANTS, 0x1p50, 0x1p49, -0x1p49);
        c.args.scale = bandattn_real_of(scales[n / VARIANTS % COUNT(scales)]);
        const int option = n / VARIANTS / COUNT(scales);
        if (option == 1) c.args.mask = LIST(F32, 0);
        if (option == 2) c.args.alibi_slopes = LIST(F32, 0);
        if (option == 3) c.args.softcap = 2;
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        CHECK_EXACT(&c);
    }
}

static void very_negative_scores(void) {
    for (int variant = 0; variant < VARIANTS; variant++) {
        call c = one_hot(variant, 0x1p45, -0x1p45, -0x1p46);
        CHECK_EXACT(&c);
        CHECK(get(&c.args.out, 0) == BEST % 64, "the best key must take all the weight");
    }
}

static void any_bias(void) {
    const double biases[][2] = {{-FLT_MAX, -FLT_MAX}, {-FLT_MAX, -INFINITY}, {0, -FLT_MAX},
                                {FLT_MAX, -FLT_MAX},  {FLT_MAX, FLT_MAX},    {-1e30, -2e30}};
    for (int n = 0; n < 2 * VARIANTS * COUNT(biases); n++, free_tensors()) {
        const double *bias = biases[n / 2 / VARIANTS];
        call c = one_hot(n / 2 % VARIANTS, 1, 2, 1);
        /* Prefill loads a mask that its rows share in another way. */
        c.args.mask = TENSOR(F32, PLAIN, n % 2 ? c.args.q.shape[1] : 1, KEYS);
        const bandattn_tensor best = slice(c.args.mask, 1, BEST, 1);
        fill(&c.args.mask, bias[1]);
        fill(&best, bias[0]);
        CHECK_EXACT(&c);
    }
}

static void any_slope_softcap_and_sink(void) {
    const double values[] = {FLT_MAX, 1e30, 1e-30, 200};
    for (int n = 0; n < VARIANTS * COUNT(values); n++) {
        const double x = values[n / VARIANTS];
        call c = one_hot(n % VARIANTS, 1, 4, 1), capped = c, with_sink = c;
        c.args.alibi_slopes = LIST(F32, x);
        c.band.q_offset = bandattn_all(1000);
        CHECK_EXACT(&c);
        capped.args.softcap = x;
        CHECK_EXACT(&capped);
        with_sink.args.sinks = LIST(F32, x);
        CHECK_EXACT(&with_sink);
        with_sink.args.sinks = LIST(F32, -x);
        CHECK_EXACT(&with_sink);
    }
}

static void huge_and_tiny_values(void) {
    for (int n = 0; n < 2 * VARIANTS; n++) {
        call c = one_hot(n % VARIANTS, 0, 0, 0);
        fill(&c.args.v, n < VARIANTS ? 0x1p90 : 0x1p-90);
        attend(&c);
        CHECK(get(&c.args.out, 0) == get(&c.args.v, 0), "out is %g", get(&c.args.out, 0));
    }
}

static void the_last_position(void) {
    for (int n = 0; n < COUNT(shapes); n++) {
        call c = random_call((sizes){.sq = shapes[n].sq, .sk = 700, .dim = 8, .dtype = BF16});
        c.band.kv_origin = bandattn_all(BA_MAX_POSITION + 1 - 700);
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        c.band.left = bandattn_int_of(INT64_MAX);
        c.band.right = bandattn_int_of(0);
        c.band.chunk = c.band.sink_tokens = INT64_MAX;
        c.args.alibi_slopes = LIST(F32, 0.01);
        check_against_reference(&c);
    }
}

/* A bad query spoils its row, and a bad key or value its sequence's GQA group, and no more. */
static void nan_does_not_spread(void) {
    for (int n = 0; n < 24; n++, free_tensors()) {
        call clean = random_call((sizes){.sq = n & 1 ? 3 : 40,
                                         .sk = 70,
                                         .batch = 2,
                                         .heads = 4,
                                         .kv_heads = 2,
                                         .dim = 24,
                                         .dtype = n & 2 ? BF16 : F32});
        clean.band.window = 50;
        clean.band.align = BANDATTN_BOTTOM_RIGHT;
        attend(&clean);
        call c = with_new_outputs(&clean);
        const int which = n / 8;
        const bandattn_tensor spoiled[] = {c.args.q, c.args.k, c.args.v};
        const bandattn_tensor row =
            slice(slice(slice(spoiled[which], 0, 1, 1), 1, which ? 30 : 2, 1), 2, 1, 1);
        put(&row, 23, n & 4 ? NAN : INFINITY);
        attend(&c);

        const int64_t sq = c.args.q.shape[1];
        bool shows = false;
        for (int64_t e = 0; e < count_of(&c.args.out); e++) {
            const int64_t h = e / 24 % 4, i = e / 96 % sq, b = e / 96 / sq;
            const bool may = b == 1 && (which ? h / 2 == 1 : h == 1 && i == 2);
            shows |= !isfinite(get(&c.args.out, e));
            CHECK(may || get(&c.args.out, e) == get(&clean.args.out, e), "case %d spread", n);
        }
        CHECK(shows || !(n & 4), "case %d hid a NaN", n);
    }
}

int main(void) {
    const test tests[] = {TEST(any_scale),
                          TEST(very_negative_scores),
                          TEST(any_bias),
                          TEST(any_slope_softcap_and_sink),
                          TEST(huge_and_tiny_values),
                          TEST(the_last_position),
                          TEST(nan_does_not_spread)};
    return run_on_every_kernel(tests, COUNT(tests));
}
