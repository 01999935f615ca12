/* A row depends only on the keys that it sees, whatever the other rows' keys hold. */
#include "support/accuracy.h"
#include "support/forms.h"
#include "support/generate.h"

/* Query i and key j belong to the documents i mod 4 and j mod 4, or else to the quarters that they
 * lie in. Only a mask or key_range keeps the documents apart. */
enum { DOCUMENTS = 4, SPOILED = 1 };

typedef struct documents {
    call c;
    bool interleaved;
} documents;

static int64_t document_of(const documents *d, int64_t n, int64_t count) {
    return d->interleaved ? n % DOCUMENTS : n * DOCUMENTS / count;
}

static documents generate_documents(int seed, int64_t sq, int64_t sk) {
    seed_random((uint64_t)seed);
    const int64_t kv_heads = PICK(1, 2);
    documents d = {random_call((sizes){.sq = sq,
                                       .sk = sk,
                                       .heads = kv_heads * PICK(1, 2),
                                       .kv_heads = kv_heads,
                                       .dim = PICK(8, 40),
                                       .v_dim = PICK(5, 32),
                                       .dtype = generate_float_type()}),
                   ONE_IN(2)};
    bandattn_args *a = &d.c.args;
    if (ONE_IN(2)) a->out = new_tensor(a->q.dtype, PLAIN, 4, a->out.shape);
    if (ONE_IN(3)) a->sinks = TENSOR(F32, PLAIN, a->q.shape[2]);
    fill_normal(&a->sinks, 1);
    if (ONE_IN(5)) a->dropout = 0.25;
    if (d.interleaved || ONE_IN(2)) {
        a->mask = TENSOR((int32_t)PICK(BOOL, F16), PLAIN, sq, sk);
        for (int64_t n = 0; n < sq * sk; n++) {
            const bool same = document_of(&d, n / sk, sq) == document_of(&d, n % sk, sk);
            const double bias = same ? 0.0 : -INFINITY;
            put(&a->mask, n, a->mask.dtype == BOOL ? same : bias);
        }
        return d;
    }
    d.c.band.key_range = TENSOR(I32, PLAIN, 1, sq, 2);
    for (int64_t n = 0; n < 2 * sq; n++) {
        const int64_t bound = (document_of(&d, n / 2, sq) + n % 2) * sk / DOCUMENTS;
        put(&d.c.band.key_range, n, (double)bound);
    }
    return d;
}

/* A copy in which one token of the spoiled document holds `value` in a channel of each head. */
static bandattn_tensor spoiled(const documents *d, const bandattn_tensor *t, double value) {
    const bandattn_tensor copy = copy_of(t, t->dtype, PLAIN);
    int64_t token;
    do
        token = random_int(0, t->shape[1] - 1);
    while (document_of(d, token, t->shape[1]) != SPOILED);
    const bandattn_tensor channel =
        slice(slice(copy, 1, token, 1), 3, random_int(0, t->shape[3] - 1), 1);
    fill(&channel, value);
    return copy;
}

static bool is_finite(const bandattn_tensor *t) {
    for (int64_t n = 0; n < count_of(t); n++)
        if (!isfinite(get(t, n))) return false;
    return true;
}

static double largest_of(const bandattn_tensor *t) {
    double largest = 0;
    for (int64_t n = 0; n < count_of(t); n++)
        largest = fmax(largest, fabs(get(t, n)));
    return largest;
}

/* Requires that the other documents' tokens are as in `clean`, to a share of its largest element.
 * Returns whether the spoiled document is finite. */
static bool check_others(const char *name, const documents *d, const bandattn_tensor *got,
                         const bandattn_tensor *clean, double share) {
    const int64_t tokens = got->shape[1], each = count_of(got) / tokens;
    const double allowed = share * largest_of(clean);
    bool finite = true;
    for (int64_t n = 0; n < tokens * each; n++) {
        if (document_of(d, n / each, tokens) == SPOILED)
            finite &= isfinite(get(got, n));
        else if (!CHECK(fabs(get(got, n) - get(clean, n)) <= allowed,
                        "%s of token %" PRId64 " is %g, not %g", name, n / each, get(got, n),
                        get(clean, n)))
            break;
    }
    return finite;
}

/* A GPU redoes a row on another kernel, which does not round its operands. */
static double gpu_share(void) { return test_on_gpu ? 0x1p-5 : 0; }

static void a_bad_key_or_value_stays_in_its_document(void) {
    for (int seed = 0; seed < trials(40); seed++, free_tensors()) {
        const int64_t sq = (int64_t[]){4, 12, 28, PREFILL_ROWS + 3}[seed % 4];
        documents d = generate_documents(seed, sq, seed % 4 < 2 && seed % 3 ? 2400 : 300);
        call c = with_new_outputs(&d.c);
        if (seed % 5)
            c.args.v = spoiled(&d, &c.args.v, seed % 2 ? INFINITY : NAN);
        else
            c.args.k = spoiled(&d, &c.args.k, NAN);
        attend(&d.c);
        attend(&c);
        const bool finite = check_others("out", &d, &c.args.out, &d.c.args.out, gpu_share());
        CHECK(!finite || c.args.dropout > 0, "the document that holds it is finite");
    }
}

