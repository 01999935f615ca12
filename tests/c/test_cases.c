/* Inputs that broke other attention kernels, each with its right answer. */
#include "support/accuracy.h"

#define BR BANDATTN_BOTTOM_RIGHT

/* What a case expects: numbers in the order of the rows, (B, Sq, H) or for the LSE (B, H, Sq). */
#define OUT(...) expect(&c, __LINE__, false, LIST(F64, __VA_ARGS__))
#define LSE(...) expect(&c, __LINE__, true, LIST(F64, __VA_ARGS__))

static void compare(const call *c, int line, bool lse, const bandattn_tensor *wanted,
                    int64_t copies, double tolerance) {
    const bandattn_tensor *got = lse ? &c->args.lse : &c->args.out;
    const int64_t per_row = lse ? 1 : c->args.out.shape[3] * copies, sq = c->args.q.shape[1];
    if (!check_that(count_of(got) == count_of(wanted) * (lse ? copies : per_row), __FILE__, line,
                    "wrong number of rows"))
        return;
    for (int64_t n = 0; n < count_of(got); n++) {
        const double x = get(got, n),
                     y = get(wanted, lse ? n / sq / copies * sq + n % sq : n / per_row);
        const bool right = x == y || (isnan(x) && isnan(y)) ||
                           (isfinite(y) && fabs(x - y) <= tolerance * fmax(fabs(y), lse));
        if (!check_that(right, __FILE__, line,
                        "element %" PRId64 " is %.9g, not %.9g (%" PRId64 " copies, compute %d)", n,
                        x, y, copies, c->args.compute))
            return;
    }
}

/* The same call with each query head repeated, which moves it to the prefill kernel. */
static call with_repeated_heads(const call *c, int64_t copies) {
    call wide = *c;
    bandattn_tensor *q = &wide.args.q, *per_head[] = {&wide.args.sinks, &wide.args.alibi_slopes};
    const int64_t heads = q->shape[2] * copies;
    *q = TENSOR(q->dtype, PLAIN, q->shape[0], q->shape[1], heads, q->shape[3]);
    for (int i = 0; i < 2; i++) {
        const bandattn_tensor one = *per_head[i];
        if (one.dtype) *per_head[i] = TENSOR(one.dtype, PLAIN, heads);
        for (int64_t h = 0; one.dtype && h < heads; h++)
            put(per_head[i], h, get(&one, h / copies));
    }
    for (int64_t h = 0; h < heads; h++) {
        const bandattn_tensor to = slice(*q, 2, h, 1), from = slice(c->args.q, 2, h / copies, 1);
        copy_into(&to, &from);
    }
    wide.args.out =
        TENSOR(c->args.out.dtype, PLAIN, q->shape[0], q->shape[1], heads, c->args.v.shape[3]);
    wide.args.lse = TENSOR(F32, PLAIN, q->shape[0], heads, q->shape[1]);
    return wide;
}

/* Holds for the reference, both vector kernels and, within bf16's rounding, for a bf16 kernel. */
static void expect(call *c, int line, bool lse, bandattn_tensor wanted) {
    call own = with_new_outputs(c);
    check_that(!bandattn_reference(args_of(&own), NULL), __FILE__, line, "the reference refused");
    compare(&own, line, lse, &wanted, 1, 2e-7);
    own = with_new_outputs(c);
    attend(&own);
    compare(&own, line, lse, &wanted, 1, 1e-6);
    const int64_t copies = ba_ceil_div(PREFILL_ROWS, ba_max(c->args.q.shape[1], 1));
    call wide = with_repeated_heads(c, copies);
    attend(&wide);
    compare(&wide, line, lse, &wanted, copies, 1e-6);
    if (!test_rounds_to_bf16) return;
    wide = with_new_outputs(&wide);
    wide.args.compute = BF16;
    attend(&wide);
    compare(&wide, line, lse, &wanted, copies, lse ? 2e-4 : 0x1p-8);
}

static void position(void) {
    call c = RAMP(.sq = 1, .sk = 4);
    c.band.causal = 1;
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "top_left");
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "bottom_right");
    c.band.align = BANDATTN_TOP_LEFT;
    OUT(1);
    c.band.align = BR;
    OUT(2.5);

    c = RAMP(.sq = 2, .sk = 7);
    c.band.causal = 1;
    c.band.q_offset = bandattn_all(5);
    OUT(3.5, 4);

    c = RAMP(.sq = 5, .sk = 3);
    c.band.causal = 1;
    c.band.align = BR;
    OUT(0, 0, 1, 1.5, 2);

    c = RAMP(.sq = 2, .sk = 16);
    c.band.causal = 1;
    c.band.kv_start = bandattn_all(2);
    c.band.kv_len = bandattn_all(6);
    c.band.align = BR;
    OUT(4, 4.5);
}

