/* Dense masks on the CPU: blocks are skipped, full or partial, and hidden keys are never read. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

typedef enum pattern { RANGE, SINKS_AND_WINDOW, SCATTERED, BLOCKS, BIASED_RANGE, PATTERNS } pattern;

/* One row of a mask, as biases. Neighbouring rows differ, and keys at multiples of 97 stay hidden
 * from all rows of a scattered mask. */
static void put_row(const bandattn_tensor *mask, int64_t row, pattern kind, int64_t lo,
                    int64_t hi) {
    const int64_t sk = mask->shape[3], block = PICK(16, 64, 128, 200), phase = random_int(0, 2);
    for (int64_t j = 0; j < sk; j++) {
        bool visible = j >= lo && j < hi;
        if (kind == SINKS_AND_WINDOW) visible |= j < 3;
        if (kind == SCATTERED) visible &= j % 97 && j % 2 && ONE_IN(3);
        if (kind == BLOCKS) visible = j / block % 5 == phase;
        const double bias = kind == BIASED_RANGE && j % 150 == 77 ? random_normal() : 0;
        if (mask->dtype == BOOL)
            ((uint8_t *)address_of(mask, row * sk + j))[0] =
                (uint8_t)(visible ? 1 + j % 300 / 299 : 0);
        else
            put(mask, row * sk + j, visible ? bias : -INFINITY);
    }
}

static bandattn_tensor generate_mask(const call *c) {
    const int64_t *q = c->args.q.shape, sk = c->args.k.shape[1];
    const bandattn_tensor mask =
        TENSOR((int32_t)PICK(BOOL, F16, BF16, F32), ONE_IN(3) ? generate_layout() : PLAIN,
               PICK(1, q[0]), PICK(1, 1, q[2]), PICK(1, q[1], q[1]), sk);
    const pattern kind = (pattern)random_int(0, PATTERNS - 1);
    const int64_t width = PICK(1, 40, 300, sk), slide = PICK(0, 1, 1, 50);
    const int64_t first = random_int(-width / 2, sk - 1);
    for (int64_t row = 0; row < count_of(&mask) / sk; row++) {
        const int64_t i = row % mask.shape[2], other_axes = row / mask.shape[2];
        const int64_t lo = (first + i * slide + other_axes * 37) % sk;
        put_row(&mask, row, ONE_IN(40) ? RANGE : kind, lo, ONE_IN(30) ? lo : lo + width);
    }
    return mask;
}

/* Puts NaN in every key and value that no query sees, whatever hides it. Returns how many. */
static int64_t poison_hidden(call *c) {
    const int64_t *q = c->args.q.shape, sk = c->args.k.shape[1], rows = q[1] * q[2];
    const bandattn_tensor scores = TENSOR(F64, PLAIN, q[0], q[2], q[1], sk);
    CHECK(!bandattn_weights(args_of(c), BANDATTN_SCORES, &scores, NULL), "refused");
    int64_t poisoned = 0;
    for (int64_t n = 0; n < q[0] * sk; n++) {
        const double *column = (double *)scores.data + n / sk * rows * sk + n % sk;
        bool seen = false;
        for (int64_t row = 0; row < rows; row++)
            seen |= column[row * sk] != -INFINITY;
        if (seen) continue;
        const bandattn_tensor k = tokens_of(&c->args.k, n / sk, n % sk, 1);
        const bandattn_tensor v = tokens_of(&c->args.v, n / sk, n % sk, 1);
        fill(&k, NAN);
        fill(&v, NAN);
        poisoned++;
    }
    return poisoned;
}

/* Past 8,192 keys a segment of a summary is longer than a block. */
static call generate_masked_call(int seed) {
    seed_random((uint64_t)seed);
    const int64_t kv_heads = PICK(1, 2), sq = PICK(1, 1, 3, 20, PREFILL_ROWS + 5);
    const sizes s = {.sq = sq,
                     .sk = sq > 3 ? PICK(100, 600) : PICK(100, 1300, 9000),
                     .batch = PICK(1, 2),
                     .heads = kv_heads * PICK(1, 3),
                     .kv_heads = kv_heads,
                     .dim = 8,
                     .v_dim = 8,
                     .dtype = (int32_t)PICK(F32, BF16)};
    call c = random_call(s);
    if (ONE_IN(2)) c.band = generate_band(s.batch, s.sq, s.sk);
    c.args.mask = generate_mask(&c);
    if (ONE_IN(5)) c.args.softcap = 3;
    return c;
}

