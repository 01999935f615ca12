/* Long rows in which every key matters, whatever the type.
 *
 * With random inputs, bf16's rounding of a long row is larger than one key's share of it. Here the
 * dot products are small integers and the scale is ln 2, so every weight is a power of two, which
 * no type rounds. Each key adds a positive term to one channel. So all kernels are held to f32's
 * accuracy, and a key that is lost, repeated or misplaced is far outside it. */
#include "support/backward.h"
#include "support/forms.h"
#include "support/generate.h"

enum { DIM = 16, V_DIM = 32, SPLIT = 512 };

/* Decode with the fewest rows and with many, and prefill. */
static const int64_t row_counts[] = {1, 17, PREFILL_ROWS};

static void check_relative(const char *name, const bandattn_tensor *got,
                           const bandattn_tensor *wanted, double tolerance) {
    for (int64_t n = 0, count = count_of(got); n < count; n++) {
        const double x = get(got, n), y = get(wanted, n);
        if (!CHECK(x == y || (isfinite(y) && fabs(x - y) <= tolerance * fabs(y)),
                   "%s[%" PRId64 "] is %.9g, not %.9g", name, n, x, y))
            return;
    }
}

/* At the edge of a block or split, or a key or two to either side. */
static int64_t near_an_edge(int64_t lo, int64_t hi) {
    const int64_t unit = PICK(128, SPLIT, SPLIT);
    return random_int(ba_ceil_div(lo, unit), hi / unit) * unit + PICK(-2, -1, 0, 1, 1, 2);
}

static void generate_long_band(call *c) {
    const int64_t sk = c->args.k.shape[1], origin = PICK(0, 0, 777);
    c->band.align = BANDATTN_BOTTOM_RIGHT;
    c->band.causal = ONE_IN(2);
    c->band.kv_origin = bandattn_all(origin);
    c->band.kv_start = bandattn_all(origin + PICK(0, 0, 0, 1, 300));
    if (ONE_IN(2)) c->band.window = near_an_edge(sk / 2, sk);
    if (ONE_IN(3)) c->band.sink_tokens = ONE_IN(2) ? 4 : near_an_edge(1, SPLIT);
    if (ONE_IN(8)) c->band.chunk = near_an_edge(sk / 2, sk);
}

/* ---- The forward pass ---- */

/* A query picks a channel of the keys. That holds 0 or 1 above a level that changes now and then,
 * so that the running maximum rises. */
static call integer_call(int64_t sq, int64_t heads, int64_t sk, int32_t dtype) {
    call c = random_call((sizes){sq, 0, .heads = heads, .dim = DIM, .v_dim = V_DIM, dtype});
    c.args.k = TENSOR(dtype, PLAIN, 1, sk, 1, DIM);
    c.args.v = TENSOR(dtype, PLAIN, 1, sk, 1, V_DIM);
    c.args.scale = bandattn_real_of(M_LN2);
    fill(&c.args.q, 0);
    for (int64_t row = 0; row < sq * heads; row++)
        put(&c.args.q, row * DIM + random_int(0, DIM - 1), (double)PICK(-1, 1));
    memset(c.args.v.data, 0, (size_t)(sk * V_DIM * ba_dtype_size(dtype)));
    for (int64_t j = 0, level = 0; j < sk; j++) {
        if (ONE_IN(100)) level = random_int(0, 2);
        for (int d = 0; d < DIM; d++)
            put(&c.args.k, j * DIM + d, (double)(level + random_int(0, 1)));
        put(&c.args.v, j * V_DIM + random_int(0, V_DIM - 1), (double)random_int(1, 3));
    }
    return c;
}

static call reference_of(const call *c) {
    call exact = *c;
    exact.args.out = new_tensor(F64, PLAIN, 4, c->args.out.shape);
    exact.args.lse = new_tensor(F64, PLAIN, 3, c->args.lse.shape);
    CHECK(!bandattn_reference(args_of(&exact), NULL), "the reference refused");
    return exact;
}

static void run_serially(void *user, int32_t count, bandattn_task task, void *data) {
    (void)user;
    for (int32_t i = 0; i < count; i++)
        task(data, i);
}

/* The sums are exact, which leaves one rounding of each result. The lightest of 36000 keys is about
 * 500 times the tolerance in its channel, and 5 times in the LSE. The thread count sets the length
 * of the runs of splits. */
static void check_forward(const call *c, const call *exact) {
    const int32_t counts[] = {1, 2, 64};
    for (int i = 0; i < COUNT(counts); i++) {
        bandattn_context *context = host_context(counts[i], run_serially, NULL);
        call own = with_new_outputs(c);
        CHECK(!bandattn_attention(context, args_of(&own), NULL), "refused");
        check_relative("out", &own.args.out, &exact->args.out, 0x1p-22);
        check_relative("lse", &own.args.lse, &exact->args.lse, 0x1p-23);
        bandattn_context_destroy(context);
    }
}

