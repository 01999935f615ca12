/* Seeded random problems against the reference, with guard pages and NaN in unused slots. */
#include "support/accuracy.h"
#include "support/draw.h"

static void any_problem(void) {
    for (int seed = 0; seed < trials(700); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = draw_call(draw_sizes(seed % 20 ? 1500000 : 30000000));
        if (ONE_IN(4)) c.args.lse = (bandattn_tensor){0};
        check_against_reference(&c);
    }
}

/* Both kernels at every count of rows, keys and channels around their register tiles. */
static void every_remainder(void) {
    for (int n = 1; n <= 70; n++, free_tensors()) {
        for (int32_t dtype = F32; dtype <= BF16; dtype++) {
            call rows = random_call((sizes){.sq = n, .sk = 13, .dim = 5, .dtype = dtype});
            check_against_reference(&rows);
            for (int64_t sq = 3; sq < 20; sq += 16) {
                call c = random_call(
                    (sizes){.sq = sq, .sk = n, .dim = n, .v_dim = 71 - n, .dtype = dtype});
                check_against_reference(&c);
            }
        }
    }
}

static void long_caches(void) {
    for (int seed = 0; seed < trials(12); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = draw_call((sizes){.sq = PICK(1, 2, 9),
                                   .sk = random_int(5000, 20000),
                                   .batch = 1,
                                   .heads = 4,
                                   .kv_heads = 2,
                                   .dim = 16,
                                   .v_dim = 8,
                                   .dtype = (int32_t)PICK(F32, BF16)});
        check_against_reference(&c);
    }
}

int main(void) {
    const test tests[] = {TEST(any_problem), TEST(every_remainder), TEST(long_caches)};
    return run_on_every_kernel(tests, COUNT(tests));
}
