/* Sparse attention: lists of blocks of keys, with every other option. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

static void set_lists(call *c, bandattn_tensor lists, int64_t qb, int64_t kb) {
    c->args.key_blocks = lists;
    c->args.block_size[0] = qb;
    c->args.block_size[1] = kb;
}

/* Adds unsorted lists with repeats, padding and blocks past the keys. Keys that they leave out
 * become NaN. */
static void add_lists(call *c, int64_t qb, int64_t kb) {
    const int64_t *q = c->args.q.shape, sk = c->args.k.shape[1], blocks = sk / kb + 1;
    const int64_t batch = c->band.kv_origin.each.dtype ? q[0] : PICK(1, q[0]);
    const int64_t entries = random_int(ONE_IN(20) ? 0 : 1, PICK(3, blocks / 4 + 1, blocks + 2));
    const bandattn_tensor lists =
        TENSOR((int32_t)PICK(I32, I64), generate_layout(), batch, PICK(1, c->args.k.shape[2], q[2]),
               ba_ceil_div(q[1], qb), entries);
    for (int64_t n = 0, count = count_of(&lists); n < count; n++) {
        const int64_t first = per_seq_value(&c->band.kv_origin, n * batch / count, 0) / kb;
        put(&lists, n, ONE_IN(10) ? -1 : (double)ba_max(first + random_int(-1, blocks), 0));
    }
    set_lists(c, lists, qb, kb);
    poison_unused(c);
}

/* Every fourth has enough keys for several splits. */
static call generate_sparse_call(int seed) {
    seed_random((uint64_t)seed);
    call c = generate_call(seed % 4 ? generate_sizes(600000)
                                    : (sizes){.sq = PICK(1, 3, 7),
                                              .sk = random_int(900, 2500),
                                              .batch = 1,
                                              .heads = PICK(2, 6),
                                              .kv_heads = 2,
                                              .dim = 8,
                                              .v_dim = 8,
                                              .dtype = (int32_t)PICK(F32, BF16)});
    add_lists(&c, PICK(1, 1, 1, 2, 5, 16, 64, 1000), PICK(1, 1, 2, 3, 16, 64, 128, 200));
    return c;
}

static void any_problem_in_any_form(void) {
    for (int seed = 0; seed < trials(240); seed++, free_tensors()) {
        call dense = generate_sparse_call(seed);
        dense.args.invariant = ONE_IN(4);
        check_against_reference(&dense);
        call other = generate_form(&dense);
        attend(&other);
        CHECK(same_rows(&dense, &other), "the form changed the bits");
    }
}

static void any_gradients(void) {
    for (int seed = 0; seed < trials(120); seed++, free_tensors()) {
        call c = generate_sparse_call(seed);
        bandattn_gradients d = generate_gradients(&c);
        check_gradients(&c, &d);
    }
}

/* The reference is not the witness here: a row's output is the mean of its keys' positions + 1. */
static void known_answers(void) {
    call c = RAMP(.sq = 3, .sk = 10, .dim = 1);
    bandattn_tensor lists = LIST(I64, 2, -1, 0, 2, /* and for the last query */ 3, 1e15, -1, 1);
    set_lists(&c, bandattn_tensor4(lists.data, I64, 1, 1, 2, 4), 2, 3);
    const double unbounded[] = {5, 5, 6.25}, causal[] = {3.25, 4.2, 5};
    attend(&c);
    for (int i = 0; i < 3; i++)
        CHECK(fabs(get(&c.args.out, i) - unbounded[i]) < 1e-5, "row %d is %g", i,
              get(&c.args.out, i));
    c.band.causal = 1;
    c.band.q_offset = bandattn_all(6);
    attend(&c);
    for (int i = 0; i < 3; i++)
        CHECK(fabs(get(&c.args.out, i) - causal[i]) < 1e-5, "row %d is %g", i, get(&c.args.out, i));
}

