/* Attention over a quantised cache against attention over the numbers that it stands for, in f32.
 *
 * The two have the same bits, unless the decode kernel applies the scales to scores and weights. A
 * scale that is a power of two gives the same bits even then, so most tests use those. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"
#include "support/plain.h"
#include "support/quantized.h"

static uint8_t random_code(int32_t dtype) {
    for (;;) {
        const uint8_t code = (uint8_t)random_int(0, 255);
        if (fabs(number_of_code(dtype, code)) <= 448) return code;
    }
}

/* Random codes for numbers of about unit size. Where `floats` has NaN the row stays poison, and a
 * scale of that row's own becomes NaN. */
static quantized quantized_like(const bandattn_tensor *floats, int32_t kind, bool any_scale) {
    const int last = floats->rank - 1;
    quantized q = new_quantized(kind, floats->rank, floats->shape);
    if (!q.format) q.scale = generate_scale(floats->rank, floats->shape, 1.0 / 64);
    for (int64_t n = count_of(&q.scale) - 1; !any_scale && n >= 0; n--)
        put(&q.scale, n, (double)PICK(-2, 1, 2, 4) / 128);
    const int64_t dim = floats->shape[last], bytes = q.codes.shape[last];
    const int64_t rows = count_of(floats) / dim;
    const bool scale_per_row =
        q.scale.rank == floats->rank && count_of(&q.scale) == rows * q.scale.shape[last];
    for (int64_t row = 0; row < rows; row++) {
        if (isnan(get(floats, row * dim))) {
            if (scale_per_row) put(&q.scale, row * q.scale.shape[last], NAN);
            continue;
        }
        for (int64_t n = row * bytes; n < (row + 1) * bytes; n++)
            *byte_at(&q.codes, n) = random_code(q.format ? I8 : kind);
        for (int64_t n = 0; q.format && n < bytes; n += bytes / (dim / 32)) {
            for (int64_t at = row * bytes + n;
                 at <= row * bytes + n + 2 * (int64_t)has_minimum(kind); at += 2) {
                const uint16_t half =
                    ba_to_f16((float)random_normal() * 2 / (float)largest_block_code(kind));
                *byte_at(&q.codes, at) = (uint8_t)half;
                *byte_at(&q.codes, at + 1) = (uint8_t)(half >> 8);
            }
        }
    }
    return q;
}

typedef struct twins {
    call quantized, floats;
    quantized k, v; /* those that are quantised */
} twins;

/* A kind of 0 leaves the tensor as floats. */
static twins twins_with(const call *c, int32_t k_kind, int32_t v_kind, bool any_scale) {
    twins t = {.quantized = with_new_outputs(c), .floats = with_new_outputs(c)};
    bandattn_args *a = &t.quantized.args;
    if (k_kind) {
        t.k = quantized_like(&c->args.k, k_kind, any_scale);
        a->k = t.k.codes, a->k_scale = t.k.scale, a->k_format = t.k.format;
        t.floats.args.k = decoded(&t.k, F32);
    }
    if (v_kind) {
        t.v = quantized_like(&c->args.v, v_kind, any_scale);
        a->v = t.v.codes, a->v_scale = t.v.scale, a->v_format = t.v.format;
        t.floats.args.v = decoded(&t.v, F32);
    }
    return t;
}

static twins twins_of(const call *c, int32_t k_kind, int32_t v_kind) {
    return twins_with(c, k_kind, v_kind, c->args.invariant || test_on_gpu);
}

static bool same_row(const call *a, const call *b, int64_t row) {
    const bandattn_tensor *x = &a->args.out, *y = &b->args.out;
    const int64_t dim = x->shape[x->rank - 1];
    for (int64_t n = row * dim; n < (row + 1) * dim; n++)
        if (isnan(get(x, n)) ||
            memcmp(address_of(x, n), address_of(y, n), (size_t)ba_dtype_size(x->dtype)) != 0)
            return false;
    return true;
}