static void edges_of_the_band(void) {
    call c = RAMP(.sq = 6, .sk = 6);
    c.band.window = 3;
    OUT(1, 1.5, 2, 3, 4, 5);
    c.band.window = 2;
    c.band.sink_tokens = 3;
    OUT(1, 1.5, 2, 2.5, 3, 3.4);

    c = RAMP(.sq = 5, .sk = 5);
    c.band.left = c.band.right = bandattn_int_of(1);
    OUT(1.5, 2, 3, 4, 4.5);

    c = RAMP(.sq = 8, .sk = 8);
    c.band.causal = 1;
    c.band.chunk = 3;
    c.band.kv_start = bandattn_all(2);
    OUT(0, 0, 3, 3.5, 4, 6, 6.5, 7);
}

static void rows_with_no_visible_key(void) {
    call c = RAMP(.sq = 2, .sk = 4);
    const bandattn_tensor masks[] = {
        LIST(BOOL, 0, 0, 0, 0, 1, 1, 1, 1),
        LIST(F32, -INFINITY, -INFINITY, -INFINITY, -INFINITY, 0, 0, 0, 0)};
    for (int i = 0; i < COUNT(masks); i++) {
        c.args.mask = bandattn_tensor2(masks[i].data, masks[i].dtype, 2, 4);
        OUT(0, 2.5);
        LSE(-INFINITY, log(4));
    }

    c = RAMP(.sq = 1, .sk = 3, .batch = 2);
    c.band.kv_len.each = LIST(I32, 0, 3);
    OUT(0, 2);
    LSE(-INFINITY, log(3));

    c = RAMP(.sq = 1, .sk = 1030);
    c.args.mask = TENSOR(BOOL, PLAIN, 1030);
    for (int j = 0; j < 1030; j++)
        put(&c.args.mask, j, j >= 1024);
    OUT(1027.5);
    LSE(log(6));

    c = RAMP(.sq = 3, .sk = 4);
    put(&c.args.q, 64 + 7, NAN);
    OUT(2.5, NAN, 2.5);
    LSE(log(4), NAN, log(4));
}

static void sink_logits(void) {
    call c = RAMP(.sq = 1, .sk = 3, .heads = 2);
    c.args.sinks = LIST(F32, log(3), 0);
    for (int capped = 0; capped < 2; capped++) {
        OUT(1, 1.5);
        LSE(log(6), log(4));
        c.args.scale = bandattn_real_of(0.5);
        c.args.softcap = 0.5;
    }
    c.band.q_len = bandattn_all(0);
    OUT(0, 0);
    LSE(log(3), 0);

    c = RAMP(.sq = 1, .sk = 20000, .dim = 16);
    c.args.sinks = LIST(F64, log(20000));
    OUT(5000.25);
    LSE(log(40000));
    c.args.sinks = LIST(F32, log(3));
    c.band.window = 3;
    c.band.align = BR;
    OUT(9999.5);
    LSE(log(6));
}

static void score_modifications(void) {
    call c = RAMP(.sq = 1, .sk = 8);
    c.band.kv_len = bandattn_all(2);
    OUT(1.5);
    LSE(log(2));
    c.band.kv_len = (bandattn_per_seq){0};
    c.band.kv_origin = bandattn_all(2);
    c.args.k = slice(c.args.k, 1, 2, 6);
    c.args.v = slice(c.args.v, 1, 2, 6);
    OUT(5.5);
    LSE(log(6));

    c = RAMP(.sq = 1, .sk = 4);
    c.args.softcap = 2;
    c.args.mask = LIST(F32, 0, log(3), -INFINITY, -INFINITY);
    OUT(1.75);
    LSE(log(4));

    c = RAMP(.sq = 1, .sk = 3);
    c.args.alibi_slopes = LIST(F32, log(2));
    c.band.align = BR;
    OUT(17.0 / 7);
    LSE(log(1.75));

    c = RAMP(.sq = 1, .sk = 2048, .dtype = F16);
    c.args.out = TENSOR(F16, PLAIN, 1, 1, 1, 64);
    fill(&c.args.v, 60000);
    OUT(60000);
}