/* Each list twice, the second time backwards, and then more padding. */
static bandattn_tensor with_repeats(const bandattn_tensor *lists) {
    const int64_t *shape = lists->shape, n = shape[3];
    const bandattn_tensor longer = TENSOR(I64, PLAIN, shape[0], shape[1], shape[2], 2 * n + 700);
    fill(&longer, -1);
    for (int64_t at = 0; at < count_of(lists); at++) {
        put(&longer, at / n * longer.shape[3] + n - 1 - at % n, get(lists, at));
        put(&longer, at / n * longer.shape[3] + n + at % n, get(lists, at));
    }
    return longer;
}

static void same_bits_for_any_order_and_threads(void) {
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_sparse_call(2 * seed);
        const bandattn_gradients d = all_gradients(&c), other_d = with_new_gradients(&d, 0);
        attend(&c);
        differentiate(&c, &d);
        call other = with_new_outputs(&c);
        other.args.key_blocks = with_repeats(&c.args.key_blocks);
        bandattn_context *context = context_with((int32_t)PICK(1, 2, 9));
        CHECK(!bandattn_attention(context, args_of(&other), NULL) &&
                  !bandattn_backward(context, args_of(&other), &other_d, NULL),
              "refused");
        CHECK(same_results(&c, &other) && same_gradients(&d, &other_d), "the bits changed");
        bandattn_context_destroy(context);
    }
}

/* Large enough for threads to share the keys of a tile, and the tiles of a chain. */
static void long_lists(void) {
    const int64_t shapes[][4] = {{1, 8, 1, 1}, {1, 40, 1, 64}, {300, 2, 300, 16}, {40, 4, 1, 1}};
    for (int n = 0; n < COUNT(shapes); n++, free_tensors()) {
        seed_random((uint64_t)n);
        const int64_t sq = shapes[n][0], qb = shapes[n][2], kb = shapes[n][3];
        const int64_t sk = sq == 1 ? 6000 : 700;
        call c = random_call(
            (sizes){.sq = sq, .sk = sk, .heads = shapes[n][1], .dim = sq == 1 ? 32 : 8});
        const bandattn_tensor lists = TENSOR(I32, PLAIN, 1, 1, sq / qb, sk / kb / 2);
        for (int64_t at = 0; at < count_of(&lists); at++)
            put(&lists, at, (double)random_int(0, sk / kb));
        set_lists(&c, lists, qb, kb);
        check_against_reference(&c);
        bandattn_gradients d = all_gradients(&c);
        check_gradients(&c, &d);
    }
}

static void invariant_between_prefill_and_decode(void) {
    for (int seed = 0; seed < trials(8); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t sq = PREFILL_ROWS, sk = 1500;
        call whole = random_call((sizes){.sq = sq,
                                         .sk = sk,
                                         .heads = PICK(2, 6),
                                         .kv_heads = 2,
                                         .dim = 24,
                                         .dtype = (int32_t)PICK(F32, BF16)});
        whole.args.invariant = whole.band.causal = 1;
        whole.band.align = BANDATTN_BOTTOM_RIGHT;
        const int64_t qb = seed % 2 ? 1 : sq;
        add_lists(&whole, qb, PICK(1, 7));
        attend(&whole);
        const call parts = with_new_outputs(&whole);
        for (int64_t i = 0; i < sq; i++) {
            call step = parts;
            step.args.q = slice(parts.args.q, 1, i, 1);
            step.args.out = slice(parts.args.out, 1, i, 1);
            step.args.lse = slice(parts.args.lse, 2, i, 1);
            step.args.key_blocks = slice(parts.args.key_blocks, 2, i / qb, 1);
            step.band.kv_len = bandattn_all(sk - sq + 1 + i);
            attend(&step);
        }
        CHECK(same_results(&whole, &parts), "decode differs from prefill");
    }
}

