/* A sequence's result has the same bits whatever else changes. */
#include <fenv.h>

#include "support/accuracy.h"
#include "support/generate.h"

/* Long enough for several splits, and small enough in rows that threads must share the keys. */
static call generate_long_call(int seed) {
    seed_random((uint64_t)seed);
    if (seed % 3 == 0) return generate_call(generate_sizes(5000000));
    const int64_t kv_heads = PICK(1, 2, 3), dim = PICK(16, 24);
    return generate_call((sizes){.sq = PICK(1, 1, 3, 10, PREFILL_ROWS / 4 + 1),
                                 .sk = random_int(600, 6000),
                                 .batch = PICK(1, 2),
                                 .heads = kv_heads * PICK(1, 4),
                                 .kv_heads = kv_heads,
                                 .dim = dim,
                                 .v_dim = dim,
                                 .dtype = (int32_t)PICK(F32, BF16)});
}

/* The worker that runs first takes every task, so this varies the plan and not the order. */
static void serial_parallel_for(void *calls, int32_t count, bandattn_task task, void *data) {
    volatile float tiny = 0x1p-126f;
    CHECK(tiny / 2 > 0,
          "the host's parallel-for was called with subnormals flushed, which new threads inherit");
    ++*(int *)calls;
    while (count--)
        task(data, count);
}

/* Returns how often the host's parallel-for was used. */
static int check_thread_counts(call *c) {
    const int32_t counts[] = {1, 2, 7, 64};
    int host_calls = 0;
    attend(c);
    for (int i = 0; i < COUNT(counts); i++) {
        bandattn_context *context =
            host_context(counts[i], counts[i] > 2 ? serial_parallel_for : NULL, &host_calls);
        call other = with_new_outputs(c);
        CHECK(!bandattn_attention(context, args_of(&other), NULL), "refused");
        CHECK(same_results(c, &other), "%d threads differ from 3", counts[i]);
        bandattn_context_destroy(context);
    }
    return host_calls;
}

static void same_bits_for_any_thread_count(void) {
    int host_calls = 0;
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_long_call(seed);
        host_calls += check_thread_counts(&c);
    }
    CHECK(host_calls > 0, "the host's parallel-for was never used");
}

/* About 70 splits make a merge tree of seven levels, which each thread count cuts at another. */
static void same_bits_in_a_deep_merge_tree(void) {
    call c = random_call((sizes){.sq = 1, .sk = 36000, .heads = 8, .dim = 16});
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    check_thread_counts(&c);
    c.band.window = 30000;
    c.band.sink_tokens = 4;
    check_thread_counts(&c);
}

/* AMX gives a sequence of many rows longer splits, but not with `invariant`. */
static void same_bits_with_long_splits(void) {
    if (!(test_features & BA_CPU_AMX_BF16)) return;
    call c = random_call(
        (sizes){.sq = 128, .sk = 2300, .heads = 4, .kv_heads = 1, .dim = 8, .dtype = BF16});
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    c.band.window = 900;
    check_thread_counts(&c);
    check_results(&c);

    c.args.invariant = 1;
    attend(&c);
    call last = c;
    last.args.q = slice(c.args.q, 1, 127, 1);
    last.args.out = slice(c.args.out, 1, 127, 1);
    last.args.lse = slice(c.args.lse, 2, 127, 1);
    call alone = with_new_outputs(&last);
    attend(&alone);
    CHECK(same_results(&last, &alone), "the last token differs alone");
}

/* More threads give a task fewer KV heads, and each head's mask starts at another key. */
static void same_bits_with_a_mask_for_each_head(void) {
    call c = random_call((sizes){.sq = 1, .sk = 2000, .heads = 8, .kv_heads = 8});
    c.args.mask = TENSOR(BOOL, PLAIN, 1, 8, 1, 2000);
    for (int64_t n = 0; n < count_of(&c.args.mask); n++)
        put(&c.args.mask, n, n % 2000 % 128 >= n / 2000 * 9);
    check_thread_counts(&c);
}

static bandattn_tensor sequence_of(bandattn_tensor t, int batch_rank, int64_t b) {
    return t.rank == batch_rank && t.shape[0] > 1 ? slice(t, 0, b, 1) : t;
}