static void hidden_keys_are_inert(void) {
    int64_t poisoned = 0;
    for (int seed = 0; seed < trials(150); seed++, free_tensors()) {
        call c = generate_masked_call(seed);
        poisoned += poison_hidden(&c);
        if (seed % 3) {
            check_against_reference(&c);
        } else {
            bandattn_gradients d = all_gradients(&c);
            check_gradients(&c, &d);
        }
    }
    CHECK(poisoned > 0, "no key was hidden");
}

static void keys_between_key_ranges_are_inert(void) {
    for (int64_t sq = 3; sq < 40; sq += 30) { /* with two heads, decode and prefill */
        call c = random_call((sizes){.sq = sq, .sk = 400, .heads = 2, .dim = 8});
        c.band.key_range = TENSOR(I32, PLAIN, 1, sq, 2);
        for (int64_t i = 0; i < sq; i++) {
            put(&c.band.key_range, 2 * i, (double)((sq - i) * 11));
            put(&c.band.key_range, 2 * i + 1, (double)((sq - i) * 11 + 4));
        }
        CHECK(poison_hidden(&c) == 400 - 4 * sq, "the ranges overlap");
        bandattn_gradients d = all_gradients(&c);
        check_against_reference(&c);
        check_gradients(&c, &d);
    }
}

/* The table has -1 for each page that holds only hidden keys. */
static void the_bits_depend_on_neither_pages_nor_threads(void) {
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_masked_call(seed);
        poison_hidden(&c);
        attend(&c);
        call paged = with_pages(&c, PICK(1, 1, 16));
        bandattn_context *context = context_with(seed % 2 ? 7 : 1);
        bandattn_error error = {""};
        CHECK(!bandattn_attention(context, args_of(&paged), &error), "%s", error.message);
        CHECK(same_results(&c, &paged), "the bits differ");
        bandattn_context_destroy(context);
    }
}

static void a_small_f16_bias_counts(void) {
    call c = random_call((sizes){.sq = PREFILL_ROWS, .sk = 128, .dim = 8, .dtype = F32});
    c.args.mask = TENSOR(F16, PLAIN, 1, 1, 1, 128);
    fill_normal(&c.args.v, 1);
    for (int64_t j = 0; j < 128; j++)
        put(&c.args.mask, j, get(&c.args.v, j * 8) < 0 ? -4e-4 : 4e-4);
    check_against_reference(&c);
}

/* Without its bias, the iterator would trim the block to this key and give the kernel no mask. */
static void a_biased_key_alone_in_its_block_counts(void) {
    const int64_t places[] = {0, 1, 126, 127, 128, 255}, sq = PREFILL_ROWS, sk = 256;
    for (int n = 0; n < 2 * COUNT(places); n++, free_tensors()) {
        seed_random((uint64_t)n);
        call c =
            random_call((sizes){.sq = sq, .sk = sk, .dim = 8, .dtype = n % 4 < 2 ? BF16 : F32});
        c.args.mask = TENSOR(F32, PLAIN, n % 2 ? sq : 1, sk);
        for (int64_t e = 0; e < count_of(&c.args.mask); e++)
            put(&c.args.mask, e, e % sk == places[n / 2] ? 1 : -INFINITY);
        check_against_reference(&c);
    }
}

/* Sequence b has one odd key, at first + b. It is hidden and NaN, or else it has a bias. */
static void check_odd_keys(sizes s, int64_t first, int32_t mask_type, double odd) {
    call c = random_call(s);
    c.args.mask = TENSOR(mask_type, PLAIN, s.batch, 1, 1, s.sk);
    fill(&c.args.mask, mask_type == BOOL);
    for (int64_t b = 0; b < s.batch; b++)
        put(&c.args.mask, b * s.sk + first + b, odd);
    CHECK(poison_hidden(&c) == (odd > 0 ? 0 : s.batch), "other keys are hidden");
    check_against_reference(&c);
    free_tensors();
}

/* Masks are read in words of 64 keys, summarised in segments and applied in blocks. One odd key is
 * all that shows a seam between two of them, since a second would have the mask read anyway. */