/* One key and one element of the mask stand for 2^31 - 1. A pass over them would take minutes. */
static void the_workspace_and_the_work_follow_the_lists(void) {
    call c = RAMP(.sq = 64, .sk = 1, .heads = 4, .dim = 4);
    c.args.k.shape[1] = c.args.v.shape[1] = BA_MAX_POSITION;
    c.args.k.stride[1] = c.args.v.stride[1] = 0;
    c.args.mask = LIST(F32, 0);
    const bandattn_tensor lists = TENSOR(I32, PLAIN, 1, 1, 64, 5);
    for (int64_t n = 0; n < count_of(&lists); n++)
        put(&lists, n, (double)(BA_MAX_POSITION - 1 - n * 6000000));
    set_lists(&c, lists, 1, 1);
    uint64_t size = 0;
    CHECK(!bandattn_workspace_size(test_context, args_of(&c), &size, NULL) && size < 16 << 20,
          "the workspace has %" PRIu64 " bytes", size);
    attend(&c);
    for (int64_t n = 0; n < count_of(&c.args.lse); n++)
        CHECK(fabs(get(&c.args.lse, n) - log(5)) < 1e-6, "a row does not see 5 keys");
}

static void bad_lists_are_refused(void) {
    call good = random_call((sizes){.sq = 5, .sk = 8, .batch = 3, .heads = 6, .kv_heads = 2}), c;
    set_lists(&good, TENSOR(I32, PLAIN, 3, 2, 3, 2), 2, 4);
    fill(&good.args.key_blocks, 1);
#define CHECK_CHANGE(change, status, words) (c = good, change, CHECK_REFUSED(&c, status, words))
    CHECK_CHANGE(c.args.key_blocks.shape[0] = 2, BANDATTN_BAD_VALUE, "1 or B = 3");
    CHECK_CHANGE(c.args.key_blocks.shape[1] = 3, BANDATTN_BAD_VALUE, "1, Hk = 2 or H = 6");
    CHECK_CHANGE(c.args.key_blocks.shape[2] = 2, BANDATTN_BAD_VALUE, "blocks of 2 need 3");
    CHECK_CHANGE(c.args.key_blocks.rank = 3, BANDATTN_BAD_VALUE, "(B, heads, ceil(Sq / qb), n)");
    CHECK_CHANGE(c.args.key_blocks.dtype = F32, BANDATTN_BAD_TYPE, "key_blocks");
    CHECK_CHANGE(c.args.key_blocks.data = c.args.out.data, BANDATTN_BAD_VALUE, "key_blocks");
    CHECK_CHANGE(c.args.block_size[1] = 0, BANDATTN_BAD_VALUE, "block_size is (2, 0)");
    CHECK_CHANGE(set_lists(&c, c.args.key_blocks, 0, 0), BANDATTN_BAD_VALUE, "without block_size");
    CHECK_CHANGE(c.args.key_blocks = (bandattn_tensor){0}, BANDATTN_BAD_VALUE,
                 "without key_blocks");
    put(&good.args.key_blocks, 35, -2);
    CHECK_REFUSED(&good, BANDATTN_BAD_VALUE, "-2 at entry 1 of the list for query 4 and head 3");
    CHECK(untouched(&good.args.out), "a refused call wrote its output");
}

static void a_listed_key_must_be_in_the_cache(void) {
    call c = random_call((sizes){.sq = 1, .sk = 12});
    const bandattn_tensor list = LIST(I32, 0, 9);
    set_lists(&c, bandattn_tensor4(list.data, I32, 1, 1, 1, 2), 1, 1);
    poison_unused(&c);
    call paged = with_pages(&c, 4), ring = with_ring(&c, 0);
    attend(&paged);
    attend(&ring);
    ring.band.kv_len = bandattn_all(13);
    CHECK_REFUSED(&ring, BANDATTN_BAD_VALUE, "sees position 0");
    put(&list, 0, 5);
    attend(&ring);
    CHECK_REFUSED(&paged, BANDATTN_BAD_VALUE, "block_table[0][1] is -1: it holds position 5");
}

int main(void) {
    const test tests[] = {TEST(known_answers),
                          TEST(any_problem_in_any_form),
                          TEST(any_gradients),
                          TEST(same_bits_for_any_order_and_threads),
                          TEST(long_lists),
                          TEST(invariant_between_prefill_and_decode),
                          TEST(the_workspace_and_the_work_follow_the_lists),
                          TEST(bad_lists_are_refused),
                          TEST(a_listed_key_must_be_in_the_cache)};
    return run_on_every_kernel(tests, COUNT(tests));
}
