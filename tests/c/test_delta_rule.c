/* The gated delta rule. */
#include <float.h>

#include "support/forms.h"
#include "support/generate.h"

typedef bandattn_delta_rule_args arguments;

/* Any layout, or one in which the last two axes of a state, or tokens and channels, change places.
 */
static bandattn_tensor generate_tensor(int32_t dtype, int axis, int64_t n0, int64_t n1, int64_t n2,
                                       int64_t n3) {
    int64_t shape[] = {n0, n1, n2, n3};
    if (!ONE_IN(3)) return new_tensor(dtype, generate_layout(), 4, shape);
    shape[3] = shape[axis], shape[axis] = n3;
    bandattn_tensor t = new_tensor(dtype, PLAIN, 4, shape);
    const int64_t stride = t.stride[axis];
    t.shape[axis] = shape[3], t.stride[axis] = 1;
    t.shape[3] = n3, t.stride[3] = stride;
    return t;
}

static bandattn_tensor like(const bandattn_tensor *t, int32_t dtype, int axis) {
    return generate_tensor(dtype, axis, t->shape[0], t->shape[1], t->shape[2], t->shape[3]);
}

static void fill_between(const bandattn_tensor *t, double low, double high) {
    for (int64_t n = count_of(t) - 1; n >= 0; n--)
        put(t, n, low + (high - low) * (double)random_int(0, 1000) / 1000);
}

/* Keys have a length near 1 or are normalised, as they must for the recurrence to be stable. */
static arguments generate_problem(int seed) {
    seed_random((uint64_t)seed);
    const int64_t batch = PICK(1, 2, 3), key_heads = PICK(1, 2), heads = key_heads * PICK(1, 2, 3);
    const int64_t dim = PICK(1, 5, 16, 32, 40), v_dim = PICK(1, 7, 16, 64, 72, 130);
    const int64_t tokens = random_int(0, PICK(1, 3, 40, 70));
    arguments a = {sizeof a, .normalize = ONE_IN(2), .heads_by_remainder = ONE_IN(3)};
    a.q = generate_tensor(generate_float_type(), 1, batch, tokens, key_heads, dim);
    a.k = like(&a.q, generate_float_type(), 1);
    a.v = generate_tensor(generate_float_type(), 1, batch, tokens, heads, v_dim);
    a.out = like(&a.v, F32, 1);
    a.beta = TENSOR(generate_float_type(), generate_layout(), batch, tokens, heads);
    a.gate = ONE_IN(2) ? TENSOR(F32, generate_layout(), batch, tokens, heads)
                       : generate_tensor(generate_float_type(), 1, batch, tokens, heads, dim);
    a.state_out = generate_tensor(F32, 2, batch, heads, dim, v_dim);
    if (!ONE_IN(4)) a.state = like(&a.state_out, F32, 2);
    if (ONE_IN(3)) a.scale = bandattn_real_of(-0.3);
    fill_normal(&a.q, 1);
    fill_normal(&a.k, a.normalize ? 3 : 0.6 / sqrt((double)dim));
    fill_normal(&a.v, 1);
    fill_normal(&a.state, 1);
    fill_between(&a.beta, 0, 1);
    fill_between(&a.gate, -(double)PICK(1, 20, 2000) / 20, 0);
    return a;
}

static void run(const bandattn_context *context, const arguments *a) {
    bandattn_error error = {""};
    CHECK(!bandattn_delta_rule(context, a, &error), "%s", error.message);
}

static arguments with_own_outputs(arguments a, int32_t dtype) {
    a.out = like(&a.out, dtype, 1);
    a.state_out = like(&a.state_out, dtype, 2);
    if (a.earlier_states.dtype) a.earlier_states = like(&a.earlier_states, dtype, 2);
    return a;
}

/* Sixteen roundings of the largest element, or of 1. What is not written stays NaN in both. */
static void check_close(const char *name, const bandattn_tensor *got,
                        const bandattn_tensor *exact) {
    double largest = 1;
    for (int64_t n = count_of(got) - 1; n >= 0; n--)
        largest = fmax(largest, fabs(get(exact, n)));
    for (int64_t n = count_of(got) - 1; n >= 0; n--) {
        const double x = get(got, n), wanted = get(exact, n);
        if (!CHECK(isnan(wanted) ? isnan(x) : fabs(x - wanted) <= 8 * FLT_EPSILON * largest,
                   "%s[%" PRId64 "] is %.9g, not %.9g", name, n, x, wanted))
            return;
    }
    CHECK(!got->dtype || surroundings_untouched(got), "bytes around %s were written", name);
}

static void check_against_reference(const arguments *a) {
    const arguments exact = with_own_outputs(*a, F64);
    run(test_context, a);
    CHECK(!bandattn_reference_delta_rule(&exact, NULL), "the reference refused the call");
    check_close("out", &a->out, &exact.out);
    check_close("state_out", &a->state_out, &exact.state_out);
    check_close("earlier_states", &a->earlier_states, &exact.earlier_states);
}