static bool may_round(const bandattn_args *a) { return a->compute == BF16 || a->compute == F16; }

static bool has_integer_codes(const bandattn_tensor *t) { return t->dtype == I8 || t->dtype == U8; }

/* The integer decode kernel is held to f16's last bit of numbers of unit size, which is an eighth
 * of bf16's. test_integer_decode.c has the finer tests. */
static bool near_row(const call *a, const call *b, int64_t row) {
    const bandattn_args *args = &a->args;
    if (!may_round(args) || args->invariant || test_on_gpu || !has_integer_codes(&args->k) ||
        !has_integer_codes(&args->v))
        return false;
    const int64_t dim = args->out.shape[args->out.rank - 1];
    for (int64_t n = row * dim; n < (row + 1) * dim; n++) {
        const double wanted = get(&b->args.out, n);
        if (!(fabs(get(&args->out, n) - wanted) <=
              0x1p-9 + 2 * roundoff(args->out.dtype) * fabs(wanted)))
            return false;
    }
    return true;
}

/* Where 16 bits are allowed, a few rows over a quantised cache still run in f32, or on its codes.
 */
static void check_twins(twins *t) {
    attend(&t->quantized);
    attend(&t->floats);
    const bandattn_tensor *out = &t->quantized.args.out;
    CHECK(surroundings_untouched(out), "bytes around out were written");
    call in_f32 = t->floats;
    if (may_round(&in_f32.args) && !test_on_gpu) {
        in_f32 = with_new_outputs(&t->floats);
        in_f32.args.compute = F32;
        attend(&in_f32);
    } else {
        CHECK(same_bits(&t->quantized.args.lse, &t->floats.args.lse), "the LSE has other bits");
    }
    for (int64_t row = count_of(out) / out->shape[out->rank - 1] - 1; row >= 0; row--)
        if (!CHECK(same_row(&t->quantized, &t->floats, row) ||
                       same_row(&t->quantized, &in_f32, row) ||
                       near_row(&t->quantized, &in_f32, row),
                   "row %" PRId64 " has other bits, with k of type %d and v of type %d", row,
                   t->quantized.args.k.dtype, t->quantized.args.v.dtype))
            return;
}

static void any_call_in_any_form(void) {
    for (int seed = 0; seed < trials(240); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        sizes s = generate_sizes(seed % 10 ? 1000000 : 5000000);
        if (seed % 2) s.dim = ba_round_up(s.dim, 32), s.v_dim = ba_round_up(s.v_dim, 32);
        call c = generate_call(s);
        c.args.invariant = ONE_IN(4);
        if (ONE_IN(3)) c.args.compute = BF16;
        if (ONE_IN(2)) c = generate_form(&c);
        const int64_t floats = PICK(0, 0, 0, 0, 'k', 'v');
        twins t = twins_of(&c, floats == 'k' ? 0 : generate_quantized_kind(s.dim),
                           floats == 'v' ? 0 : generate_quantized_kind(s.v_dim));
        check_twins(&t);
    }
}

static void any_scale_is_accurate(void) {
    for (int seed = 0; seed < trials(100); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const call c = generate_call(generate_sizes(500000));
        twins t =
            twins_with(&c, (int32_t)PICK(I8, E4M3, E5M2), (int32_t)PICK(I8, E4M3, E5M2), true);
        attend(&t.quantized);
        t.floats.args.out = t.quantized.args.out;
        t.floats.args.lse = t.quantized.args.lse;
        check_results(&t.floats);
    }
}

