/* Gradients of seeded random problems against the reference. */
#include "support/accuracy.h"
#include "support/draw.h"

static void any_problem(void) {
    for (int seed = 0; seed < trials(300); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = draw_call(draw_sizes(seed % 30 ? 700000 : 10000000));
        bandattn_gradients d = draw_gradients(&c);
        check_gradients(&c, &d);
    }
}

static void chains_of_several_tiles(void) {
    for (int seed = 0; seed < trials(10); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = draw_call((sizes){.sq = random_int(200, 400),
                                   .sk = random_int(200, 400),
                                   .batch = 1,
                                   .heads = 3,
                                   .kv_heads = 1,
                                   .dim = 8,
                                   .v_dim = 5,
                                   .dtype = (int32_t)PICK(F32, BF16)});
        bandattn_gradients d = draw_gradients(&c);
        check_gradients(&c, &d);
    }
}

static void every_remainder(void) {
    for (int n = 1; n <= 70; n++, free_tensors()) {
        call c = random_call(
            (sizes){.sq = n, .sk = 71 - n, .dim = n, .v_dim = 71 - n, .dtype = n % 2 ? BF16 : F32});
        bandattn_gradients d = all_gradients(&c);
        check_gradients(&c, &d);
    }
}

/* Scores past what an f32 LSE resolves, with and without a sink to match. */
static void large_scores(void) {
    for (int seed = 0; seed < trials(30); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = draw_call(draw_sizes(500000));
        c.args.scale =
            bandattn_real_of((double)PICK(-30, 10, 100) / sqrt((double)c.args.q.shape[3]));
        if (c.args.sinks.dtype) fill_normal(&c.args.sinks, 50);
        bandattn_gradients d = all_gradients(&c);
        check_gradients(&c, &d);
    }
}

int main(void) {
    const test tests[] = {TEST(any_problem), TEST(chains_of_several_tiles), TEST(every_remainder),
                          TEST(large_scores)};
    return run_on_every_kernel(tests, COUNT(tests));
}