static void shapes_and_addresses(void) {
    call c = RAMP(.sq = 1, .sk = 33);
    OUT(17);
    LSE(log(33));
    c = RAMP(.sq = 1, .sk = 257);
    OUT(129);
    LSE(log(257));

    const int64_t dims[] = {1, 40, 72};
    for (int i = 0; i < COUNT(dims); i++) {
        c = RAMP(.sq = 3, .sk = 5, .dim = dims[i]);
        OUT(3, 3, 3);
    }

    c = RAMP(.sq = 3, .sk = 5, .heads = 12, .kv_heads = 2);
    const bandattn_tensor second = slice(c.args.v, 2, 1, 1);
    for (int64_t n = 0; n < count_of(&second); n++)
        put(&second, n, 10 * get(&second, n));
#define BY_HEAD 3, 3, 3, 3, 3, 3, 30, 30, 30, 30, 30, 30
    OUT(BY_HEAD, BY_HEAD, BY_HEAD);

    c = RAMP(.sq = 3, .sk = 5);
    c.args.q = copy_of(&c.args.q, F32, SPACED);
    c.args.k = copy_of(&c.args.k, F32, SPACED);
    c.args.v = copy_of(&c.args.v, F32, SPACED);
    OUT(3, 3, 3);

    c = RAMP(.sq = 5, .sk = 5);
    c.args.mask = bandattn_tensor2(new_sparse((size_t)5 << 30), BOOL, 5, 5);
    c.args.mask.stride[0] = 1 << 30;
    for (int n = 0; n < 25; n++)
        put(&c.args.mask, n, n % 5 <= n / 5);
    OUT(1, 1.5, 2, 2.5, 3);

    free_tensors();
    c = RAMP(.sq = 3, .sk = 5);
    const int64_t stride = test_on_gpu ? 1 << 28 : 1 << 30; /* 2^32 bytes, or elements, in all */
    bandattn_tensor spread = bandattn_tensor4(new_sparse((size_t)(20 * stride)), F32, 1, 5, 1, 64);
    spread.stride[1] = stride;
    copy_into(&spread, &c.args.v);
    c.args.k = c.args.v = spread;
    OUT(3, 3, 3);
}

static void empty_tensors(void) {
    call c = RAMP(.sq = 2, .sk = 0);
    c.args.k.data = c.args.v.data = NULL;
    OUT(0, 0);
    LSE(-INFINITY, -INFINITY);

    c = RAMP(.sq = 0, .sk = 4);
    attend(&c);
    c = RAMP(.sq = 2, .sk = 4);
    c.args.q.shape[0] = c.args.k.shape[0] = c.args.v.shape[0] = 0;
    c.args.out.shape[0] = c.args.lse.shape[0] = 0;
    attend(&c);
    CHECK(untouched(&c.args.out) && untouched(&c.args.lse), "an empty batch wrote something");
}

static void caches(void) {
    call c = RAMP(.sq = 1, .sk = 32);
    c.band.kv_len = bandattn_all(19);
    poison_unused(&c);
    CHECK(isnan(get(&c.args.v, (int64_t)19 * 64)), "slot 19 should hold NaN");
    OUT(10);
    c.band.kv_len = bandattn_all(-1);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "kv_len is -1");
    c.band.kv_len = bandattn_all(33);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "kv_len is 33");
    CHECK(untouched(&c.args.out), "a refused call wrote out");
}

/* Keys 127..255 bottom-right. The top-left "fix" leaves key 0 alone. */
static void decode_with_a_left_bound(void) {
    call c = RAMP(.sq = 1, .sk = 256);
    c.band.causal = 1;
    c.band.left = bandattn_int_of(128);
    CHECK_REFUSED(&c, BANDATTN_BAD_VALUE, "does not guess");
    c.band.align = BR;
    OUT(192);
    LSE(log(129));
    c.band.align = BANDATTN_TOP_LEFT;
    OUT(1);
    LSE(0);
}

static void window_counts_its_own_key(void) {
    const int64_t widths[] = {1, 2, 96, 128};
    for (int i = 0; i < COUNT(widths); i++) {
        const double w = (double)widths[i];
        call c = RAMP(.sq = 1, .sk = 200);
        c.band.align = BR;
        c.band.window = widths[i];
        OUT(200.5 - w / 2);
        LSE(log(w));
        c.band.window = 0;
        c.band.left = bandattn_int_of(widths[i]);
        OUT(200 - w / 2);
        LSE(log(w + 1));
    }
}

