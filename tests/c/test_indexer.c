/* The indexer. Its problems are those of attention, less the values and the score's options. */
#include <float.h>

#include "support/forms.h"
#include "support/generate.h"
#include "support/quantized.h"

static int64_t last_axis(const bandattn_tensor *t) { return t->shape[t->rank - 1]; }

/* It has outputs of its own, and points into `c`. */
static bandattn_indexer_args indexer_on(call *c, bandattn_tensor weights, int64_t keys,
                                        int64_t top) {
    const bandattn_args *a = args_of(c);
    const int rank = a->q.rank;
    int64_t shape[] = {a->q.shape[0], a->k.shape[a->k.rank - 2], a->q.shape[rank - 3], keys};
    bandattn_indexer_args args = {sizeof args,
                                  .ring = a->ring,
                                  .q = a->q,
                                  .k = a->k,
                                  .weights = weights,
                                  .band = a->band,
                                  .mask = a->mask,
                                  .cu_seqlens_q = a->cu_seqlens_q,
                                  .cu_seqlens_k = a->cu_seqlens_k,
                                  .block_table = a->block_table};
    args.scores = new_tensor(F32, generate_layout(), rank, shape + 4 - rank);
    shape[3] = top;
    args.key_blocks =
        new_tensor((int32_t)PICK(I32, I64), generate_layout(), rank, shape + 4 - rank);
    return args;
}

static bandattn_indexer_args with_own_outputs(bandattn_indexer_args args, int32_t score_type) {
    args.scores = new_tensor(score_type, PLAIN, args.scores.rank, args.scores.shape);
    args.key_blocks =
        new_tensor(args.key_blocks.dtype, PLAIN, args.key_blocks.rank, args.key_blocks.shape);
    return args;
}

static void run(const bandattn_context *context, const bandattn_indexer_args *args) {
    bandattn_error error = {""};
    CHECK(!bandattn_indexer(context, args, &error), "%s", error.message);
}

static bandattn_indexer_args by_definition(const bandattn_indexer_args *args) {
    const bandattn_indexer_args exact = with_own_outputs(*args, F64);
    bandattn_error error = {""};
    CHECK(!bandattn_reference_indexer(&exact, &error), "%s", error.message);
    return exact;
}

static call generate_problem(int seed) {
    seed_random((uint64_t)seed);
    const sizes decode = {.sq = PICK(1, 2),
                          .sk = random_int(1100, 3000),
                          .batch = PICK(1, 2),
                          .heads = PICK(26, 6),
                          .kv_heads = PICK(1, 2),
                          .dim = 12,
                          .v_dim = 1,
                          .dtype = F16};
    call c = generate_call(seed % 4 ? generate_sizes(1500000) : decode);
    bandattn_tensor *mask = &c.args.mask;
    if (mask->rank > 2 && mask->shape[mask->rank - 3] > 1)
        *mask = slice(*mask, mask->rank - 3, 0, c.args.k.shape[2]);
    return c;
}

static bandattn_tensor generate_weights(const call *c) {
    const bandattn_tensor weights =
        new_tensor(generate_float_type(), generate_layout(), 3, c->args.q.shape);
    fill_normal(&weights, 1);
    return weights;
}

/* The sums of such numbers are exact in f32, and many of them are equal. */
static void make_whole(const bandattn_tensor *t) {
    for (int64_t n = count_of(t) - 1; t->dtype != BOOL && n >= 0; n--)
        put(t, n, round(get(t, n)));
}

static void whole_numbers_give_the_definitions_scores_and_keys(void) {
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_problem(seed);
        const bandattn_tensor weights = generate_weights(&c);
        make_whole(&c.args.q), make_whole(&c.args.k), make_whole(&weights),
            make_whole(&c.args.mask);
        const bandattn_indexer_args args =
            indexer_on(&c, weights, c.args.k.shape[1], PICK(1, 7, 64, 300, 4000));
        run(test_context, &args);
        const bandattn_indexer_args exact = by_definition(&args);
        int64_t n = count_of(&args.scores) - 1;
        while (n >= 0 && get(&args.scores, n) == get(&exact.scores, n))
            n--;
        CHECK(n < 0, "score %" PRId64 " differs", n);
        CHECK(same_bits(&args.key_blocks, &exact.key_blocks), "the lists differ");
        CHECK(surroundings_untouched(&args.scores) && surroundings_untouched(&args.key_blocks),
              "bytes around an output were written");
    }
}