static void in_any_band_and_cache(void) {
    for (int seed = 0; seed < trials(24); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t tokens[] = {PICK(1, 3), PREFILL_ROWS / 2 + 1, PICK(9, 14)};
        call c = integer_call(tokens[seed % 3], 2, near_an_edge(1000, 6000),
                              (int32_t)PICK(F32, F16, BF16, BF16, BF16, BF16));
        generate_long_band(&c);
        const call exact = reference_of(&c);
        if (seed % 4 == 1) c = with_ring(&c, 0);
        if (seed % 4 == 2) c = with_pages(&c, PICK(16, 48, 256));
        check_forward(&c, &exact);
    }
}

/* The last key is alone in its split, and the widest window starts with the last key of one. */
static void in_many_splits(void) {
    for (int n = 0; n < 4; n++, free_tensors()) {
        seed_random((uint64_t)n);
        const int64_t splits = n < 2 ? ba_min(trials(70), 70) : 12;
        call c = integer_call(1, n % 2 ? 16 : 4, splits * SPLIT + 1, BF16);
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        if (n >= 2) c.band.window = (splits - 1) * SPLIT + 2;
        const call exact = reference_of(&c);
        check_forward(&c, &exact);
    }
}

/* A mask leaves one key of each block, at each place in turn. Kernels skip a block that has none.
 */
static void alone_in_its_block(void) {
    const int64_t places[] = {0, 1, 15, 16, 31, 32, 126, 127, 128, 254, 255};
    for (int n = 0; n < 4 * COUNT(places); n++, free_tensors()) {
        seed_random((uint64_t)n);
        const int place = n / 2 % COUNT(places);
        const int64_t sq = n < 2 * COUNT(places) ? 20 : PREFILL_ROWS;
        const int64_t sk = 600, rows = n % 2 ? sq : 1;
        call c = integer_call(sq, 1, sk, n % 4 < 2 ? BF16 : F32);
        c.args.mask = TENSOR(BOOL, PLAIN, rows, sk);
        for (int64_t e = 0; e < rows * sk; e++)
            put(&c.args.mask, e, e % sk % 256 == places[place] && (rows == 1 || e / sk == n % sq));
        const call exact = reference_of(&c);
        check_forward(&c, &exact);
    }
}

/* Some keys without a value take nearly all the weight. The others must still be summed. */
static void beside_much_heavier_keys(void) {
    for (int i = 0; i < COUNT(row_counts); i++, free_tensors()) {
        call c = integer_call(row_counts[i], 1, 2000, BF16);
        for (int64_t n = 0; n < count_of(&c.args.q); n++)
            put(&c.args.q, n, fabs(get(&c.args.q, n)));
        for (int64_t j = 50; j < 2000; j += 300) {
            const bandattn_tensor key = slice(c.args.k, 1, j, 1), value = slice(c.args.v, 1, j, 1);
            fill(&key, 40);
            fill(&value, 0);
        }
        const call exact = reference_of(&c);
        check_forward(&c, &exact);
    }
}

/* With other weights, bf16 rounds each by up to 2^-8, but over a long row those errors must cancel.
 * Truncating would take about 2^-8.5 off every key. */
static void rounded_weights_still_sum_to_one(void) {
    for (int i = 0; i < COUNT(row_counts); i++) {
        call c = random_call(
            (sizes){.sq = row_counts[i], .sk = 3000, .dim = DIM, .v_dim = 1, .dtype = BF16});
        fill(&c.args.v, 1);
        attend(&c);
        for (int64_t n = 0; n < count_of(&c.args.out); n++)
            CHECK(fabs(get(&c.args.out, n) - 1) <= 0x1p-11, "they sum to %.6f",
                  get(&c.args.out, n));
    }
}

/* ---- The backward pass ---- */

/* Channel 0 makes the scores, which repeat as the weights 1, 1, 2, 4. In the others, either the key
 * has a 1 and the query none, to give each key a term in dQ, or the reverse, for dK. */
static call periodic_call(int64_t sq, int64_t heads, int64_t sk, int32_t dtype) {
    call c = random_call((sizes){sq, sk, .heads = heads, .dim = DIM, .v_dim = 8, dtype});
    c.args.scale = bandattn_real_of(M_LN2);
    fill(&c.args.q, 0);
    fill(&c.args.k, 0);
    fill(&c.args.v, 0);
    for (int64_t row = 0; row < sq * heads; row++) {
        put(&c.args.q, row * DIM, 1);
        put(&c.args.q, row * DIM + random_int(9, DIM - 1), 1);
    }
    for (int64_t j = 0; j < sk; j++) {
        put(&c.args.k, j * DIM, (double)ba_max(j % 4 - 1, 0));
        put(&c.args.k, j * DIM + random_int(1, 8), 1);
        put(&c.args.v, j * 8 + j % 4, 8);
    }
    return c;
}

/* Both tensors are contiguous float64. */
static void add_scaled(const bandattn_tensor *to, int64_t row, double factor,
                       const bandattn_tensor *from, int64_t from_row) {
    const int64_t channels = to->shape[3];
    for (int64_t e = 0; e < channels; e++)
        ((double *)to->data)[row * channels + e] +=
            factor * ((const double *)from->data)[from_row * channels + e];
}

