/* Packed batches, pages and rings give the bits of the dense call, which is held to the reference.
 */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

static void any_form(void) {
    for (int seed = 0; seed < trials(300); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call dense = generate_call(generate_sizes(seed % 10 ? 1500000 : 10000000));
        dense.args.invariant = ONE_IN(4);
        check_against_reference(&dense);
        call other = generate_form(&dense);
        attend(&other);
        CHECK(same_rows(&dense, &other), "the form changed the bits");
        CHECK(surroundings_untouched(&other.args.out) && surroundings_untouched(&other.args.lse),
              "bytes around an output were written");
        CHECK(!bandattn_reference(args_of(&dense), NULL) &&
                  !bandattn_reference(args_of(&other), NULL) && same_rows(&dense, &other),
              "the form changed the reference");
    }
}

static void any_form_across_splits(void) {
    for (int seed = 0; seed < trials(25); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call dense = generate_call((sizes){.sq = PICK(1, 3, 12, PREFILL_ROWS / 2 + 1),
                                           .sk = random_int(1100, 4000),
                                           .batch = 2,
                                           .heads = 4,
                                           .kv_heads = 2,
                                           .dim = 16,
                                           .v_dim = 16,
                                           .dtype = (int32_t)PICK(F32, BF16)});
        attend(&dense);
        call other = generate_form(&dense);
        attend(&other);
        CHECK(same_rows(&dense, &other), "the form changed the bits");
    }
}

/* Chunks of any size, down to single tokens, against one prefill. */
static void invariant_in_any_chunking(void) {
    for (int seed = 0; seed < trials(16); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t sk = PICK(560, 1060, 2080), sq = 90, dim = PICK(8, 20, 136);
        call whole = random_call((sizes){.sq = sq,
                                         .sk = sk,
                                         .heads = PICK(2, 6),
                                         .kv_heads = 2,
                                         .dim = dim,
                                         .v_dim = 24,
                                         .dtype = (int32_t)PICK(F32, F16, BF16, BF16)});
        whole.args.invariant = whole.band.causal = 1;
        whole.band.align = BANDATTN_BOTTOM_RIGHT;
        whole.band.window = PICK(0, 0, 40, 600);
        whole.band.sink_tokens = PICK(0, 4);
        whole.band.kv_start = bandattn_all(PICK(0, 0, 13));
        whole.args.softcap = (double)PICK(0, 0, 3);
        const bandattn_tensor per_head = TENSOR(F32, PLAIN, whole.args.q.shape[2]);
        fill_normal(&per_head, 0.01);
        if (ONE_IN(2)) whole.args.sinks = per_head;
        if (ONE_IN(3)) whole.args.alibi_slopes = per_head;
        attend(&whole);

        const call parts = with_new_outputs(&whole);
        for (int64_t begin = 0, count; begin < sq; begin += count) {
            count = ba_min(PICK(1, 1, 1, 2, 7, 30), sq - begin);
            call step = parts;
            step.args.q = slice(parts.args.q, 1, begin, count);
            step.args.out = slice(parts.args.out, 1, begin, count);
            step.args.lse = slice(parts.args.lse, 2, begin, count);
            step.band.kv_len = bandattn_all(sk - sq + begin + count);
            attend(&step);
        }
        CHECK(same_results(&whole, &parts), "the chunking changed the bits");
    }
}

/* The decode kernel has a micro-kernel for each count of rows, and hands over to prefill at last.
 */
static void invariant_at_every_count_of_rows(void) {
    enum { SQ = 70, SK = 340 };
    for (int32_t dtype = F32; dtype <= BF16; dtype++, free_tensors()) {
        seed_random((uint64_t)dtype);
        call whole = random_call((sizes){.sq = SQ, .sk = SK, .dim = 40, .dtype = dtype});
        whole.args.invariant = whole.band.causal = 1;
        whole.band.align = BANDATTN_BOTTOM_RIGHT;
        check_against_reference(&whole);
        for (int64_t rows = 1; rows < SQ; rows++) {
            call last = whole;
            last.args.q = slice(whole.args.q, 1, SQ - rows, rows);
            last.args.out = slice(whole.args.out, 1, SQ - rows, rows);
            last.args.lse = slice(whole.args.lse, 2, SQ - rows, rows);
            call step = with_new_outputs(&last);
            attend(&step);
            CHECK(same_results(&last, &step), "a step of %" PRId64 " rows has other bits", rows);
        }
    }
}