static void a_later_value_does_not_reach_earlier_tokens(void) {
    for (int n = 0; n < 4; n++, free_tensors()) {
        const int64_t sq = n % 2 ? 5 : PREFILL_ROWS;
        call clean = random_call((sizes){.sq = sq, .sk = sq, .dtype = n < 2 ? F32 : BF16});
        clean.band.causal = 1;
        attend(&clean);
        call c = with_new_outputs(&clean);
        put(&c.args.v, count_of(&c.args.v) - 1, INFINITY);
        attend(&c);
        const bandattn_tensor got = slice(c.args.out, 1, 0, sq - 1),
                              wanted = slice(clean.args.out, 1, 0, sq - 1);
        CHECK(same_bits(&got, &wanted) && !is_finite(&c.args.out), "with %" PRId64 " tokens", sq);
    }
}

/* One task takes both heads of a decode step, and so reads each key on both. */
static void a_key_that_only_another_head_sees_is_inert(void) {
    call c = RAMP(.sq = 1, .sk = 2, .heads = 2, .kv_heads = 2, .dim = 1, .v_dim = 1);
    c.args.mask = bandattn_tensor3(LIST(BOOL, 1, 0, 0, 1).data, BOOL, 2, 1, 2);
    put(&c.args.v, 1, NAN);
    put(&c.args.v, 2, NAN);
    attend(&c);
    CHECK(get(&c.args.out, 0) == 1 && get(&c.args.out, 1) == 2, "the heads give %g and %g",
          get(&c.args.out, 0), get(&c.args.out, 1));
}

static void check_gradients_stay(bool under_softcap) {
    for (int seed = 0; seed < trials(24); seed++, free_tensors()) {
        documents d = generate_documents(seed, (int64_t[]){4, 28, 272}[seed % 3], 80);
        d.c.args.softcap = under_softcap ? 30 : 0;
        const bandattn_gradients clean = all_gradients(&d.c);
        bandattn_gradients got = with_new_gradients(&clean, 0);
        call c = with_new_outputs(&d.c);
        bandattn_tensor *inputs[] = {&c.args.q, &c.args.k, &c.args.v, &got.d_out};
        bandattn_tensor *input = inputs[seed % (under_softcap ? 2 : 4)];
        *input = spoiled(&d, input, under_softcap || seed % 8 == 2 ? INFINITY : NAN);
        attend(&d.c);
        differentiate(&d.c, &clean);
        attend(&c);
        differentiate(&c, &got);

        /* The rows of a spoiled tile are summed in another order. */
        const double share = fmax(gpu_share(), c.args.q.dtype == F32 ? 0x1p-18 : 0x1p-6);
        bool finite = check_others("d_q", &d, &got.d_q, &clean.d_q, share);
        finite &= check_others("d_k", &d, &got.d_k, &clean.d_k, share);
        finite &= check_others("d_v", &d, &got.d_v, &clean.d_v, share);
        CHECK(!finite || c.args.dropout > 0 || under_softcap,
              "the document that holds it is finite");
    }
}

static void gradients_stay_in_their_document(void) { check_gradients_stay(false); }

/* Under a softcap, an infinite query or key has finite scores. */
static void gradients_stay_where_outputs_are_finite(void) { check_gradients_stay(true); }

static void hidden_slots_may_hold_nan(void) {
    for (int n = 0; n < 4; n++, free_tensors()) {
        const int64_t sq = n % 2 ? PREFILL_ROWS : 2;
        call c = random_call((sizes){.sq = sq, .sk = 40, .dim = 16, .dtype = BF16});
        if (n < 2) {
            c.args.mask = TENSOR(BOOL, PLAIN, 40);
            for (int64_t j = 0; j < 40; j++)
                put(&c.args.mask, j, j < 30);
        } else {
            c.band.key_range = TENSOR(I32, PLAIN, 1, sq, 2);
            for (int64_t at = 0; at < 2 * sq; at++)
                put(&c.band.key_range, at, at % 2 ? 30 : 0);
        }
        const bandattn_tensor k = slice(c.args.k, 1, 30, 10), v = slice(c.args.v, 1, 30, 10);
        fill(&k, NAN);
        fill(&v, NAN);
        bandattn_gradients d = all_gradients(&c);
        check_against_reference(&c);
        check_gradients(&c, &d);
    }
}

int main(void) {
    const test tests[] = {TEST(a_bad_key_or_value_stays_in_its_document),
                          CPU_TEST(a_later_value_does_not_reach_earlier_tokens),
                          TEST(a_key_that_only_another_head_sees_is_inert),
                          TEST(gradients_stay_in_their_document),
                          TEST(gradients_stay_where_outputs_are_finite),
                          TEST(hidden_slots_may_hold_nan)};
    return run_on_every_kernel(tests, COUNT(tests));
}