/* Each format has its own micro-kernels for each count of rows. These caches are dense. */
static void every_count_of_rows(void) {
    const int32_t kinds[] = {I8, E4M3, E5M2, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL};
    for (int n = 0; n < (test_on_gpu ? 3 : COUNT(kinds)); n++) {
        for (int64_t rows = 1; rows <= (test_on_gpu ? 2 : 13); rows++, free_tensors()) {
            seed_random((uint64_t)rows);
            call c = random_call((sizes){
                .sq = 1, .sk = 45, .heads = 2 * rows, .kv_heads = 2, .dim = n < 3 ? 168 : 160});
            for (c.args.invariant = 0; c.args.invariant < 2; c.args.invariant++) {
                twins t = twins_of(&c, kinds[n], kinds[n]);
                for (int i = 0; i < 2; i++) {
                    bandattn_tensor *codes = i ? &t.quantized.args.v : &t.quantized.args.k;
                    const bandattn_tensor dense = new_tensor(codes->dtype, PLAIN, 4, codes->shape);
                    for (int64_t at = count_of(codes) - 1; at >= 0; at--)
                        *byte_at(&dense, at) = *byte_at(codes, at);
                    *codes = dense;
                }
                check_twins(&t);
            }
        }
    }
}

/* A mask leaves holes in the middle of a block, whose scales are NaN. */
static void hidden_keys_are_inert(void) {
    for (int seed = 0; seed < trials(20); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = random_call((sizes){.sq = PICK(1, 40), .sk = 150, .heads = 2, .dim = 32});
        c.args.mask = TENSOR(BOOL, PLAIN, 150);
        for (int64_t j = 0; j < 150; j++) {
            const bandattn_tensor k = slice(c.args.k, 1, j, 1), v = slice(c.args.v, 1, j, 1);
            put(&c.args.mask, j, j % 3 != 1);
            if (j % 3 == 1) fill(&k, NAN), fill(&v, NAN);
        }
        twins t = twins_of(&c, generate_quantized_kind(32), generate_quantized_kind(32));
        check_twins(&t);
    }
}

/* MLA. With another scale, the values are not the keys' first channels after all. */
static void values_that_are_a_view_of_the_keys(void) {
    for (int seed = 0; seed < trials(24); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const call c =
            random_call((sizes){.sq = 1, .sk = 70, .heads = PICK(2, 20), .dim = 96, .v_dim = 64});
        twins t = twins_of(&c, generate_quantized_kind(96), 0);
        t.v = t.k;
        t.v.codes.shape[3] = t.k.codes.shape[3] / 3 * 2;
        if (t.v.scale.rank && t.v.scale.shape[t.v.scale.rank - 1] > 1)
            t.v.scale.shape[t.v.scale.rank - 1] = 64;
        if (!t.v.format && ONE_IN(2)) t.v.scale = LIST(F32, 0x1p-4);
        bandattn_args *a = &t.quantized.args;
        a->v = t.v.codes, a->v_scale = t.v.scale, a->v_format = t.v.format;
        t.floats.args.v = decoded(&t.v, F32);
        check_twins(&t);
    }
}

/* In f64 the product of a code and a scale is exact, so here too the bits are the same. */
static void the_reference_and_the_weights(void) {
    for (int seed = 0; seed < trials(20); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = generate_call((sizes){3, 20, 2, 4, 2, 32, 64, F32});
        c.args.out = new_tensor(F64, PLAIN, 4, c.args.out.shape);
        if (ONE_IN(2)) c = with_pages(&c, 3);
        twins t = twins_with(&c, generate_quantized_kind(32), generate_quantized_kind(64), true);
        t.floats.args.k = decoded(&t.k, F64);
        t.floats.args.v = decoded(&t.v, F64);
        const bandattn_tensor ours = TENSOR(F64, PLAIN, 2, 4, 3, 20),
                              wanted = TENSOR(F64, PLAIN, 2, 4, 3, 20);
        CHECK(!bandattn_reference(args_of(&t.quantized), NULL) &&
                  !bandattn_reference(args_of(&t.floats), NULL) &&
                  same_results(&t.quantized, &t.floats),
              "the reference differs");
        CHECK(!bandattn_weights(args_of(&t.quantized), BANDATTN_SCORES, &ours, NULL) &&
                  !bandattn_weights(args_of(&t.floats), BANDATTN_SCORES, &wanted, NULL) &&
                  same_bits(&ours, &wanted),
              "the scores differ");
    }
}

