/* The band's ranges against the reference's key-by-key rules, and `weights` against the output. */
#include "support/generate.h"

static void ranges_match_the_rules(void) {
    for (int seed = 0; seed < trials(3000); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t batch = 2, sq = random_int(0, 12), sk = random_int(0, 30);
        call c = RAMP(.sq = sq, .sk = sk, .batch = batch, .dim = 1);
        c.band = generate_band(batch, sq, sk);
        const bandattn_tensor ranges =
            TENSOR(I64, (layout)random_int(0, LAYOUTS - 1), batch, sq, 4);
        const bandattn_tensor scores = TENSOR(F32, PLAIN, batch, 1, sq, sk);
        CHECK(!bandattn_key_ranges(&c.band, sk, &ranges, NULL) &&
                  !bandattn_weights(args_of(&c), BANDATTN_SCORES, &scores, NULL),
              "refused");
        for (int64_t row = 0; row < batch * sq; row++) {
            const double lo = get(&ranges, 4 * row), hi = get(&ranges, 4 * row + 1);
            const double sink_lo = get(&ranges, 4 * row + 2), sink_hi = get(&ranges, 4 * row + 3);
            double seen = 0;
            for (int64_t slot = 0; slot < sk; slot++) {
                const double j = (double)(per_seq_value(&c.band.kv_origin, row / sq, 0) + slot);
                const bool inside = (lo <= j && j < hi) || (sink_lo <= j && j < sink_hi);
                CHECK(inside == (get(&scores, row * sk + slot) == 0), "row %" PRId64 ", key %.0f",
                      row, j);
                seen += inside;
            }
            CHECK(seen == hi - lo + sink_hi - sink_lo, "the ranges overlap or leave the cache");
            CHECK((lo < hi || hi == 0) && (sink_hi == 0 || (sink_lo < sink_hi && sink_hi < lo)),
                  "the ranges are not in their normal form");
        }
    }
}

/* The band divides in 32 bits. */
static void chunks_at_the_limits(void) {
    const int64_t last = INT32_MAX - 1, wide = INT64_C(1) << 32;
    const struct {
        int64_t position, chunk, lo, hi;
    } cases[] = {{last, 1000, 2147483005, last + 1},
                 {last, last - 5, last, last + 1},
                 {last, wide, 5, last + 1},
                 {last, wide + 1, 5, last + 1},
                 {4, wide, 0, 0},
                 {-last, 3, 0, 0},
                 {-last, INT64_MAX, 0, 0}};
    for (int n = 0; n < COUNT(cases); n++) {
        bandattn_band band = BANDATTN_BAND_INIT;
        band.q_offset = bandattn_all(cases[n].position);
        band.kv_start = bandattn_all(5);
        band.chunk = cases[n].chunk;
        const bandattn_tensor range = TENSOR(I64, PLAIN, 1, 1, 4);
        CHECK(!bandattn_key_ranges(&band, last + 1, &range, NULL), "case %d is refused", n);
        CHECK(get(&range, 0) == (double)cases[n].lo && get(&range, 1) == (double)cases[n].hi,
              "case %d sees the keys from %.0f to %.0f", n, get(&range, 0), get(&range, 1));
    }
}

static void weights_leave_room_for_the_sink(void) {
    call c = RAMP(.sq = 1, .sk = 4);
    c.args.sinks = LIST(F32, log(4));
    c.args.mask = LIST(F32, 0, log(3), -INFINITY, 0);
    c.band.kv_len = bandattn_all(3);
    c.args.v = c.args.out = (bandattn_tensor){0};
    const bandattn_tensor weights = TENSOR(F32, PLAIN, 1, 1, 1, 4);
    const double wanted[][4] = {{0.125, 0.375, 0, 0}, {0, log(3), -INFINITY, -INFINITY}};
    for (int kind = BANDATTN_PROBABILITIES; kind <= BANDATTN_SCORES; kind++) {
        CHECK(!bandattn_weights(args_of(&c), kind, &weights, NULL), "refused");
        for (int j = 0; j < 4; j++)
            CHECK(get(&weights, j) == wanted[kind][j] ||
                      fabs(get(&weights, j) - wanted[kind][j]) < 1e-7,
                  "kind %d, key %d is %g", kind, j, get(&weights, j));
    }
}

int main(void) {
    const test tests[] = {TEST(ranges_match_the_rules), TEST(chunks_at_the_limits),
                          TEST(weights_leave_room_for_the_sink)};
    return run_once(tests, COUNT(tests));
}
