/* Cost follows the visible keys, and memory stays bounded. Nothing here is timed. */
#include "support/accuracy.h"
#include "support/pages.h"

static uint64_t workspace_of(const call *c, const bandattn_context *context) {
    uint64_t size = 0;
    CHECK(!bandattn_workspace_size(context, &c->args, &size, NULL), "refused");
    return size;
}

static void under_32_mib_a_thread(void) {
    const int64_t lengths[] = {131072, BA_MAX_POSITION}, dims[] = {8, 64, 128, 576, 1024};
    const int32_t threads[] = {1, 2, 96};
    const int shapes = 4 * COUNT(dims) * COUNT(dims);
    for (int n = 0; n < shapes * COUNT(threads); n++) {
        const int64_t sk = lengths[n % 2], sq = n / 2 % 2 ? sk : 1;
        const int64_t dim = dims[n / 4 % COUNT(dims)], v_dim = dims[n % shapes / 4 / COUNT(dims)];
        bandattn_context *context = context_with(threads[n / shapes]);
        call c = {BANDATTN_ARGS_INIT, BANDATTN_BAND_INIT};
        c.args.q = bandattn_tensor4(NULL, BF16, 64, sq, 128, dim);
        c.args.k = bandattn_tensor4(NULL, BF16, 64, sk, 16, dim);
        c.args.v = bandattn_tensor4(NULL, BF16, 64, sk, 16, v_dim);
        const uint64_t each = workspace_of(&c, context) / (uint64_t)threads[n / shapes];
        CHECK(each < 32 << 20, "%" PRIu64 " bytes a thread at head sizes %" PRId64 " and %" PRId64,
              each, dim, v_dim);
        bandattn_context_destroy(context);
    }
}

/* The workspace ends at an unreadable page, starts at an odd address and is full of NaN. */
static void a_workspace_serves_smaller_calls(void) {
    sizes s = {
        .sq = 70, .sk = 5000, .batch = 2, .heads = 6, .kv_heads = 3, .dim = 8, .dtype = BF16};
    const call largest = random_call(s);
    const uint64_t size = workspace_of(&largest, test_context) + 1;
    const bandattn_tensor workspace = TENSOR(BOOL, PLAIN, (int64_t)size);
    for (int n = 0; n < 12; n++) {
        call c = random_call(s), own = with_new_outputs(&c);
        c.args.workspace = workspace.data;
        c.args.workspace_size = size;
        attend(&c);
        attend(&own);
        CHECK(same_results(&c, &own), "the workspace changed the result");
        s.sq = random_int(1, PICK(4, 70));
        s.sk = random_int(1, 5000);
        s.batch = random_int(1, 2);
    }
    CHECK(!untouched(&workspace) && surroundings_untouched(&workspace),
          "the workspace was misused");
}

/* Full tiles whose keys are much wider than their values, or the reverse. With one thread and few
 * keys, no idle part of the workspace lies between a kernel's scratch memory and the guard page. */
static void a_workspace_holds_unequal_head_sizes(void) {
    bandattn_context *alone = context_with(1);
    for (int n = 0; n < 4; n++, free_tensors()) {
        call c = random_call((sizes){.sq = 520,
                                     .sk = 3,
                                     .dim = n & 1 ? 8 : 128,
                                     .v_dim = n & 1 ? 128 : 8,
                                     .dtype = n & 2 ? BF16 : F32});
        const bandattn_gradients d = all_gradients(&c), tight_d = with_new_gradients(&d, 0);
        attend(&c);
        differentiate(&c, &d);

        call tight = with_new_outputs(&c);
        bandattn_args *a = &tight.args;
        a->workspace_size = workspace_of(&tight, alone);
        a->workspace = TENSOR(BOOL, PLAIN, (int64_t)a->workspace_size).data;
        CHECK(!bandattn_attention(alone, args_of(&tight), NULL) &&
                  !bandattn_backward_workspace_size(alone, a, &a->workspace_size, NULL),
              "refused");
        a->workspace = TENSOR(BOOL, PLAIN, (int64_t)a->workspace_size).data;
        CHECK(!bandattn_backward(alone, a, &tight_d, NULL), "refused");
        CHECK(same_results(&c, &tight) && same_gradients(&d, &tight_d), "the bits differ");
    }
    bandattn_context_destroy(alone);
}

enum { DIM = 1024, SLOTS = 1 << 24, SEEN = 512 };

static call call_on(char *cache, int64_t sq) {
    call c = random_call((sizes){.sq = sq, .sk = 1, .dim = DIM});
    c.args.k = c.args.v = bandattn_tensor4(cache, F32, 1, SLOTS, 1, DIM);
    c.args.compute = BF16;
    return c;
}

static void check_key_counts(call *c, double count) {
    attend(c);
    for (int64_t n = 0; n < count_of(&c->args.lse); n++)
        CHECK(fabs(get(&c->args.lse, n) - log(count)) < 1e-5, "row %" PRId64 " saw other keys", n);
}

/* A cache of 64 GiB in which only two ranges of slots can be read. */
static void hidden_blocks_are_never_read(void) {
    const int64_t far = 9000 * (int64_t)1024;
    const size_t slot_bytes = DIM * sizeof(float);
    char *cache = reserve_pages(SLOTS * slot_bytes);
    if (!CHECK(cache && allow_access(cache, SEEN * slot_bytes) &&
                   allow_access(cache + (size_t)far * slot_bytes, SEEN * slot_bytes),
               "no memory"))
        return;
    const int64_t rows[] = {2, 20, PREFILL_ROWS};
    for (int i = 0; i < COUNT(rows); i++) {
        const int64_t sq = rows[i];
        call c = call_on(cache, sq);
        c.band.q_offset = bandattn_all(far + 300);
        c.band.window = 20;
        c.band.sink_tokens = 4;
        check_key_counts(&c, 24);

        c = call_on(cache, sq);
        c.band.key_range = TENSOR(I64, PLAIN, 1, sq, 2);
        for (int64_t n = 0; n < 2 * sq; n++)
            put(&c.band.key_range, n, (double)(n / 2 % 2 * far + n % 2 * 10));
        check_key_counts(&c, 10);
    }
    release_pages(cache, SLOTS * slot_bytes);
}

int main(void) {
    const test tests[] = {TEST(under_32_mib_a_thread), TEST(a_workspace_serves_smaller_calls),
                          TEST(a_workspace_holds_unequal_head_sizes),
                          TEST(hidden_blocks_are_never_read)};
    return run_on_every_kernel(tests, COUNT(tests));
}
