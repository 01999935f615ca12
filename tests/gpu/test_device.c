/* Tests of what only the GPU back end has: every width of the MMA kernels, split-KV decode,
 * workspaces, and lengths that the host cannot check. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

static void every_width_at_any_start(void) {
    const int64_t dims[][2] = {{48, 48},   {64, 64},   {80, 80},   {112, 112},
                               {128, 128}, {256, 256}, {512, 512}, {576, 512}};
    for (int n = 0; n < 3 * COUNT(dims); n++, free_tensors()) {
        const int64_t start = (int64_t[]){0, 137, 211}[n % 3],
                      sq = (int64_t[]){20, 1, 7}[(n + n / 3) % 3];
        call c = random_call((sizes){.sq = sq,
                                     .sk = start + sq + 9,
                                     .heads = 4,
                                     .dim = dims[n / 3][0],
                                     .v_dim = dims[n / 3][1],
                                     .dtype = (int32_t)PICK(F32, F16, BF16)});
        c.args.compute = c.args.q.dtype == F32 ? F16 : 0;
        c.args.out = new_tensor(c.args.q.dtype, PLAIN, 4, c.args.out.shape);
        c.band.causal = 1;
        c.band.window = n % 2 ? 96 : 0;
        c.band.q_offset = bandattn_all(start);
        poison_unused(&c);
        check_against_reference(&c);
        bandattn_gradients d = all_gradients(&c);
        d.d_k = new_tensor(c.args.k.dtype, PLAIN, 4, d.d_k.shape);
        if (dims[n / 3][0] <= 256) check_gradients(&c, &d);
    }
}

/* Long enough for the interior loop. In pages, the same call runs on the general instantiation. */
static void the_interior_of_plain_calls(void) {
    for (int n = 0; n < 6; n++, free_tensors()) {
        call c = random_call((sizes){.sq = 70,
                                     .sk = 450,
                                     .heads = 2,
                                     .dim = (int64_t[]){24, 128, 72}[n % 3],
                                     .v_dim = n == 2 ? 16 : 0,
                                     .dtype = n % 2 ? F16 : BF16});
        c.band.causal = n != 0;
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        c.band.kv_start = bandattn_all((int64_t)n * 3);
        c.band.window = n == 3 ? 330 : n == 4 ? 90 : 0;
        c.band.sink_tokens = n == 4 ? 200 : 0;
        c.band.chunk = n == 5 ? 400 : 0;
        poison_unused(&c);
        check_against_reference(&c);
        call paged = with_pages(&c, 16);
        attend(&paged);
        CHECK(same_results(&c, &paged), "the plain instantiation has other bits");
        bandattn_gradients d = all_gradients(&c);
        d.d_out = copy_of(&d.d_out, c.args.q.dtype, PLAIN); /* so that it too is copied by stride */
        check_gradients(&c, &d);
    }
}

/* NaN in a block that was multiplied would show, since a weight of 0 does not cancel it. */
static void hidden_blocks_are_skipped(void) {
    for (int n = 0; n < 7; n++, free_tensors()) {
        const int64_t sq = n % 2 ? 40 : 2, sk = 400;
        call c = random_call((sizes){.sq = sq, .sk = sk, .dim = 16, .dtype = BF16});
        if (n >= 4 && sq == 2) c.args.compute = F32;
        if (n % 4 < 2) {
            c.args.mask = TENSOR(BOOL, PLAIN, sq, sk);
            for (int64_t at = 0; at < sq * sk; at++)
                put(&c.args.mask, at, at % sk == 127 - at / sk || at % sk >= 320 + at / sk);
        } else {
            c.band.key_range = TENSOR(I32, PLAIN, 1, sq, 2);
            for (int64_t at = 0; at < 2 * sq; at++)
                put(&c.band.key_range, at, (double[]){5, 128, 383, 390}[at % 4]);
        }
        const bandattn_tensor k = slice(c.args.k, 1, 128, 192), v = slice(c.args.v, 1, 128, 192);
        fill(&k, NAN);
        fill(&v, NAN);
        check_against_reference(&c);
        bandattn_gradients d = all_gradients(&c);
        if (n < 4) check_gradients(&c, &d);
    }
}