#define REFUSES(status, words, ...)                          \
    do {                                                     \
        call c = good;                                       \
        __VA_ARGS__;                                         \
        CHECK_REFUSED(&c, BANDATTN_##status, words);         \
        CHECK(untouched(&good.args.out), "out was written"); \
    } while (0)

static void bad_scales(void) {
    const call floats = random_call((sizes){.sq = 2, .sk = 5, .heads = 2, .kv_heads = 2});
    call good = twins_of(&floats, I8, E4M3).quantized;
    const bandattn_tensor none = {0};
    REFUSES(BAD_VALUE, "k_scale is not given: k has type i8", c.args.k_scale = none);
    REFUSES(BAD_VALUE, "v_scale is not given: v has type f8_e4m3", c.args.v_scale = none);
    REFUSES(BAD_VALUE,
            "k_scale has shape (2): it must broadcast to the cache's shape = (1, 5, 2, 64)",
            c.args.k_scale = LIST(F32, 1, 1));
    REFUSES(BAD_TYPE, "v_scale has type i32", c.args.v_scale = LIST(I32, 1));
    REFUSES(BAD_VALUE, "k_scale is given, but k is f32", c.args.k = floats.args.k);
    REFUSES(BAD_TYPE, "k_format is q8_0 but k has type i8", c.args.k_format = Q8_0);
    REFUSES(BAD_TYPE, "q has type i8", c.args.q.dtype = I8);
    REFUSES(BAD_VALUE, "out overlaps v_scale",
            c.args.v_scale = bandattn_tensor1(c.args.out.data, F32, 1));

    bandattn_gradients d = BANDATTN_GRADIENTS_INIT;
    d.d_q = new_tensor(F32, PLAIN, 4, good.args.q.shape);
    bandattn_error error = {""};
    CHECK(bandattn_backward(test_context, args_of(&good), &d, &error) == BANDATTN_UNSUPPORTED &&
              strstr(error.message, "k is quantised") && untouched(&d.d_q),
          "a gradient was not refused: %s", error.message);
}

static void bad_formats(void) {
    const call floats = random_call((sizes){.sq = 2, .sk = 5});
    call good = twins_of(&floats, Q8_0, Q4_0).quantized;
    REFUSES(BAD_TYPE, "k has type u8 but k_format is not given", c.args.k_format = 0);
    REFUSES(BAD_VALUE, "k_format is 1: it must be BANDATTN_Q8_0", c.args.k_format = F32);
    REFUSES(BAD_TYPE, "k has the unknown type 12", c.args.k.dtype = Q8_0);
    if (test_on_gpu) {
        REFUSES(UNSUPPORTED, "k_format is q8_0: only the CPU has block formats", (void)0);
        return;
    }
    REFUSES(BAD_VALUE, "the head size is 40: it must be a multiple of 32", c.args.q.shape[3] = 40);
    REFUSES(BAD_VALUE, "k has rows of 68 bytes: 64 channels of q4_0 take 36",
            c.args.k_format = Q4_0);
    REFUSES(BAD_VALUE, "v has rows of 36 bytes: in q8_0 they must be 1 to 32 blocks",
            c.args.v_format = Q8_0);
    REFUSES(BAD_VALUE, "v has rows of 594 bytes", c.args.v.shape[3] = 594);
    REFUSES(BAD_TYPE, "v_format is q4_0 but v has type f32", c.args.v = floats.args.v);
    REFUSES(BAD_VALUE, "v_scale is given, but v is q4_0", c.args.v_scale = LIST(F32, 1));
}

int main(void) {
    const test tests[] = {TEST(any_call_in_any_form),
                          TEST(any_scale_is_accurate),
                          TEST(every_count_of_rows),
                          CPU_TEST(hidden_keys_are_inert),
                          TEST(values_that_are_a_view_of_the_keys),
                          TEST(the_reference_and_the_weights),
                          TEST(bad_scales),
                          TEST(bad_formats)};
    return run_on_every_kernel(tests, COUNT(tests));
}
