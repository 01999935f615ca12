/* Keys that have no page, or that a ring has overwritten: a call is refused just if it sees one. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

/* By the definition, over a dense cache of the same length. */
static bool sees_any(call *dense, const bandattn_tensor *missing) {
    const int64_t *q = dense->args.q.shape, sk = count_of(missing);
    const bandattn_tensor scores = TENSOR(F64, PLAIN, 1, q[2], q[1], sk);
    CHECK(!bandattn_weights(args_of(dense), BANDATTN_SCORES, &scores, NULL), "refused");
    for (int64_t n = 0; n < count_of(&scores); n++)
        if (((double *)scores.data)[n] != -INFINITY && get(missing, n % sk) != 0) return true;
    return false;
}

/* Few keys are visible, so that about half of the calls see no missing one. */
static call sparse_call(int64_t sq, int64_t sk) {
    call c =
        random_call((sizes){.sq = sq, .sk = 1, .heads = 2, .kv_heads = 1, .dim = 1, .v_dim = 1});
    c.args.k.shape[1] = c.args.v.shape[1] = sk;
    c.args.k.stride[1] = c.args.v.stride[1] = 0;
    c.band.kv_len = bandattn_all(sk);
    const bool ranged = ONE_IN(2);
    if (ranged) c.band.key_range = TENSOR(I64, PLAIN, 1, sq, 2);
    for (int64_t i = 0; ranged && i < sq; i++) {
        put(&c.band.key_range, 2 * i, (double)random_int(0, sk));
        put(&c.band.key_range, 2 * i + 1, get(&c.band.key_range, 2 * i) + (double)PICK(1, 3, 70));
    }
    if (ranged && ONE_IN(2)) return c;
    c.args.mask = TENSOR(BOOL, ONE_IN(4) ? SPACED : PLAIN, PICK(1, 2), PICK(1, sq), sk);
    fill(&c.args.mask, 0);
    for (int64_t n = ranged ? sk / 4 : 3; n >= 0; n--)
        put(&c.args.mask, random_int(0, count_of(&c.args.mask) - 1), 1);
    return c;
}

static void refused_just_if_a_missing_key_is_seen(void) {
    int refused = 0, taken = 0;
    for (int seed = 0; seed < 300; seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        /* The longest caches span more than one window of the check. */
        const int64_t page = PICK(1, 1, 7, 100), pages = (seed % 25 ? 300 : 140000) / page;
        const int64_t sk = pages * page, kept = random_int(sk * 3 / 4, sk);
        call dense = sparse_call(PICK(1, 3), sk), c = dense;
        const bandattn_tensor missing = TENSOR(BOOL, PLAIN, sk);
        c.args.ring = seed % 3 == 0;
        c.args.k.shape[1] = c.args.v.shape[1] = c.args.ring ? kept : page;
        if (!c.args.ring) c.args.block_table = TENSOR(I32, PLAIN, 1, pages);
        for (int64_t n = 0; n < count_of(&c.args.block_table); n++)
            put(&c.args.block_table, n, ONE_IN(8) ? (double)PICK(-1, 1) : 0);
        for (int64_t j = 0; j < sk; j++)
            put(&missing, j, c.args.ring ? j < sk - kept : get(&c.args.block_table, j / page) != 0);

        if (sees_any(&dense, &missing)) {
            CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, c.args.ring ? "too small" : "block_table");
            refused++;
            continue;
        }
        dense = with_new_outputs(&dense);
        attend(&dense);
        attend(&c);
        CHECK(same_results(&dense, &c), "the bits differ");
        taken++;
    }
    CHECK(refused > 50 && taken > 50, "%d were refused and %d taken", refused, taken);
}

/* Positions 0..11 have passed through 4 slots, and the mask keeps 9 and 11. */
static void a_mask_may_hide_what_a_ring_has_overwritten(void) {
    call c = RAMP(.sq = 1, .sk = 4);
    c.args.ring = 1;
    c.band.kv_len = bandattn_all(12);
    c.args.mask = LIST(BOOL, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1);
    attend(&c);
    CHECK(get(&c.args.out, 0) == 3, "slots 1 and 3 give %g", get(&c.args.out, 0));
    put(&c.args.mask, 7, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "query 0 of sequence 0 sees position 7");
}

/* Testing each missing key against each query would take 2^42 steps, and so hours. */
static void millions_of_hidden_pages(void) {
    const int64_t size = 1 << 21, last = size - 1;
    call c = RAMP(.sq = size, .sk = 1, .dim = 1, .v_dim = 1);
    c.band.kv_len = bandattn_all(size);
    c.args.block_table = TENSOR(I32, PLAIN, 1, size); /* a new tensor holds -1 */
    put(&c.args.block_table, last, 0);
    c.args.mask = bandattn_tensor1(new_sparse((size_t)size), BOOL, size);
    put(&c.args.mask, last, 1);
    CHECK(!bandattn_check(test_context, args_of(&c), NULL), "refused with a mask");

    c.args.mask = (bandattn_tensor){0};
    c.band.key_range =
        bandattn_tensor3(LIST(I32, (double)last, (double)size).data, I32, 1, size, 2);
    c.band.key_range.stride[1] = 0;
    CHECK(!bandattn_check(test_context, args_of(&c), NULL), "refused with key_range");
}

int main(void) {
    const test tests[] = {TEST(refused_just_if_a_missing_key_is_seen),
                          TEST(a_mask_may_hide_what_a_ring_has_overwritten),
                          TEST(millions_of_hidden_pages)};
    return run_once(tests, COUNT(tests));
}