static void f32_decode_over_a_16_bit_cache(void) {
    for (int seed = 0; seed < trials(40); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = generate_call((sizes){.sq = PICK(1, 1, 3),
                                       .sk = random_int(1, 700),
                                       .batch = 2,
                                       .heads = PICK(2, 8, 40),
                                       .kv_heads = 2,
                                       .dim = PICK(5, 64, 128),
                                       .v_dim = PICK(3, 72, 128),
                                       .dtype = F32});
        const int32_t type = (int32_t)PICK(F16, BF16);
        c.args.k = copy_of(&c.args.k, type, generate_layout());
        c.args.v = copy_of(&c.args.v, type, generate_layout());
        c.args.compute = F32;
        check_against_reference(&c);
        call other = generate_form(&c);
        attend(&other);
        CHECK(same_rows(&c, &other), "the form changed the bits");
    }
}

/* A decode call's bits depend neither on the cache's capacity nor on a prefill beside it. */
static void decode_beside_prefill(void) {
    call both = random_call(
        (sizes){.sq = 40, .sk = 12000, .batch = 2, .heads = 2, .dim = 8, .dtype = BF16});
    both.band.causal = 1;
    both.band.align = BANDATTN_BOTTOM_RIGHT;
    both.band.q_len.each = LIST(I32, 1, 40);
    both.band.kv_len.each = LIST(I32, 9000, 50);
    check_against_reference(&both);

    call part = both;
    part.args.q = slice(slice(both.args.q, 0, 0, 1), 1, 0, 1);
    part.args.k = slice(slice(both.args.k, 0, 0, 1), 1, 0, 9000);
    part.args.v = slice(slice(both.args.v, 0, 0, 1), 1, 0, 9000);
    part.args.out = slice(slice(both.args.out, 0, 0, 1), 1, 0, 1);
    part.args.lse = slice(slice(both.args.lse, 0, 0, 1), 2, 0, 1);
    part.band.q_len = part.band.kv_len = (bandattn_per_seq){0};
    call alone = with_new_outputs(&part);
    CHECK(!bandattn_workspace_size(test_context, &alone.args, &alone.args.workspace_size, NULL),
          "refused");
    alone.args.workspace_size++; /* so that it starts at an odd address */
    const bandattn_tensor workspace = TENSOR(BOOL, PLAIN, (int64_t)alone.args.workspace_size);
    alone.args.workspace = workspace.data;
    attend(&alone);
    CHECK(same_results(&part, &alone), "the decode call differs alone");
    CHECK(!untouched(&workspace) && surroundings_untouched(&workspace),
          "the workspace was misused");
}

static void spoil(const bandattn_tensor *t) {
    for (int64_t n = 0; n < count_of(t); n++)
        if (ONE_IN(2)) put(t, n, (double)PICK(-1, 0, 3, 77, 5000, INT32_MAX, INT32_MIN));
}

/* The result means nothing, but a stray access would meet an unreadable page. */
static void bad_lengths_and_tables_stay_in_bounds(void) {
    for (int seed = 0; seed < trials(150); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = generate_call(generate_sizes(200000));
        const bool paged = seed % 3 == 0;
        c = paged ? with_pages(&c, PICK(1, 16)) : seed % 3 == 1 ? with_packed_keys(&c) : c;
        if (ONE_IN(2)) c = with_packed_queries(&c);
        const bandattn_tensor *unchecked[] = {
            &c.args.cu_seqlens_q,  &c.args.cu_seqlens_k,  &c.args.block_table,
            &c.band.key_range,     &c.band.q_offset.each, &c.band.q_len.each,
            &c.band.kv_start.each, &c.band.kv_len.each,   &c.band.kv_origin.each};
        for (int n = 0; n < COUNT(unchecked); n++)
            if (ONE_IN(2)) spoil(unchecked[n]);
        attend(&c);
        CHECK(surroundings_untouched(&c.args.out) && surroundings_untouched(&c.args.lse),
              "a stray write");
        if (paged) continue;
        const bandattn_gradients d = all_gradients(&c);
        differentiate(&c, &d);
        CHECK(surroundings_untouched(&d.d_q) && surroundings_untouched(&d.d_k), "a stray write");
    }
}

static void a_token_without_a_slot_is_dropped(void) {
    const call c = RAMP(.sq = 1, .sk = 2, .batch = 3);
    const bandattn_append_args a = {sizeof a, .k_cache = TENSOR(F32, PLAIN, 2, 4, 1, 64),
                                    .k = c.args.k, .at.each = LIST(I32, -2, 4, 0),
                                    .block_table =
                                        bandattn_tensor2(LIST(I32, 0, 1, 2).data, I32, 3, 1)};
    CHECK(!bandattn_append(test_context, &a, NULL) && untouched(&a.k_cache),
          "the cache was written");
}