static void random_problems_match_the_reference(void) {
    for (int seed = 0; seed < trials(50); seed++, free_tensors()) {
        arguments a = generate_problem(seed);
        const int64_t *s = a.state_out.shape;
        if (ONE_IN(3))
            a.earlier_states = generate_tensor(F32, 2, PICK(0, 1, 3) * s[0], s[1], s[2], s[3]);
        check_against_reference(&a);
    }
}

/* Keys e0, e1 and e0 again, with beta = 1 and a decay of a half: the third value replaces the
 * first.
 */
static void a_key_recalls_its_last_value(void) {
    const bandattn_tensor k = LIST(F32, 1, 0, 0, 1, 1, 0), q = LIST(F32, 1, 0, 1, 0, 0, 1);
    const bandattn_tensor v = LIST(F32, 8, 4, 3), ones = LIST(F32, 1, 1, 1);
    const bandattn_tensor gate = LIST(F32, -log(2), -log(2), -log(2));
    const arguments a = {sizeof a,
                         .q = bandattn_tensor4(q.data, F32, 1, 3, 1, 2),
                         .k = bandattn_tensor4(k.data, F32, 1, 3, 1, 2),
                         .v = bandattn_tensor4(v.data, F32, 1, 3, 1, 1),
                         .gate = bandattn_tensor3(gate.data, F32, 1, 3, 1),
                         .beta = bandattn_tensor3(ones.data, F32, 1, 3, 1),
                         .out = TENSOR(F32, PLAIN, 1, 3, 1, 1),
                         .state_out = TENSOR(F32, PLAIN, 1, 1, 2, 1),
                         .scale = bandattn_real_of(1)};
    const bandattn_tensor out = LIST(F64, 8, 4, 2), state = LIST(F64, 3, 2);
    check_against_reference(&a);
    check_close("out", &a.out, &out);
    check_close("state_out", &a.state_out, &state);
}

static arguments part_of(arguments a, int64_t first, int64_t count) {
    bandattn_tensor *const tensors[] = {&a.q, &a.k, &a.v, &a.gate, &a.beta, &a.out};
    for (int n = 0; n < COUNT(tensors); n++)
        *tensors[n] = slice(*tensors[n], 1, first, count);
    return a;
}

/* The parts also have other threads and strides, and keep their state in place. */
static void cutting_a_sequence_changes_no_bit(void) {
    for (int seed = 0; seed < trials(40); seed++, free_tensors()) {
        const arguments whole = generate_problem(seed);
        run(test_context, &whole);
        arguments parts = with_own_outputs(whole, F32);
        bandattn_context *context = context_with((int32_t)PICK(1, 8));
        int64_t first = 0;
        do {
            const int64_t count = ba_min(PICK(0, 1, 1, 2, 33), whole.q.shape[1] - first);
            const arguments part = part_of(parts, first, count);
            run(context, &part);
            parts.state = parts.state_out;
            first += count;
        } while (first < whole.q.shape[1]);
        bandattn_context_destroy(context);
        CHECK(same_bits(&whole.out, &parts.out) && same_bits(&whole.state_out, &parts.state_out),
              "the bits differ");
    }
}

/* The first sequence's tokens become three packed sequences, one of them empty, and unused tokens.
 */
static void a_packed_sequence_has_the_bits_that_it_has_alone(void) {
    for (int seed = 0; seed < trials(30); seed++, free_tensors()) {
        arguments dense = generate_problem(seed);
        const int64_t *s = dense.state_out.shape, total = dense.q.shape[1];
        const int64_t cut = random_int(0, total), end = random_int(cut, total);
        const int64_t starts[] = {0, cut, cut, end};
        bandattn_tensor *const tensors[] = {&dense.q,    &dense.k,    &dense.v,
                                            &dense.gate, &dense.beta, &dense.out};
        for (int n = 0; n < COUNT(tensors); n++)
            *tensors[n] = slice(*tensors[n], 0, 0, 1);
        arguments packed = dense;
        bandattn_tensor *const unbatched[] = {&packed.q, &packed.k, &packed.v, &packed.gate,
                                              &packed.beta};
        for (int n = 0; n < COUNT(unbatched); n++)
            *unbatched[n] = without_batch(*unbatched[n]);
        packed.cu_seqlens = bandattn_tensor1(starts, I64, 4);
        packed.out = TENSOR(F32, generate_layout(), total, s[1], s[3]);
        packed.state = TENSOR(F32, PLAIN, 3, s[1], s[2], s[3]);
        packed.state_out = like(&packed.state, F32, 2);
        fill_normal(&packed.state, 1);
        run(test_context, &packed);

        fill(&dense.out, 0);
        const bandattn_tensor states = like(&packed.state, F32, 2);
        for (int b = 0; b < 3; b++) {
            arguments alone = part_of(dense, starts[b], starts[b + 1] - starts[b]);
            alone.state = slice(packed.state, 0, b, 1);
            alone.state_out = slice(states, 0, b, 1);
            run(test_context, &alone);
        }
        CHECK(same_bits(&packed.out, &dense.out) && same_bits(&packed.state_out, &states),
              "the bits differ");
    }
}