static void same_bits_alone_and_in_a_batch(void) {
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_long_call(seed);
        c.args.dropout = 0; /* the dropout mask depends on the sequence's index */
        attend(&c);
        const int64_t b = c.args.q.shape[0] - 1;
        call part = c;
        bandattn_tensor *batched[] = {&part.args.q, &part.args.k, &part.args.v, &part.args.out,
                                      &part.args.mask};
        bandattn_per_seq *lengths[] = {&part.band.q_offset, &part.band.q_len, &part.band.kv_start,
                                       &part.band.kv_len, &part.band.kv_origin};
        for (int i = 0; i < 5; i++) {
            *batched[i] = sequence_of(*batched[i], 4, b);
            lengths[i]->each = sequence_of(lengths[i]->each, 1, b);
        }
        part.args.lse = sequence_of(c.args.lse, 3, b);
        part.args.alibi_slopes = sequence_of(c.args.alibi_slopes, 2, b);
        part.band.key_range = sequence_of(c.band.key_range, 3, b);
        call alone = with_new_outputs(&part);
        attend(&alone);
        CHECK(same_results(&part, &alone), "a sequence differs alone");
    }
}

static bandattn_tensor with_room(const bandattn_tensor *t, int64_t before, int64_t after) {
    const bandattn_tensor big = TENSOR(t->dtype, (layout)random_int(0, LAYOUTS - 1), t->shape[0],
                                       before + t->shape[1] + after, t->shape[2], t->shape[3]);
    const bandattn_tensor middle = slice(big, 1, before, t->shape[1]);
    copy_into(&middle, t);
    return big;
}

/* More slots, more padded queries, left padding and another layout. */
static void same_bits_for_any_capacity_or_padding(void) {
    for (int seed = 0; seed < trials(40); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const sizes s = {.sq = PICK(1, 3, 12, PREFILL_ROWS / 2 + 1),
                         .sk = random_int(30, 2500),
                         .heads = 4,
                         .kv_heads = 2,
                         .dim = PICK(16, 20),
                         .dtype = (int32_t)PICK(F32, F16, BF16)};
        call c = random_call(s);
        c.band.causal = 1;
        c.band.window = PICK(0, 100, 700);
        c.band.sink_tokens = PICK(0, 4);
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        attend(&c);

        call roomy = c;
        const int64_t padding = random_int(0, 600), spare = random_int(0, 2000);
        roomy.args.q = with_room(&c.args.q, 0, 40);
        roomy.args.k = with_room(&c.args.k, padding, spare);
        roomy.args.v = with_room(&c.args.v, padding, spare);
        roomy.args.out = new_tensor(F32, PLAIN, 4, roomy.args.q.shape);
        roomy.args.lse = TENSOR(F32, PLAIN, 1, 4, s.sq + 40);
        roomy.band.q_len = bandattn_all(s.sq);
        roomy.band.kv_start = bandattn_all(padding);
        roomy.band.kv_len = bandattn_all(padding + s.sk);
        attend(&roomy);
        roomy.args.out.shape[1] = roomy.args.lse.shape[2] = s.sq;
        CHECK(same_results(&c, &roomy), "capacity or padding changed the bits");
    }
}

static void same_bits_in_any_rounding_mode(void) {
    call c = random_call((sizes){.sq = 20, .sk = 100}), other = with_new_outputs(&c);
    c.args.softcap = other.args.softcap = 7;
    attend(&c);
    fesetround(FE_UPWARD);
    attend(&other);
    CHECK(fegetround() == FE_UPWARD, "the caller's rounding mode was lost");
    fesetround(FE_TONEAREST);
    CHECK(same_results(&c, &other), "the rounding mode changed the bits");
    volatile float tiny = 0x1p-126f;
    CHECK(tiny / 2 > 0, "the caller's thread was left flushing subnormals");
}

int main(void) {
    const test tests[] = {
        CPU_TEST(same_bits_for_any_thread_count), CPU_TEST(same_bits_in_a_deep_merge_tree),
        CPU_TEST(same_bits_with_long_splits),     CPU_TEST(same_bits_with_a_mask_for_each_head),
        TEST(same_bits_alone_and_in_a_batch),     TEST(same_bits_for_any_capacity_or_padding),
        CPU_TEST(same_bits_in_any_rounding_mode)};
    return run_on_every_kernel(tests, COUNT(tests));
}