/* The sum of the magnitudes of a score's terms, before the keys were quantised. */
static double size_of_terms(const bandattn_args *a, const bandattn_tensor *weights, int64_t i,
                            int64_t j) {
    const int64_t heads = a->q.shape[2], dim = a->q.shape[3];
    double sum = 0;
    for (int64_t n = 0; n < heads * dim; n++)
        sum += fabs(get(weights, i * heads + n / dim) * get(&a->q, i * heads * dim + n) *
                    get(&a->k, j * dim + n % dim));
    return sum;
}

static void scores_are_as_exact_as_f32_in_every_format(void) {
    for (int seed = 0; seed < trials(30); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t dim = PICK(32, 64, 160), heads = PICK(1, 5, 29), keys = random_int(1, 140);
        call c = random_call((sizes){
            .sq = 2, .sk = keys, .heads = heads, .dim = dim, .dtype = generate_float_type()});
        bandattn_indexer_args args = indexer_on(&c, generate_weights(&c), keys, 9);
        if (seed % 3) {
            const quantized k = appended(&c.args.k, generate_quantized_kind(dim));
            args.k = k.codes, args.k_format = k.format, args.k_scale = k.scale;
        }
        run(test_context, &args);
        const bandattn_indexer_args exact = by_definition(&args);
        for (int64_t n = count_of(&args.scores) - 1; n >= 0; n--)
            if (!CHECK(fabs(get(&args.scores, n) - get(&exact.scores, n)) <=
                           2 * FLT_EPSILON *
                               size_of_terms(&c.args, &args.weights, n / keys, n % keys),
                       "a score is %.9g, not %.9g", get(&args.scores, n), get(&exact.scores, n)))
                break;
    }
}

static bandattn_tensor packed_weights(const call *packed, const bandattn_tensor *dense) {
    const bandattn_tensor weights =
        TENSOR(dense->dtype, PLAIN, packed->args.q.shape[0], dense->shape[2]);
    for (int64_t b = 0; b < dense->shape[0]; b++) {
        const int64_t count = per_seq_value(&packed->band.q_len, b, 0);
        const bandattn_tensor to =
            slice(weights, 0, (int64_t)get(&packed->args.cu_seqlens_q, b), count);
        const bandattn_tensor from = slice(slice(*dense, 0, b, 1), 1, 0, count);
        copy_into(&to, &from);
    }
    return weights;
}

/* Whether an output has the rows of the dense call's, and `blank` in every other. */
static bool has_rows(const call *form, const bandattn_tensor *got, const bandattn_tensor *dense,
                     double blank) {
    if (got->rank == 4) return same_bits(got, dense);
    const bandattn_tensor wanted = new_tensor(got->dtype, PLAIN, 3, got->shape);
    fill(&wanted, blank);
    for (int64_t b = 0; b < dense->shape[0]; b++) {
        const int64_t count = per_seq_value(&form->band.q_len, b, 0);
        const bandattn_tensor to =
            slice(slice(wanted, 1, (int64_t)get(&form->args.cu_seqlens_q, b), count), 2, 0,
                  last_axis(dense));
        const bandattn_tensor from = slice(slice(*dense, 0, b, 1), 2, 0, count);
        copy_into(&to, &from);
    }
    return same_bits(got, &wanted);
}

static void forms_threads_and_plans_change_nothing(void) {
    for (int seed = 0; seed < trials(40); seed++, free_tensors()) {
        call c = generate_problem(seed);
        if (c.args.mask.rank > 2) c.args.mask = (bandattn_tensor){0};
        const bandattn_tensor weights = generate_weights(&c);
        const int64_t keys = c.args.k.shape[1], top = PICK(1, 20, 700);
        const bandattn_indexer_args dense = indexer_on(&c, weights, keys, top);
        run(test_context, &dense);

        call form = generate_form(&c);
        bandattn_indexer_args args = indexer_on(
            &form, form.args.q.rank == 3 ? packed_weights(&form, &weights) : weights, keys, top);
        args.key_blocks = new_tensor(dense.key_blocks.dtype, generate_layout(),
                                     args.key_blocks.rank, args.key_blocks.shape);
        if (ONE_IN(3)) args.scores = (bandattn_tensor){0};
        const int32_t threads = (int32_t)PICK(1, 8);
        bandattn_context *context = context_with(threads);
        bandattn_plan *plan = NULL;
        bandattn_error error = {""};
        uint64_t size = 0;
        CHECK(!bandattn_indexer_workspace_size(context, &args, &size, &error), "%s", error.message);
        args.workspace = TENSOR(BOOL, PLAIN, (int64_t)(args.workspace_size = size)).data;
        CHECK(!bandattn_plan_indexer(context, &args, &plan, &error) &&
                  !bandattn_run_plan(plan, threads - 1, &error),
              "%s", error.message);
        bandattn_context_destroy(context);
        CHECK(has_rows(&form, &args.key_blocks, &dense.key_blocks, -1), "the lists differ");
        CHECK(!args.scores.dtype || has_rows(&form, &args.scores, &dense.scores, -INFINITY),
              "the scores differ");
    }
}