/* With beta = 0 the state only decays, through the subnormal range, where the CPU would be slow. */
static void strong_decay_leaves_zeros_and_no_subnormal(void) {
    static const double gates[] = {-1.3, -30, -100, -1e30, -INFINITY};
    for (int n = 0; n < COUNT(gates); n++, free_tensors()) {
        seed_random((uint64_t)n);
        arguments a = {sizeof a,
                       .q = TENSOR(F32, PLAIN, 1, 72, 1, 16),
                       .v = TENSOR(F32, PLAIN, 1, 72, 1, 16),
                       .gate = TENSOR(F32, PLAIN, 1, 72, 1),
                       .beta = TENSOR(F32, PLAIN, 1, 72, 1),
                       .out = TENSOR(F32, PLAIN, 1, 72, 1, 16),
                       .state = TENSOR(F32, PLAIN, 1, 1, 16, 16),
                       .state_out = TENSOR(F32, PLAIN, 1, 1, 16, 16)};
        a.k = a.q;
        fill_normal(&a.q, 0.2), fill_normal(&a.v, 1), fill_normal(&a.state, 1);
        fill(&a.gate, gates[n]), fill(&a.beta, 0);
        check_against_reference(&a);
        for (int64_t e = 0; e < count_of(&a.state_out); e++)
            if (!CHECK(get(&a.state_out, e) == 0, "a gate of %g leaves %g", gates[n],
                       get(&a.state_out, e)))
                break;
        fill(&a.beta, 1);
        check_against_reference(&a);
    }
}

static void a_plan_has_the_same_bits(void) {
    for (int seed = 0; seed < trials(6); seed++, free_tensors()) {
        const arguments direct = generate_problem(seed);
        arguments a = with_own_outputs(direct, F32);
        bandattn_plan *plan = NULL;
        uint64_t size = 0;
        run(test_context, &direct);
        CHECK(!bandattn_delta_rule_workspace_size(test_context, &a, &size, NULL), "refused");
        a.workspace = TENSOR(BOOL, PLAIN, (int64_t)(a.workspace_size = size)).data;
        CHECK(!bandattn_plan_delta_rule(test_context, &a, &plan, NULL) && untouched(&a.out) &&
                  !bandattn_run_plan(plan, 2, NULL),
              "refused");
        CHECK(same_bits(&a.out, &direct.out) && same_bits(&a.state_out, &direct.state_out),
              "the bits differ");
    }
}

static void check_refusal(arguments a, const char *words) {
    bandattn_error error = {""};
    CHECK(bandattn_delta_rule(test_context, &a, &error) && strstr(error.message, words),
          "\"%s\" lacks \"%s\"", error.message, words);
}

static int32_t always(void *user) { return user == NULL; }

static void refusals_and_interruption(void) {
    const arguments good = {sizeof good,
                            .q = TENSOR(F32, PLAIN, 2, 3, 2, 8),
                            .k = TENSOR(F32, PLAIN, 2, 3, 2, 8),
                            .v = TENSOR(F32, PLAIN, 2, 3, 4, 8),
                            .gate = TENSOR(F32, PLAIN, 2, 3, 4),
                            .beta = TENSOR(F32, PLAIN, 2, 3, 4),
                            .out = TENSOR(F32, PLAIN, 2, 3, 4, 8),
                            .state_out = TENSOR(F32, PLAIN, 2, 4, 8, 8)};
    arguments a = good;
    a.v = slice(a.v, 2, 0, 3);
    check_refusal(a, "v has 3 heads and q has 2");
    a = good, a.gate = TENSOR(F32, PLAIN, 2, 3, 4, 7);
    check_refusal(a, "gate has shape (2, 3, 4, 7)");
    a = good, a.state = TENSOR(BF16, PLAIN, 2, 4, 8, 8);
    check_refusal(a, "state has type bf16");
    a = good, a.earlier_states = TENSOR(F32, PLAIN, 3, 4, 8, 8);
    check_refusal(a, "a multiple of B = 2");
    a = good, a.out = a.v;
    check_refusal(a, "out overlaps v");
    a = good, a.state = a.state_out, a.state.stride[2] = 1, a.state.stride[3] = 8;
    check_refusal(a, "state_out overlaps state");
    a = good, a.scale = bandattn_real_of(INFINITY);
    check_refusal(a, "scale is inf");
    CHECK(untouched(&good.out) && untouched(&good.state_out), "a refused call has written");
    a = good, a.should_stop = always;
    CHECK(bandattn_delta_rule(test_context, &a, NULL) == BANDATTN_INTERRUPTED, "it did not stop");
}

int main(void) {
    const test tests[] = {TEST(random_problems_match_the_reference),
                          TEST(a_key_recalls_its_last_value),
                          TEST(cutting_a_sequence_changes_no_bit),
                          TEST(a_packed_sequence_has_the_bits_that_it_has_alone),
                          TEST(strong_decay_leaves_zeros_and_no_subnormal),
                          TEST(a_plan_has_the_same_bits),
                          TEST(refusals_and_interruption)};
    return run_on_every_kernel(tests, COUNT(tests));
}