static void one_odd_key_counts_wherever_it_is(void) {
    const struct {
        int32_t type;
        double odd;
    } masks[] = {{BOOL, 0}, {F16, -INFINITY}, {F32, -INFINITY}, {BF16, 8}, {F32, 8}};
    for (int n = 0; n < COUNT(masks); n++) {
        seed_random((uint64_t)n);
        sizes s = {.sq = 1, .sk = 140, .batch = 140, .dim = 1};
        check_odd_keys(s, 0, masks[n].type, masks[n].odd);
        s = (sizes){.sq = PREFILL_ROWS, .sk = 140, .batch = 4, .dim = 1};
        check_odd_keys(s, n % 2 ? 62 : 126, masks[n].type, masks[n].odd);
        s = (sizes){.sq = 1, .sk = 4200, .batch = 4, .dim = 1}; /* a segment has two words */
        check_odd_keys(s, 62, masks[n].type, masks[n].odd);
        check_odd_keys(s, 126, masks[n].type, masks[n].odd);
    }
}

/* The planner divides the keys of a decode step among threads. Each row has keys of its own. */
static void split_kv_covers_every_row_of_a_mask(void) {
    const int64_t sq = 3, share = 3000, sk = sq * share;
    call c = random_call((sizes){.sq = sq, .sk = sk, .heads = 2, .kv_heads = 1, .dim = 64});
    c.args.mask = TENSOR(BOOL, PLAIN, 1, 1, sq, sk);
    for (int64_t n = 0; n < sq * sk; n++)
        put(&c.args.mask, n, n % sk / share == n / sk);
    bandattn_context *context = context_with(7);
    bandattn_error error = {""};
    CHECK(!bandattn_attention(context, args_of(&c), &error), "%s", error.message);
    check_results(&c);
    bandattn_context_destroy(context);
}

static void a_missing_page_that_one_head_sees_is_refused(void) {
    call c = random_call((sizes){.sq = 3, .sk = 8, .heads = 2});
    c.args.mask = TENSOR(BOOL, PLAIN, 1, 2, 3, 8);
    for (int64_t n = 0; n < 48; n++)
        put(&c.args.mask, n, n % 8 < 4);
    poison_hidden(&c);
    c = with_pages(&c, 2);
    put(&c.args.mask, 47, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "block_table[0][3] is -1");
}

/* The same bits show that the kernels were given the same ranges as for the band. */
static void a_bool_mask_runs_as_the_band_that_it_spells(void) {
    for (int seed = 0; seed < trials(20); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t sq = PICK(1, 2, 150), sk = random_int(150, 1200), window = PICK(7, 200, sk);
        call masked = random_call((sizes){.sq = sq, .sk = sk, .heads = 4, .kv_heads = 2, .dim = 8});
        call band = with_new_outputs(&masked);
        band.band.window = window;
        band.band.align = BANDATTN_BOTTOM_RIGHT;
        masked.args.mask = TENSOR(BOOL, PLAIN, sq, sk);
        for (int64_t n = 0; n < sq * sk; n++) {
            const int64_t distance = sk - sq + n / sk - n % sk;
            put(&masked.args.mask, n, distance >= 0 && distance < window);
        }
        const bandattn_gradients d = all_gradients(&band), same = with_new_gradients(&d, 0);
        attend(&band);
        attend(&masked);
        differentiate(&band, &d);
        differentiate(&masked, &same);
        CHECK(same_results(&band, &masked) && same_gradients(&d, &same), "the bits differ");
    }
}

/* More rows than the workspace keeps summaries for. Row i sees key i % 3 alone. */
static void rows_past_the_stored_summaries(void) {
    const int64_t sq = (1 << 18) + 300;
    call c = RAMP(.sq = sq, .sk = 3, .dim = 1, .v_dim = 1);
    c.args.mask = TENSOR(BOOL, PLAIN, sq, 3);
    for (int64_t n = 0; n < sq * 3; n++)
        ((uint8_t *)c.args.mask.data)[n] = n / 3 % 3 == n % 3;
    attend(&c);
    int64_t wrong = 0;
    for (int64_t i = 0; i < sq; i++)
        wrong += ((float *)c.args.out.data)[i] != (float)(i % 3 + 1);
    CHECK(!wrong, "%" PRId64 " rows are wrong", wrong);
}

/* Each head keeps its own few keys among 2^24, in a mask that has a row for each head. Reading the
 * mask again for each tile, block by block, would take an hour. */