/* With q = (1, -1) on two heads and weights of 1 and -1, a key's score is the key. */
static void ties_nan_and_infinities(void) {
    const bandattn_tensor k = LIST(F32, 2, -1, 5, 2, NAN, 2, -0.0, 0, 7);
    const bandattn_tensor signs = LIST(F32, 1, -1),
                          mask = LIST(F32, 0, 0, 0, 0, 0, 0, 0, 0, -INFINITY);
    static const double wanted[][9] = {
        {2, 4}, {0, 2, 3, 4}, {0, 2, 3, 4, 5, 6}, {0, 1, 2, 3, 4, 5, 6, 7, -1}};
    static const int64_t tops[] = {2, 4, 6, 9};
    for (int n = 0; n < COUNT(tops); n++) {
        bandattn_indexer_args args = {sizeof args,
                                      .q = bandattn_tensor4(signs.data, F32, 1, 1, 2, 1),
                                      .k = bandattn_tensor4(k.data, F32, 1, 9, 1, 1),
                                      .weights = bandattn_tensor3(signs.data, F32, 1, 1, 2),
                                      .key_blocks = TENSOR(I32, PLAIN, 1, 1, 1, tops[n]),
                                      .scores = TENSOR(BF16, PLAIN, 1, 1, 1, 9),
                                      .mask = mask};
        run(test_context, &args);
        const bandattn_indexer_args exact = by_definition(&args);
        const bandattn_tensor list = new_list(I32, (int)tops[n], wanted[n]);
        CHECK(same_bits(&args.key_blocks, &list) && same_bits(&exact.key_blocks, &list),
              "the best %" PRId64 " differ", tops[n]);
        CHECK(get(&args.scores, 1) == -1 && get(&args.scores, 8) == -INFINITY, "a score is wrong");
    }
}

static void check_refusal(bandattn_indexer_args args, const char *words) {
    bandattn_error error = {""};
    CHECK(bandattn_indexer(test_context, &args, &error) && strstr(error.message, words),
          "\"%s\" lacks \"%s\"", error.message, words);
}

static int32_t always(void *user) { return user == NULL; }

static void refusals_and_interruption(void) {
    call c = random_call((sizes){.sq = 2, .sk = 10, .heads = 4, .dim = 8});
    const bandattn_indexer_args good = indexer_on(&c, generate_weights(&c), 10, 3);
    bandattn_indexer_args a = good;
    a.scores = a.key_blocks = (bandattn_tensor){0};
    check_refusal(a, "neither key_blocks nor scores");
    a = good, a.weights = slice(a.weights, 2, 0, 3);
    check_refusal(a, "weights has shape (1, 2, 3)");
    a = good, a.scores = slice(a.scores, 3, 0, 9);
    check_refusal(a, "scores has shape (1, 1, 2, 9)");
    a = good, a.key_blocks.dtype = F32;
    check_refusal(a, "key_blocks has type f32");
    a = good, a.weights = bandattn_tensor3(a.scores.data, F32, 1, 2, 4);
    check_refusal(a, "scores overlaps weights");
    a = good, a.workspace = TENSOR(BOOL, PLAIN, 9).data, a.workspace_size = 9;
    check_refusal(a, "bandattn_indexer_workspace_size");
    c.band.causal = 1;
    check_refusal(good, "does not guess");
    CHECK(untouched(&good.scores) && untouched(&good.key_blocks), "a refused call has written");
    c.band.causal = 0;
    a = good, a.should_stop = always;
    CHECK(bandattn_indexer(test_context, &a, NULL) == BANDATTN_INTERRUPTED, "it did not stop");
}

int main(void) {
    const test tests[] = {TEST(whole_numbers_give_the_definitions_scores_and_keys),
                          TEST(scores_are_as_exact_as_f32_in_every_format),
                          TEST(forms_threads_and_plans_change_nothing),
                          TEST(ties_nan_and_infinities), TEST(refusals_and_interruption)};
    return run_on_every_kernel(tests, COUNT(tests));
}