/* With a sink of weight 1, a row gives the sum of its values over their count plus one. */
static void offset_keeps_the_cached_prefix(void) {
    call c = RAMP(.sq = 4, .sk = 7);
    c.args.sinks = LIST(F32, 0);
    c.band.causal = 1;
    c.band.q_offset = bandattn_all(5);
    OUT(21.0 / 7, 28.0 / 8, 28.0 / 8, 28.0 / 8);
    c.band.window = 4;
    OUT(18.0 / 5, 22.0 / 5, 18.0 / 4, 13.0 / 3);

    for (int n = 0; n < 8; n++) {
        c = random_call(
            (sizes){.sq = n & 1 ? 1 : 128, .sk = n & 2 ? 32 : 128, .heads = 8, .dtype = BF16});
        c.args.sinks = TENSOR(BF16, PLAIN, 8);
        fill_normal(&c.args.sinks, 2);
        c.band.causal = 1;
        c.band.window = n & 4 ? 128 : 0;
        c.band.q_offset = bandattn_all(5);
        check_against_reference(&c);
    }
}

static void partial_tiles_stay_in_bounds(void) {
    const int64_t dims[] = {48, 80, 112, 512};
    for (int n = 0; n < 32; n++, free_tensors()) {
        const int64_t offset = n & 1 ? 137 : 211, sq = n & 2 ? 1 : 7;
        call c = random_call((sizes){.sq = sq,
                                     .sk = 256,
                                     .heads = 8,
                                     .kv_heads = 2,
                                     .dim = dims[n / 8],
                                     .dtype = n & 4 ? BF16 : F32});
        c.band.window = 96;
        c.band.q_offset = bandattn_all(offset);
        poison_unused(&c);
        check_against_reference(&c);
        c.args.out = slice(TENSOR(F32, AT_START, 1, sq + 16, 8, dims[n / 8]), 1, 0, sq);
        check_against_reference(&c);
    }
}

/* The size queries read only shapes, so nothing but their own checks bounds them. */
static void sizes_never_wrap(void) {
    typedef bandattn_status query(const bandattn_context *, const bandattn_args *, uint64_t *,
                                  bandattn_error *);
    query *queries[] = {bandattn_workspace_size, bandattn_backward_workspace_size};
    for (int seed = 0; seed < 20000; seed++) {
        seed_random((uint64_t)seed);
        int64_t size[5]; /* B, Sq, Sk, H and D */
        for (int axis = 0; axis < COUNT(size); axis++)
            size[axis] = (INT64_C(1) << random_int(1, axis == 4 ? 10 : 31)) - 1;
        if (!seed) memcpy(size, (int64_t[]){1 << 20, 1, INT32_MAX, 8192, 64}, sizeof size);
        const int64_t kv_heads = seed % 2 ? 1 : size[3];
        bandattn_args a = BANDATTN_ARGS_INIT;
        a.q = (bandattn_tensor){
            .dtype = BF16, .rank = 4, .shape = {size[0], size[1], size[3], size[4]}};
        a.k = a.v = (bandattn_tensor){
            .dtype = BF16, .rank = 4, .shape = {size[0], size[2], kv_heads, size[4]}};
        const double rows =
            fmax((double)size[1] * (double)size[3], (double)size[2] * (double)kv_heads);
        const double elements = (double)size[0] * rows * (double)size[4];
        for (int n = 0; n < COUNT(queries); n++) {
            uint64_t bytes = 0;
            bandattn_error error;
            const bandattn_status status = queries[n](test_context, &a, &bytes, &error);
            if (status)
                CHECK(elements > 0x1p44 && status == BANDATTN_BAD_VALUE &&
                          strstr(error.message, "2^56"),
                      "%s", error.message);
            else /* the backward pass keeps a number for each query head at least */
                CHECK(elements <= 0x1p56 && bytes < UINT64_C(1) << 56 &&
                          bytes >= (uint64_t)(n * size[0] * size[3]),
                      "%g elements need %" PRIu64 " bytes", elements, bytes);
        }
    }
}

int main(void) {
    const test tests[] = {TEST(position),
                          TEST(edges_of_the_band),
                          TEST(rows_with_no_visible_key),
                          TEST(sink_logits),
                          TEST(score_modifications),
                          TEST(shapes_and_addresses),
                          TEST(empty_tensors),
                          TEST(caches),
                          TEST(decode_with_a_left_bound),
                          TEST(window_counts_its_own_key),
                          TEST(offset_keeps_the_cached_prefix),
                          TEST(partial_tiles_stay_in_bounds),
                          TEST(sizes_never_wrap)};
    return run_on_every_kernel(tests, COUNT(tests));
}