/* Equal parts merge to the same output, and an LSE that is larger by the log of their count. */
static void the_most_parts_of_a_merge(void) {
    const int32_t most = test_gpu() == BANDATTN_HIP ? 32 : 256;
    call part = RAMP(.sq = 1, .sk = 3), whole = with_new_outputs(&part);
    attend(&part);
    bandattn_tensor outs[257], lses[257];
    for (int n = 0; n <= most; n++)
        outs[n] = part.args.out, lses[n] = part.args.lse;
    bandattn_merge_args a = {
        sizeof a, most + 1, outs, lses, .out = whole.args.out, .lse = whole.args.lse};
    CHECK(bandattn_merge(test_context, &a, NULL) == BANDATTN_UNSUPPORTED && untouched(&a.out),
          "one too many");
    a.count = most;
    CHECK(!bandattn_merge(test_context, &a, NULL) && fabs(get(&a.out, 0) - 2) < 1e-5 &&
              fabs(get(&a.lse, 0) - log(3.0 * most)) < 1e-5,
          "%d parts", most);
}

static void what_the_host_knows_is_still_checked(void) {
    call c = RAMP(.sq = 2, .sk = 8);
    c.band.q_len.each = LIST(I32, 2);
    c.band.kv_len = bandattn_all(9);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "kv_len is 9");
    c.band.kv_len = bandattn_all(8);
    c.band.causal = 1;
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "does not guess");

    bandattn_context *context;
    bandattn_error error = {""};
    const bandattn_options options = {sizeof options, .device = test_gpu(), .device_index = 999};
    CHECK(bandattn_context_create(&options, &context, &error) == BANDATTN_DEVICE_ERROR &&
              strstr(error.message, "device_index"),
          "\"%s\"", error.message);
    const bandattn_options other = {sizeof other,
                                    .device = BANDATTN_CUDA + BANDATTN_HIP - test_gpu()};
    CHECK(bandattn_context_create(&other, &context, &error) == BANDATTN_UNSUPPORTED &&
              strstr(error.message, "built without it"),
          "\"%s\"", error.message);
}

static void key_blocks_are_refused(void) {
    call c = random_call((sizes){.sq = 1, .sk = 8});
    c.args.key_blocks = TENSOR(I32, PLAIN, 1, 1, 1, 2);
    c.args.block_size[0] = c.args.block_size[1] = 1;
    CHECK_REFUSED(&c, BANDATTN_UNSUPPORTED, "key_blocks is set: only the CPU has it");
}

static void the_indexer_and_the_delta_rule_are_refused(void) {
    const bandattn_indexer_args indexer = BANDATTN_INDEXER_ARGS_INIT;
    const bandattn_delta_rule_args rule = BANDATTN_DELTA_RULE_ARGS_INIT;
    bandattn_error error = {""};
    CHECK(bandattn_indexer(test_context, &indexer, &error) == BANDATTN_UNSUPPORTED &&
              strstr(error.message, "the indexer runs only on the CPU"),
          "\"%s\"", error.message);
    CHECK(bandattn_delta_rule(test_context, &rule, &error) == BANDATTN_UNSUPPORTED &&
              strstr(error.message, "the delta rule runs only on the CPU"),
          "\"%s\"", error.message);
}

/* Device 1 of the emulator has no matrix instructions. On hardware it is another GPU, if there is
 * one. */
static void another_device(void) {
    bandattn_context *first = test_context;
    const bandattn_options options = {sizeof options, .device = test_gpu(), .device_index = 1};
    if (bandattn_context_create(&options, &test_context, NULL)) return;
    call c = random_call((sizes){.sq = 20, .sk = 70, .heads = 2, .dtype = F16});
    bandattn_gradients d = all_gradients(&c);
    check_against_reference(&c);
    check_gradients(&c, &d);
    bandattn_context_destroy(test_context);
    test_context = first;
}

int main(void) {
    const test tests[] = {TEST(every_width_at_any_start),
                          TEST(the_interior_of_plain_calls),
                          TEST(hidden_blocks_are_skipped),
                          TEST(f32_decode_over_a_16_bit_cache),
                          TEST(decode_beside_prefill),
                          TEST(bad_lengths_and_tables_stay_in_bounds),
                          TEST(a_token_without_a_slot_is_dropped),
                          TEST(the_most_parts_of_a_merge),
                          TEST(what_the_host_knows_is_still_checked),
                          TEST(key_blocks_are_refused),
                          TEST(the_indexer_and_the_delta_rule_are_refused),
                          TEST(another_device)};
    return run_on_every_kernel(tests, COUNT(tests));
}