/* The gradients in float64 from the call's own LSE and output, which the reference cannot take. */
static void gradients_of_a_shard(call *c, const bandattn_gradients *d) {
    const bandattn_args *a = &c->args;
    const int64_t sq = a->q.shape[1], heads = a->q.shape[2], sk = a->k.shape[1];
    const bandattn_tensor scores = TENSOR(F64, PLAIN, 1, heads, sq, sk);
    const bandattn_tensor q = copy_of(&a->q, F64, PLAIN), k = copy_of(&a->k, F64, PLAIN);
    const bandattn_tensor v = copy_of(&a->v, F64, PLAIN), d_out = copy_of(&d->d_out, F64, PLAIN);
    CHECK(!bandattn_weights(args_of(c), BANDATTN_SCORES, &scores, NULL), "the reference refused");
    fill(&d->d_q, 0);
    fill(&d->d_k, 0);
    fill(&d->d_v, 0);
    for (int64_t n = 0; n < heads * sq; n++) {
        const int64_t row = n % sq * heads + n / sq;
        const double *own = (const double *)d_out.data + row * 8, lse = get(&a->lse, n);
        double delta = -get(&d->d_lse, n);
        for (int e = 0; e < 8; e++)
            delta += own[e] * get(&a->out, row * 8 + e);
        for (int64_t j = 0; j < sk; j++) {
            const double weight = exp(get(&scores, n * sk + j) - lse);
            double d_weight = 0;
            for (int e = 0; e < 8; e++)
                d_weight += own[e] * ((const double *)v.data)[j * 8 + e];
            add_scaled(&d->d_q, row, weight * (d_weight - delta) * M_LN2, &k, j);
            add_scaled(&d->d_k, j, weight * (d_weight - delta) * M_LN2, &q, row);
            add_scaled(&d->d_v, j, weight, &d_out, row);
        }
    }
}

/* Each row's weights must be powers of two, and its output integers up to 4. Then dP - delta + dLSE
 * is an integer from 8 to 32, and dS is exact and positive. The tolerance is for sums in f32 of
 * weights from an f32 LSE. The smallest term is over 20 times as large. */
static void check_backward(call *c, bool merged) {
    bandattn_gradients d = all_gradients(c);
    d.merged = merged;
    d.d_lse = new_tensor(F32, PLAIN, 3, c->args.lse.shape);
    fill(&d.d_lse, 16);
    fill(&d.d_out, 0);
    for (int64_t row = 0; row < count_of(&d.d_lse); row++)
        put(&d.d_out, row * 8 + random_int(0, 7), (double)random_int(1, 2));
    const bandattn_gradients exact = with_new_gradients(&d, F64);
    differentiate(c, &d);
    if (merged)
        gradients_of_a_shard(c, &exact);
    else
        CHECK(!bandattn_reference_backward(args_of(c), &exact, NULL), "the reference refused");
    check_relative("d_q", &d.d_q, &exact.d_q, 1e-5);
    check_relative("d_k", &d.d_k, &exact.d_k, 1e-5);
    check_relative("d_v", &d.d_v, &exact.d_v, 1e-5);
}

/* A window of 2^n keys has weights that sum to a power of two. The shapes are decode, whose softmax
 * is recomputed, prefill, and a chain of several tiles. */
static void gradients_in_a_window(void) {
    const int64_t shapes[][3] = {{3, 2, 4096}, {20, 1, 4096}, {270, 4, 128}}; /* Sq, H, window */
    for (int n = 0; n < 2 * COUNT(shapes); n++, free_tensors()) {
        seed_random((uint64_t)n);
        const int64_t *shape = shapes[n / 2];
        call c = periodic_call(shape[0], shape[1], shape[0] + shape[2] + random_int(0, 200),
                               n % 2 ? BF16 : F32);
        c.band.align = BANDATTN_BOTTOM_RIGHT;
        c.band.window = shape[2];
        attend(&c);
        check_backward(&c, false);
    }
}

/* As one shard of a longer row, a call is given its LSE and output, so any band and values do. */
static void gradients_in_any_band(void) {
    for (int seed = 0; seed < trials(10); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = periodic_call(PICK(1, 9, 17), 2, near_an_edge(1000, 5000),
                               (int32_t)PICK(F32, F16, BF16, BF16, BF16));
        generate_long_band(&c);
        for (int64_t n = 0; n < count_of(&c.args.v); n++)
            put(&c.args.v, n, (double)random_int(0, 8));
        for (int64_t n = 0; n < count_of(&c.args.out); n++)
            put(&c.args.out, n, (double)random_int(0, 4));
        for (int64_t n = 0; n < count_of(&c.args.lse); n++)
            put(&c.args.lse, n, (double)random_int(14, 15) * M_LN2);
        check_backward(&c, true);
    }
}

int main(void) {
    const test tests[] = {TEST(in_any_band_and_cache),
                          TEST(in_many_splits),
                          TEST(alone_in_its_block),
                          TEST(beside_much_heavier_keys),
                          TEST(rounded_weights_still_sum_to_one),
                          TEST(gradients_in_a_window),
                          TEST(gradients_in_any_band)};
    return run_on_every_kernel(tests, COUNT(tests));
}