static void a_padding_mask_for_each_head_is_read_once(void) {
    const int64_t sq = 1 << 15, sk = 1 << 24, heads = 2;
    call c = random_call(
        (sizes){.sq = sq, .sk = 1, .heads = heads, .kv_heads = 1, .dim = 1, .v_dim = 1});
    c.args.k.shape[1] = c.args.v.shape[1] = sk;
    c.args.k.stride[1] = c.args.v.stride[1] = 0;
    c.args.mask = bandattn_tensor3(new_sparse((size_t)(heads * sk)), BOOL, heads, 1, sk);
    const int64_t kept[] = {5, sk - 1, sk + 6, sk + 7, 2 * sk - 1};
    for (int n = 0; n < COUNT(kept); n++)
        put(&c.args.mask, kept[n], 1);
    fill(&c.args.q, 0);
    attend(&c);
    for (int64_t n = 0; n < heads * sq; n += 97)
        CHECK(fabs(get(&c.args.lse, n) - log(n < sq ? 2 : 3)) < 1e-6,
              "row %" PRId64 " saw other keys", n);
}

/* Powers of two make the product exact, so a mask that is scaled beforehand gives the same bits. */
static void mask_scale_multiplies_the_mask_of_each_head(void) {
    const double scales[] = {1, 0.25, 0, 0x1p-7};
    for (int64_t sq = 1; sq < 60; sq += 49) { /* with a group of two, decode and prefill */
        call c = random_call((sizes){.sq = sq, .sk = 300, .heads = 4, .kv_heads = 2, .dim = 8});
        call scaled = with_new_outputs(&c);
        c.args.mask = TENSOR(F16, PLAIN, sq, 300);
        c.args.mask_scale = new_list(F32, 4, scales);
        scaled.args.mask = TENSOR(F32, PLAIN, 4, sq, 300);
        for (int64_t n = 0; n < sq * 300; n++) {
            const int64_t position = 250 + n / 300;
            const double distance = (double)(position - n % 300);
            put(&c.args.mask, n, distance < 0 ? -INFINITY : -distance);
            for (int64_t h = 0; h < 4; h++)
                put(&scaled.args.mask, h * sq * 300 + n,
                    distance < 0 ? -INFINITY : -distance * scales[h]);
        }
        attend(&c);
        check_against_reference(&scaled);
        CHECK(same_results(&c, &scaled), "the kernels differ");
        CHECK(!bandattn_reference(args_of(&c), NULL) &&
                  !bandattn_reference(args_of(&scaled), NULL) && same_results(&c, &scaled),
              "the reference differs");
    }
}

static void a_bad_mask_scale_is_refused(void) {
    call c = random_call((sizes){.sq = 2, .sk = 2, .heads = 2});
    c.args.mask_scale = LIST(F32, 1, 0.5);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "no float mask");
    c.args.mask = LIST(BOOL, 1, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "no float mask");
    c.args.mask = LIST(F32, 0, -1);
    const bandattn_gradients d = all_gradients(&c);
    CHECK(bandattn_backward(test_context, args_of(&c), &d, NULL) == BANDATTN_UNSUPPORTED,
          "the backward pass took it");
    c.args.mask_scale = LIST(F32, 1, 1.5);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "mask_scale[1] is 1.5");
    c.args.mask_scale = LIST(F32, NAN, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "mask_scale[0]");
    c.args.mask_scale = LIST(F32, 1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "mask_scale");

    /* A program that was compiled before the field existed has other bytes there. */
    c.args.struct_size = offsetof(bandattn_args, mask_scale);
    attend(&c);
}

int main(void) {
    const test tests[] = {TEST(hidden_keys_are_inert),
                          TEST(keys_between_key_ranges_are_inert),
                          TEST(the_bits_depend_on_neither_pages_nor_threads),
                          TEST(a_small_f16_bias_counts),
                          TEST(a_biased_key_alone_in_its_block_counts),
                          TEST(one_odd_key_counts_wherever_it_is),
                          TEST(split_kv_covers_every_row_of_a_mask),
                          TEST(a_missing_page_that_one_head_sees_is_refused),
                          TEST(a_bool_mask_runs_as_the_band_that_it_spells),
                          TEST(rows_past_the_stored_summaries),
                          TEST(a_padding_mask_for_each_head_is_read_once),
                          TEST(mask_scale_multiplies_the_mask_of_each_head),
                          TEST(a_bad_mask_scale_is_refused)};
    return run_on_every_kernel(tests, COUNT(tests));
}