static void check_row(call *c, int64_t row, double out, double keys) {
    attend(c);
    const double got = get(&c->args.out, row * 64), lse = get(&c->args.lse, row);
    CHECK(fabs(got - out) <= 1e-6 * out && (lse == log(keys) || fabs(lse - log(keys)) < 1e-6),
          "row %" PRId64 " gives %g with LSE %g, not %g from %g keys", row, got, lse, out, keys);
}

static call paged_ramp(void) {
    call c = RAMP(.sq = 1, .sk = 130);
    const bandattn_tensor values = c.args.v;
    c.args.k = c.args.v = TENSOR(F32, PLAIN, 3, 48, 1, 64);
    c.args.block_table = bandattn_tensor2(LIST(I32, 2, 0, 1).data, I32, 1, 3);
    for (int64_t n = 0; n < count_of(&values); n++)
        put(&c.args.v, (n + (int64_t)96 * 64) % count_of(&c.args.v), get(&values, n));
    c.band.kv_len = bandattn_all(130);
    return c;
}

static void stated_cases(void) {
    call c = RAMP(.sq = 1, .sk = 32);
    c.band.kv_len = bandattn_all(19);
    poison_unused(&c);
    c = with_pages(&c, 16);
    check_row(&c, 0, 10, 19);

    c = paged_ramp();
    check_row(&c, 0, 65.5, 130);

    c = RAMP(.sq = 6, .sk = 6);
    c.args.q = bandattn_tensor3(c.args.q.data, F32, 6, 1, 64);
    c.args.k = bandattn_tensor3(c.args.k.data, F32, 6, 1, 64);
    c.args.v = bandattn_tensor3(c.args.v.data, F32, 6, 1, 64);
    c.args.out = TENSOR(F32, PLAIN, 6, 1, 64);
    c.args.lse = TENSOR(F32, PLAIN, 1, 6);
    c.args.cu_seqlens_q = LIST(I32, 0, 2, 4);
    const double outs[] = {1.5, 1.5, 3.5, 3.5, 0, 0};
    for (int row = 0; row < 6; row++)
        check_row(&c, row, outs[row], row < 4 ? 2 : 0);
    c.band.window = 1; /* packed self-attention needs no alignment */
    check_row(&c, 3, 4, 1);
    c.args.cu_seqlens_k = c.args.cu_seqlens_q;
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "does not guess");
}

/* Two sequences share a page that lies 12 GiB into the pool, or on a GPU 5 GiB. */
static void shared_pages_in_a_huge_pool(void) {
    const int32_t pages = test_on_gpu ? 5 << 18 : 3 << 20;
    call c = RAMP(.sq = 1, .sk = 32, .batch = 2);
    const bandattn_tensor added = slice(c.args.v, 0, 0, 1);
    c.args.k = c.args.v = bandattn_tensor4(new_sparse((size_t)pages * 4096), F32, pages, 16, 1, 64);
    c.args.block_table =
        bandattn_tensor2(LIST(I32, pages - 1, 1 << 20, pages - 1, -1).data, I32, 2, 2);
    c.band.kv_len.each = LIST(I32, 32, 16);
    const bandattn_append_args append = {sizeof append, .k_cache = c.args.k, .k = added,
                                         .at = bandattn_all(0),
                                         .block_table = slice(c.args.block_table, 0, 0, 1)};
    CHECK(!bandattn_append(test_context, &append, NULL), "refused");
    check_row(&c, 0, 16.5, 32);
    check_row(&c, 1, 8.5, 16);
}

#define REFUSES(words, ...)                                                                 \
    do {                                                                                    \
        call c = good;                                                                      \
        __VA_ARGS__;                                                                        \
        CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, words);                                       \
        CHECK(bandattn_check(test_context, args_of(&c), NULL) && untouched(&good.args.out), \
              "check passed it, or out was written");                                       \
    } while (0)
#define TABLE(...) c.args.block_table.data = LIST(I32, __VA_ARGS__).data

static void bad_tables_lengths_and_rings(void) {
    call good = paged_ramp();
    CHECK(!bandattn_check(test_context, args_of(&good), NULL), "check refused a good call");
    REFUSES("block_table[0][1] is -1: it holds position 48", TABLE(2, -1, 1));
    REFUSES("block_table[0][2] is 3", TABLE(2, 0, 3));
    REFUSES("kv_len is 145: it must be 0 to 144, where the block table ends",
            c.band.kv_len = bandattn_all(145));
    REFUSES("kv_len is not given: a paged cache needs it", c.band.kv_len = (bandattn_per_seq){0});
    REFUSES("block_table has shape (3, 1)",
            c.args.block_table = bandattn_tensor2(c.args.block_table.data, I32, 3, 1));
    REFUSES("k has page size 0", c.args.k.shape[1] = 0);
    REFUSES("mask has 2 keys on its last axis", c.args.mask = LIST(BOOL, 1, 1));
    REFUSES("cu_seqlens_k and block_table", c.args.cu_seqlens_k = LIST(I32, 0, 1));

    good = RAMP(.sq = 3, .sk = 10);
    good.args.ring = 1;
    good.band.kv_len = bandattn_all(1000);
    good.band.align = BANDATTN_BOTTOM_RIGHT;
    good.band.window = 8;
    CHECK(!bandattn_check(test_context, args_of(&good), NULL), "W + n - 1 slots must do");
    REFUSES("the ring is too small: query 0 of sequence 0 sees position 989", c.band.window = 9);
    REFUSES("sees position 0", c.band.sink_tokens = 1);
    REFUSES("a ring needs it", c.band.kv_len = (bandattn_per_seq){0});

    good = RAMP(.sq = 3, .sk = 4, .batch = 2);
    good = with_packed_keys(&good);
    good = with_packed_queries(&good);
    REFUSES("cu_seqlens_q[2] is 2, after 3: cumulative lengths must not decrease",
            c.args.cu_seqlens_q = LIST(I32, 0, 3, 2));
    REFUSES("cu_seqlens_q[0] is 1: it must be 0", c.args.cu_seqlens_q = LIST(I32, 1, 3, 6));
    REFUSES("cu_seqlens_k[2] is 13: it must be at most 12",
            c.args.cu_seqlens_k = LIST(I32, 0, 4, 13));
    REFUSES("cu_seqlens_k has shape (2)", c.args.cu_seqlens_k = LIST(I32, 0, 4));
    REFUSES("cu_seqlens_q is empty", c.args.cu_seqlens_q.shape[0] = 0);
    REFUSES("kv_len[0] is 4: it must be 0 to 3", c.args.cu_seqlens_k = LIST(I32, 0, 3, 8));
    REFUSES("mask has rank 4: it must have rank 3 or less, (H, T, Sk) with cu_seqlens_q",
            c.args.mask = TENSOR(BOOL, PLAIN, 1, 1, 1, 4));
    REFUSES("mask has 3 keys on its last axis", c.args.mask = LIST(BOOL, 1, 1, 1));
    REFUSES("give cu_seqlens_k", c.args.cu_seqlens_k = (bandattn_tensor){0},
            c.args.k.shape[0] = c.args.v.shape[0] = 5);
}

int main(void) {
    const test tests[] = {TEST(any_form),
                          TEST(any_form_across_splits),
                          TEST(invariant_in_any_chunking),
                          CPU_TEST(invariant_at_every_count_of_rows),
                          TEST(stated_cases),
                          TEST(shared_pages_in_a_huge_pool),
                          CPU_TEST(bad_tables_lengths_and_rings)};
    return run_on_every_kernel(tests, COUNT(tests));
}
