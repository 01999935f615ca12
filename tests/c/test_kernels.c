/* Each entry of each kernel table against the portable one, in the manner of dav1d's checkasm.
 *
 * The kernels are called directly, on buffers of just the promised size that end at an unreadable
 * page and start as NaN. Packed queries and accumulators have private layouts, so they are compared
 * through the entries that read them. A fault in source that the portable kernel shares is left to
 * the tests against the reference. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "cpu/dispatch.h"
#include "runtime/float_mode.h"
#include "support/generate.h"
#include "support/plain.h"

/* ---- Naming a failure ---- */

static char table_name[64];
static int current_seed;
static char crash_report[160];
static struct sigaction earlier_action;

/* A read past a buffer ends the program, so the message is made ready before each call. */
static void note_entry(const char *entry) {
    (void)snprintf(crash_report, sizeof crash_report,
                   "FAILED %s: the last entry to be called was %s, with seed %d\n", table_name,
                   entry, current_seed);
}
#define CALL(table, entry, ...) (note_entry(#entry), (table)->entry(__VA_ARGS__))

static void report_crash(int number) {
    (void)!write(STDOUT_FILENO, crash_report, strlen(crash_report));
    sigaction(number, &earlier_action, NULL);
}

/* ---- Inputs ---- */

typedef enum inputs {
    /* Small integers and a scale of ln 2. Every weight is a power of two, so a kernel that rounds
     * to bf16 must be as accurate as one that does not. */
    EXACT,
    RANDOM,  /* normal numbers, with a softcap and ALiBi */
    EXTREME, /* integers under a huge or tiny scale, with biases at the ends of f32 */
    INPUT_KINDS
} inputs;

/* A tile, and the keys begin <= j < end, which may span several blocks. */
typedef struct problem {
    inputs kind;
    bool rounds; /* the kernel under test rounds its operands to bf16 */
    bool in_int16;
    int heads, rows, dim, v_dim, begin, end;
    bandattn_tensor q, d_out;    /* (heads * rows, channels) */
    bandattn_tensor k, v;        /* (end - begin, heads, channels) */
    bandattn_tensor mask;        /* (heads * rows or 1, end - begin) */
    bandattn_tensor mask_scales; /* (heads * rows) */
    bandattn_tensor slopes;      /* (heads * rows) */
    bandattn_tensor ranges;      /* (rows, 2): the keys that each row sees */
    ba_scoring scoring;
    ba_dropout dropout;
    bool invariant;
    int64_t position; /* of key 0 */
} problem;

static int generate_dim(void) {
    return (int)(ONE_IN(12) ? PICK(128, 129, 200, 272) : random_int(1, PICK(8, 40, 70)));
}

/* With integers, one element in `sparsity` may be other than 0. */
static void fill_operand(const problem *p, const bandattn_tensor *t, int sparsity) {
    for (int64_t n = count_of(t) - 1; n >= 0; n--) {
        if (p->kind != RANDOM)
            put(t, n, ONE_IN(sparsity) ? (double)random_int(-1, 1) : 0);
        else /* multiples of 1/64 below 4 are exact in every type */
            put(t, n, p->rounds ? round(random_normal() * 64) / 64 : random_normal());
    }
}

static double generate_bias(inputs kind, int32_t dtype) {
    if (kind == RANDOM) return 2 * random_normal();
    if (dtype != F32) return 0;
    return kind == EXACT ? (double)random_int(-2, 2) * M_LN2 : (double)random_int(-1, 1) * FLT_MAX;
}

static bandattn_tensor generate_mask(const problem *p) {
    const int32_t dtype = ONE_IN(3) ? BOOL : generate_float_type();
    const bandattn_tensor mask =
        TENSOR(dtype, generate_layout(), ONE_IN(3) ? 1 : p->heads * p->rows, p->end - p->begin);
    const int64_t run = PICK(1, 50, 3000);
    bool hidden = false;
    for (int64_t n = count_of(&mask) - 1; n >= 0; n--) {
        if (ONE_IN(run)) hidden = ONE_IN(2);
        if (dtype == BOOL)
            put(&mask, n, hidden ? 0 : (double)PICK(1, 255));
        else
            put(&mask, n, hidden ? -INFINITY : generate_bias(p->kind, dtype));
    }
    return mask;
}

/* A sliding window, or a range of its own for each row. Either may be empty. */
static bandattn_tensor generate_ranges(const problem *p) {
    const bandattn_tensor ranges = TENSOR(I64, PLAIN, p->rows, 2);
    const bool slides = ONE_IN(2);
    const int64_t width = random_int(1, p->end - p->begin);
    for (int64_t row = 0, lo = random_int(p->begin - p->rows, p->end - 1); row < p->rows; row++) {
        lo = slides ? lo + 1 : random_int(p->begin - width, p->end);
        put(&ranges, 2 * row, (double)lo);
        put(&ranges, 2 * row + 1, (double)(lo + width));
    }
    return ranges;
}

static void generate_scoring(problem *p) {
    const double extremes[] = {0, 0x1p-140, 1e20, -1e30, FLT_MAX};
    ba_problem options = {.scale = M_LN2 * (double)PICK(1, 1, -1)};
    if (p->kind == EXTREME) options.scale = extremes[random_int(0, COUNT(extremes) - 1)];
    if (p->kind == RANDOM) {
        options.scale /= sqrt(p->dim);
        options.softcap = (double)PICK(0, 0, 1, 30);
        if (ONE_IN(3)) p->slopes = TENSOR(F32, PLAIN, (int64_t)p->heads * p->rows);
        fill_normal(&p->slopes, 0.01);
        if (p->mask.dtype && p->mask.dtype != BOOL && ONE_IN(2))
            p->mask_scales = TENSOR(F32, PLAIN, (int64_t)p->heads * p->rows);
        fill_normal(&p->mask_scales, 0.5);
    }
    options.mask.dtype = p->mask.dtype;
    options.slopes.dtype = p->slopes.dtype;
    p->scoring = ba_scoring_of(&options);
}

static problem generate_problem(int seed, bool rounds, int heads, int rows) {
    problem p = {.kind = (inputs)(seed % INPUT_KINDS), .rounds = rounds, .heads = heads, rows};
    p.dim = generate_dim();
    p.v_dim = ONE_IN(2) ? p.dim : generate_dim();
    p.begin = ONE_IN(2) ? 0 : (int)random_int(0, BA_MAX_BLOCK);
    p.end = p.begin + (int)(ONE_IN(4) ? PICK(127, 128, 256) : random_int(1, PICK(10, 80, 300)));
    p.position = random_int(0, BA_MAX_POSITION - p.end - rows);
    const int64_t all_rows = (int64_t)heads * rows;
    p.q = TENSOR(generate_float_type(), generate_layout(), all_rows, p.dim);
    p.d_out = TENSOR(generate_float_type(), generate_layout(), all_rows, p.v_dim);
    p.k = TENSOR(generate_float_type(), generate_layout(), p.end - p.begin, heads, p.dim);
    p.v = TENSOR(generate_float_type(), generate_layout(), p.end - p.begin, heads, p.v_dim);
    fill_operand(&p, &p.q, p.dim / 4 + 1); /* so that no key takes all the weight */
    fill_operand(&p, &p.d_out, 1);
    fill_operand(&p, &p.k, 1);
    fill_operand(&p, &p.v, 1);
    if (p.v_dim <= p.dim && ONE_IN(5)) p.v = slice(p.k, 2, 0, p.v_dim);
    if (ONE_IN(3)) p.mask = generate_mask(&p);
    if (ONE_IN(2)) p.ranges = generate_ranges(&p);
    generate_scoring(&p);
    return p;
}

/* ---- A problem as one kernel takes it ---- */

/* Starts on a cache line, as in a workspace. */
static void *buffer(int64_t count, size_t size) {
    return TENSOR(BOOL, PLAIN, ba_round_up(count * (int64_t)size, 64)).data;
}

static ptrdiff_t byte_stride(const bandattn_tensor *t, int axis) {
    return t->stride[axis] * ba_dtype_size(t->dtype);
}

/* The rows begin <= row < end on each head, padded to a kernel's multiple. */
typedef struct tile_view {
    const problem *p;
    int begin, end;
    ba_tile tile;
} tile_view;

static tile_view view_of(const problem *p, int begin, int end, int row_multiple) {
    const int head_rows = (int)ba_round_up(end - begin, row_multiple);
    return (tile_view){p, begin, end,
                       (ba_tile){p->heads, head_rows, p->heads * head_rows, p->dim, p->v_dim,
                                 p->k.dtype, p->v.dtype, p->v.data == p->k.data, p->scoring,
                                 p->invariant}};
}

static bool is_padding(const tile_view *t, int n) {
    return t->begin + n % t->tile.head_rows >= t->end;
}

/* The problem's row for row n of the tile. Padding repeats the last. */
static int64_t row_of(const tile_view *t, int n) {
    return (int64_t)(n / t->tile.head_rows) * t->p->rows +
           ba_min(t->begin + n % t->tile.head_rows, t->end - 1);
}

static void *per_row(const tile_view *t, size_t size) {
    return buffer(ba_round_up(t->tile.rows, BA_ROW_PAD), size);
}

typedef enum padding { REPEATED, WITHOUT_ADDRESS } padding;

static ba_rows rows_in(const tile_view *t, const bandattn_tensor *tensor, padding how) {
    char **at = per_row(t, sizeof *at);
    for (int n = 0; n < t->tile.rows; n++)
        at[n] = how == WITHOUT_ADDRESS && is_padding(t, n)
                    ? NULL
                    : address_of(tensor, row_of(t, n) % tensor->shape[0] * tensor->shape[1]);
    return (ba_rows){.at = at, .stride = byte_stride(tensor, 1), .dtype = tensor->dtype};
}

static void read_per_row(const tile_view *t, const bandattn_tensor *from, float *to) {
    for (int n = 0; n < t->tile.rows; n++)
        to[n] = (float)get(from, row_of(t, n));
}

static void write_per_row(const tile_view *t, const float *from, const bandattn_tensor *to) {
    for (int n = 0; n < t->tile.rows; n++)
        if (!is_padding(t, n)) put(to, row_of(t, n), from[n]);
}

/* Keys outside the step have no address. */
static ba_rows keys_in(const problem *p, const bandattn_tensor *t, int start, const ba_step *step) {
    char **at = buffer(BA_MAX_BLOCK, sizeof *at);
    for (int j = 0; j < BA_MAX_BLOCK; j++)
        at[j] = j < step->begin || j >= step->end
                    ? NULL
                    : address_of(t, (start + j - p->begin) * t->shape[1] * t->shape[2]);
    return (ba_rows){
        .at = at, .stride = byte_stride(t, 2), .dtype = t->dtype, .head_stride = byte_stride(t, 1)};
}

static void place_ranges(const tile_view *t, int start, ba_step *step) {
    const problem *p = t->p;
    float *lo = per_row(t, sizeof *lo), *hi = per_row(t, sizeof *hi);
    for (int n = 0; n < t->tile.rows; n++) {
        const int64_t row = row_of(t, n) % p->rows;
        lo[n] = (float)fmax(get(&p->ranges, 2 * row) - start, step->begin);
        hi[n] = (float)fmin(get(&p->ranges, 2 * row + 1) - start, step->end);
        if (lo[n] >= hi[n]) lo[n] = BA_MAX_BLOCK, hi[n] = 0;
    }
    step->lo = lo;
    step->hi = hi;
}

/* The step over the block that starts at key `start`. */
static ba_step step_at(const tile_view *t, int start, int block_keys, void *scratch) {
    const problem *p = t->p;
    ba_step step = {.scratch = scratch,
                    .begin = (int)ba_max(p->begin - start, 0),
                    .end = (int)ba_min(p->end - start, block_keys)};
    step.k = keys_in(p, &p->k, start, &step);
    step.v = keys_in(p, &p->v, start, &step);
    if (p->ranges.dtype) place_ranges(t, start, &step);
    if (p->mask.dtype) {
        step.mask = rows_in(t, &p->mask, REPEATED);
        step.mask.offset = (start - p->begin) * step.mask.stride;
        step.mask_is_shared = p->mask.shape[0] == 1;
    }
    if (p->mask_scales.dtype) {
        float *scales = per_row(t, sizeof *scales);
        for (int n = 0; n < t->tile.rows; n++)
            scales[n] = (float)get(&p->mask_scales, row_of(t, n)) * p->scoring.bias_scale;
        step.bias_scales = scales;
    }
    if (p->slopes.dtype) {
        float *slopes = per_row(t, sizeof *slopes), *position = per_row(t, sizeof *position);
        for (int n = 0; n < t->tile.rows; n++) {
            slopes[n] = (float)get(&p->slopes, row_of(t, n)) * p->scoring.bias_scale;
            position[n] = (float)(p->begin + row_of(t, n) % p->rows - start);
        }
        step.slopes = slopes;
        step.position = position;
    }
    if (p->dropout.on) {
        uint32_t *head = per_row(t, sizeof *head), *position = per_row(t, sizeof *position);
        for (int n = 0; n < t->tile.rows; n++) {
            head[n] = (uint32_t)(row_of(t, n) / p->rows);
            position[n] = (uint32_t)(p->position + row_of(t, n) % p->rows);
        }
        step.dropout = (ba_step_dropout){&p->dropout, head, position, 3,
                                         .start = (uint32_t)(p->position + start)};
    }
    return step;
}

static ba_state empty_state(const tile_view *t, int64_t acc_floats) {
    const ba_state state = {per_row(t, sizeof(float)), per_row(t, sizeof(float)),
                            buffer(acc_floats, sizeof(float))};
    for (int64_t n = 0; n < ba_round_up(t->tile.rows, BA_ROW_PAD); n++) {
        state.max[n] = -INFINITY;
        state.sum[n] = 0;
    }
    memset(state.acc, 0, sizeof(float) * (size_t)acc_floats);
    return state;
}

/* ---- Comparing ---- */

/* Allows each element `tolerance` times its own size plus `floor`. */
static void check_close(const char *entry, const bandattn_tensor *got,
                        const bandattn_tensor *wanted, double tolerance, double floor) {
    for (int64_t n = 0, count = count_of(got); n < count; n++) {
        const double x = get(got, n), y = get(wanted, n);
        if (!CHECK(x == y || (isfinite(y) && fabs(x - y) <= tolerance * (fabs(y) + floor)),
                   "%s, %s: element %" PRId64 " is %.9g, not %.9g", table_name, entry, n, x, y))
            return;
    }
    CHECK(!got->dtype || surroundings_untouched(got), "%s, %s: bytes around it were written",
          table_name, entry);
}

/* For sums of either sign, whose error follows the largest of them. */
static void check_sums(const char *entry, const bandattn_tensor *got, const bandattn_tensor *wanted,
                       double tolerance) {
    double largest = 1;
    for (int64_t n = count_of(wanted) - 1; n >= 0; n--)
        largest = fmax(largest, fabs(get(wanted, n)));
    check_close(entry, got, wanted, tolerance, largest);
}

static const double in_f32 = 1e-5;

/* For a score of random operands. In int16 it has about the error of f16. */
static double score_tolerance(const problem *p) { return p->in_int16 ? 2 * roundoff(F16) : in_f32; }

/* For a product with weights, or with their gradients. */
static double product_tolerance(const problem *p) {
    return p->rounds && p->kind == RANDOM ? 2 * roundoff(BF16) : score_tolerance(p);
}

typedef struct softmax {
    bandattn_tensor max, sum, out;
} softmax;

static softmax new_softmax(const problem *p, int32_t dtype, int channels) {
    const int64_t rows = (int64_t)p->heads * p->rows;
    return (softmax){TENSOR(F32, PLAIN, rows), TENSOR(F32, PLAIN, rows),
                     TENSOR(dtype, generate_layout(), rows, channels)};
}

/* The dot products of integers are exact, and so is their maximum. */
static void check_max(const char *entry, const problem *p, const softmax *got,
                      const softmax *wanted) {
    check_close(entry, &got->max, &wanted->max,
                p->kind == RANDOM || p->in_int16 ? score_tolerance(p) : 0,
                1 / fabs(p->scoring.unit + DBL_MIN));
}

/* Runs the check on the tables for f32, and then on those for bf16 if they are others. */
static void on_each_table(const char *name, int count, bool has_bf16_form,
                          void (*check)(const ba_kernels *, bool rounds, int seed)) {
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    for (int rounds = 0; rounds <= (has_bf16_form && test_rounds_to_bf16); rounds++) {
        const ba_kernels kernels = ba_choose_kernels(test_features, rounds ? BF16 : F32);
        (void)snprintf(table_name, sizeof table_name, "%s of %s%s", name, test_kernels,
                       rounds ? " in bf16" : "");
        for (int seed = 0; seed < trials(count); seed++, free_tensors()) {
            seed_random((uint64_t)seed);
            current_seed = seed;
            check(&kernels, rounds, seed);
        }
    }
    ba_swap_float_mode(mode);
}

/* ---- ba_kernel ---- */

static int64_t acc_floats(const tile_view *t) {
    return t->tile.rows * ba_round_up(t->tile.v_dim, BA_CHANNEL_PAD);
}

static softmax stored(const ba_kernel *kernel, const tile_view *t, ba_state state, int32_t dtype) {
    const softmax result = new_softmax(t->p, dtype, t->p->v_dim);
    write_per_row(t, state.max, &result.max);
    write_per_row(t, state.sum, &result.sum);
    float *divisor = per_row(t, sizeof *divisor);
    for (int n = 0; n < t->tile.rows; n++)
        divisor[n] = state.sum[n] == 0 ? 1 : state.sum[n];
    state.sum = divisor;
    const ba_rows out = rows_in(t, &result.out, WITHOUT_ADDRESS);
    CALL(kernel, store, &t->tile, &state, &out);
    return result;
}

static ba_state after_steps(const ba_kernel *kernel, const tile_view *t) {
    const problem *p = t->p;
    const int rows = (int)ba_round_up(t->tile.rows, BA_ROW_PAD);
    const ba_rows q = rows_in(t, &p->q, REPEATED);
    void *queries = buffer(ba_query_floats(rows, p->dim), sizeof(float));
    void *scratch = buffer(1, kernel->scratch_bytes(rows, p->dim, p->v_dim));
    const ba_state state = empty_state(t, acc_floats(t));
    CALL(kernel, pack_queries, &t->tile, &q, queries);
    ba_host_state host;
    if (kernel->enter) kernel->enter(&host);
    for (int start = p->begin & -kernel->block_keys; start < p->end; start += kernel->block_keys) {
        ba_step step = step_at(t, start, kernel->block_keys, scratch);
        step.queries = queries;
        step.state = state;
        step.acc_is_unset = kernel->sets_acc && start <= p->begin;
        for (int64_t n = 0; step.acc_is_unset && n < acc_floats(t); n++)
            state.acc[n] = NAN;
        CALL(kernel, step, &t->tile, &step);
    }
    if (kernel->leave) kernel->leave(&host);
    return state;
}

/* An accumulator that holds one number throughout means the same in any layout. */
static ba_state state_of(const tile_view *t, const softmax *rows, float acc) {
    const ba_state state = empty_state(t, acc_floats(t));
    read_per_row(t, &rows->max, state.max);
    read_per_row(t, &rows->sum, state.sum);
    for (int64_t n = 0; n < acc_floats(t); n++)
        state.acc[n] = acc;
    return state;
}

static softmax generate_state(const problem *p) {
    const softmax rows = new_softmax(p, F32, 0);
    for (int64_t n = 0; n < count_of(&rows.max); n++) {
        const bool empty = ONE_IN(5);
        put(&rows.max, n, empty ? -INFINITY : 3 * random_normal());
        put(&rows.sum, n, empty ? 0 : 1 + 100 * fabs(random_normal()));
    }
    return rows;
}

static void check_forward(const ba_kernel *kernel, const problem *p) {
    const ba_kernel *kernels[] = {kernel, &ba_prefill_portable};
    const softmax a = generate_state(p), b = generate_state(p);
    const softmax sunk = generate_state(p); /* a huge sink logit makes a sum infinite */
    put(&sunk.sum, random_int(0, count_of(&sunk.sum) - 1), INFINITY);
    const int32_t dtype = generate_float_type();
    softmax alone[2], merged[2], stepped[2], all[2];
    for (int i = 0; i < 2; i++) {
        const tile_view t = view_of(p, 0, p->rows, kernels[i]->row_multiple);
        const ba_state into = state_of(&t, &a, 77), from = state_of(&t, &b, 5);
        alone[i] = stored(kernels[i], &t, state_of(&t, &sunk, 77), dtype);
        CALL(kernels[i], merge, &t.tile, &into, &from);
        merged[i] = stored(kernels[i], &t, into, F32);

        const ba_state state = after_steps(kernels[i], &t);
        const ba_state copy = empty_state(&t, acc_floats(&t));
        stepped[i] = stored(kernels[i], &t, state, F32);
        CALL(kernels[i], merge, &t.tile, &state, &copy);
        CALL(kernels[i], merge, &t.tile, &copy, &state);
        all[i] = stored(kernels[i], &t, copy, F32);
    }
    check_close("store", &alone[0].out, &alone[1].out, 0, 0);
    check_close("merge (max)", &merged[0].max, &merged[1].max, 0, 0);
    check_close("merge (sum)", &merged[0].sum, &merged[1].sum, in_f32, 0);
    check_close("merge (accumulator)", &merged[0].out, &merged[1].out, in_f32, 1e-30);
    check_max("pack_queries and step (max)", p, &stepped[0], &stepped[1]);
    check_close("step (sum)", &stepped[0].sum, &stepped[1].sum, score_tolerance(p), 0);
    check_sums("step (accumulator)", &stepped[0].out, &stepped[1].out, product_tolerance(p));
    CHECK(same_bits(&all[0].max, &stepped[0].max) && same_bits(&all[0].sum, &stepped[0].sum) &&
              same_bits(&all[0].out, &stepped[0].out),
          "%s, merge: an empty state changed the bits", table_name);
}

static problem generate_prefill(bool rounds, int seed) {
    const int heads = (int)PICK(1, 1, 2, 3);
    problem p =
        generate_problem(seed, rounds, heads, (int)random_int(1, PICK(20, 40, 140) / heads));
    if (ONE_IN(5)) p.dropout = ba_dropout_of(0.5, (uint64_t)random_int(0, INT64_MAX - 1));
    return p;
}

static void check_prefill(const ba_kernels *kernels, bool rounds, int seed) {
    const problem p = generate_prefill(rounds, seed);
    check_forward(kernels->prefill, &p);
}

/* The planner gives it only large problems, and here it gets the small ones too. */
static void check_int16_prefill(const ba_kernels *kernels, bool rounds, int seed) {
    (void)kernels;
    problem p = generate_prefill(rounds, seed);
    p.in_int16 = true;
    check_forward(ba_choose_kernels(test_features, F16).int16_prefill, &p);
}

static void check_decode(const ba_kernels *kernels, bool rounds, int seed) {
    const int heads = (int)PICK(1, 1, 2, 5), rows = (int)random_int(1, kernels->decode->tile_rows);
    problem p = generate_problem(seed, rounds, heads, rows);
    p.invariant = ONE_IN(3);
    check_forward(kernels->decode, &p);
}

static void prefill(void) { on_each_table("prefill", 90, true, check_prefill); }
static void int16_prefill(void) {
    if (test_uses_int16(F16)) on_each_table("int16 prefill", 90, false, check_int16_prefill);
}
static void decode(void) { on_each_table("decode", 90, true, check_decode); }

/* ---- ba_backward_kernel ---- */

typedef struct backward_results {
    softmax recomputed; /* `out` is the accumulator for delta */
    bandattn_tensor dots, d_q, d_k, d_v, d_mask;
} backward_results;

/* The per-row constants of the steps, which are the same for both kernels. */
typedef struct row_constants {
    bandattn_tensor max, shift, delta;
} row_constants;

static tile_view backward_tile(const ba_backward_kernel *kernel, const problem *p, int begin,
                               void *scratch) {
    const tile_view t =
        view_of(p, begin, (int)ba_min(begin + kernel->tile_rows, p->rows), kernel->row_multiple);
    const ba_rows q = rows_in(&t, &p->q, WITHOUT_ADDRESS);
    const ba_rows d_out = rows_in(&t, &p->d_out, WITHOUT_ADDRESS);
    CALL(kernel, pack_tile, &t.tile, &q, &d_out, scratch);
    return t;
}

static void recompute(const ba_backward_kernel *kernel, const problem *p,
                      const bandattn_tensor *out, backward_results *r) {
    void *scratch = buffer(1, kernel->scratch_bytes(p->dim, p->v_dim));
    r->recomputed = new_softmax(p, F32, 1);
    r->dots = TENSOR(F32, PLAIN, p->rows);
    for (int begin = 0; begin < p->rows; begin += kernel->tile_rows) {
        const tile_view t = backward_tile(kernel, p, begin, scratch);
        const ba_rows a = rows_in(&t, out, REPEATED), b = rows_in(&t, &p->d_out, WITHOUT_ADDRESS);
        float *dots = per_row(&t, sizeof *dots);
        CALL(kernel, dot_rows, &t.tile, &a, &b, dots);
        write_per_row(&t, dots, &r->dots);

        const ba_state state = empty_state(&t, t.tile.rows);
        const int block = kernel->block_keys;
        for (int start = p->begin & -block; start < p->end; start += block) {
            ba_step step = step_at(&t, start, block, scratch);
            step.state = state;
            CALL(kernel, recompute_softmax, &t.tile, &step);
        }
        write_per_row(&t, state.max, &r->recomputed.max);
        write_per_row(&t, state.sum, &r->recomputed.sum);
        write_per_row(&t, state.acc, &r->recomputed.out);
    }
}

/* Any constants will do that keep the weights at most 1. Integers keep them powers of two. */
static row_constants generate_constants(const problem *p, const bandattn_tensor *max) {
    const row_constants c = {copy_of(max, F32, PLAIN), TENSOR(F32, PLAIN, p->rows),
                             TENSOR(F32, PLAIN, p->rows)};
    for (int row = 0; row < p->rows; row++) {
        const bool empty = get(max, row) == -INFINITY;
        if (empty) put(&c.max, row, FLT_MAX);
        put(&c.shift, row, empty ? -INFINITY : (double)random_int(-3, 0));
        put(&c.delta, row, p->kind == RANDOM ? random_normal() : (double)random_int(-3, 3));
    }
    return c;
}

static ba_backward_step constants_of(const tile_view *t, const row_constants *c) {
    float *max = per_row(t, sizeof *max), *shift = per_row(t, sizeof *shift);
    float *delta = per_row(t, sizeof *delta);
    read_per_row(t, &c->max, max);
    read_per_row(t, &c->shift, shift);
    read_per_row(t, &c->delta, delta);
    for (int n = t->end - t->begin; n < t->tile.rows; n++) {
        max[n] = FLT_MAX;
        shift[n] = -INFINITY;
    }
    return (ba_backward_step){.max = max, .shift = shift, .delta = delta, .wants_d_q = true};
}

static ba_kv_accumulator new_accumulator(const problem *p, int channels) {
    const int64_t keys = p->end + 2 * BA_KEY_PAD;
    const int64_t floats = keys * ba_round_up(channels, BA_CHANNEL_PAD);
    float *data = buffer(floats, sizeof *data);
    memset(data, 0, sizeof *data * (size_t)floats);
    return (ba_kv_accumulator){data, keys, 0};
}

/* Includes the keys before `begin`, which must have no gradient. */
static bandattn_tensor stored_keys(const ba_backward_kernel *kernel, const problem *p,
                                   ba_kv_accumulator acc, int channels, float scale) {
    const bandattn_tensor to = TENSOR(F32, generate_layout(), p->end, channels);
    char **at = buffer(p->end, sizeof *at);
    for (int64_t j = 0; j < p->end; j++)
        at[j] = address_of(&to, j * channels);
    acc.first_key = BA_KEY_PAD;
    CALL(kernel, store_keys, &acc, p->end, channels, scale,
         &(ba_rows){.at = at, .stride = byte_stride(&to, 1), .dtype = F32});
    return to;
}

static void take_steps(const ba_backward_kernel *kernel, const problem *p,
                       const row_constants *constants, backward_results *r) {
    void *scratch = buffer(1, kernel->scratch_bytes(p->dim, p->v_dim));
    const ba_kv_accumulator d_k = new_accumulator(p, p->dim), d_v = new_accumulator(p, p->v_dim);
    r->d_q = TENSOR(F32, generate_layout(), p->rows, p->dim);
    if (p->mask.dtype && p->mask.dtype != BOOL)
        r->d_mask = new_tensor(F32, generate_layout(), 2, p->mask.shape);
    fill(&r->d_mask, 0);
    for (int begin = 0; begin < p->rows; begin += kernel->tile_rows) {
        const tile_view t = backward_tile(kernel, p, begin, scratch);
        ba_backward_step back = constants_of(&t, constants);
        if (r->d_mask.dtype) back.d_mask = rows_in(&t, &r->d_mask, WITHOUT_ADDRESS);
        back.d_k = d_k;
        back.d_v = d_v;
        const int block = kernel->block_keys;
        for (int start = p->begin & -block; start < p->end; start += block) {
            const ba_step step = step_at(&t, start, block, scratch);
            back.d_k.first_key = back.d_v.first_key = start + BA_KEY_PAD;
            back.d_mask.offset = (start - p->begin) * back.d_mask.stride;
            CALL(kernel, step, &t.tile, &step, &back);
        }
        const ba_rows d_q = rows_in(&t, &r->d_q, WITHOUT_ADDRESS);
        CALL(kernel, store_queries, &t.tile, scratch, -0.75f, &d_q);
    }
    r->d_k = stored_keys(kernel, p, d_k, p->dim, -0.75f);
    r->d_v = stored_keys(kernel, p, d_v, p->v_dim, 1);
}

static void check_backward(const ba_kernels *kernels, bool rounds, int seed) {
    const ba_backward_kernel *kernel = kernels->backward;
    const int rows = seed % 20 == 0 ? kernel->tile_rows : (int)random_int(1, PICK(20, 40, 150));
    problem p = generate_problem(seed, rounds, 1, rows);
    const bandattn_tensor out = TENSOR(generate_float_type(), generate_layout(), rows, p.v_dim);
    fill_normal(&out, 1);

    backward_results got = {0}, wanted = {0};
    ba_host_state host;
    if (kernel->enter) kernel->enter(&host);
    recompute(kernel, &p, &out, &got);
    recompute(&ba_backward_portable, &p, &out, &wanted);
    if (ONE_IN(5)) p.dropout = ba_dropout_of(0.5, (uint64_t)random_int(0, INT64_MAX - 1));
    const row_constants constants = generate_constants(&p, &wanted.recomputed.max);
    take_steps(kernel, &p, &constants, &got);
    take_steps(&ba_backward_portable, &p, &constants, &wanted);
    if (kernel->leave) kernel->leave(&host);

    check_sums("dot_rows", &got.dots, &wanted.dots, in_f32);
    check_max("pack_tile and recompute_softmax (max)", &p, &got.recomputed, &wanted.recomputed);
    check_close("recompute_softmax (sum)", &got.recomputed.sum, &wanted.recomputed.sum, in_f32, 0);
    check_sums("recompute_softmax (delta)", &got.recomputed.out, &wanted.recomputed.out, in_f32);
    check_sums("step (d_mask)", &got.d_mask, &wanted.d_mask, in_f32);
    check_sums("step and store_queries", &got.d_q, &wanted.d_q, product_tolerance(&p));
    check_sums("step and store_keys (dK)", &got.d_k, &wanted.d_k, product_tolerance(&p));
    check_sums("step and store_keys (dV)", &got.d_v, &wanted.d_v, product_tolerance(&p));
}

static void backward(void) { on_each_table("backward", 60, true, check_backward); }

/* ---- ba_converter ---- */

/* Any exponent of f32, with ties of both 16-bit types and numbers that overflow f16. */
static float generate_float(void) {
    const float special[] = {0, -0.0f, INFINITY, -INFINITY, NAN, FLT_MAX, 65504, 65520, 0x1p-25f};
    if (ONE_IN(8)) return special[random_int(0, COUNT(special) - 1)];
    const int bits = (int)PICK(9, 12, 24), exponent = (int)PICK(20, 100);
    return ldexpf((float)random_int(-(1 << bits), 1 << bits),
                  (int)random_int(-exponent, exponent) - bits);
}

static bool same_numbers(const bandattn_tensor *a, const bandattn_tensor *b) {
    for (int64_t n = count_of(a) - 1; n >= 0; n--) {
        const double x = get(a, n), y = get(b, n);
        if (isnan(y) ? !isnan(x) : x != y || !signbit(x) != !signbit(y)) return false;
    }
    return true;
}

/* The portable converter is held to the scalar conversions, and so is every other. */
static void check_converter(const ba_kernels *kernels, bool rounds, int seed) {
    (void)rounds;
    const int n = seed % 70 + 1;
    const bandattn_tensor row = TENSOR(generate_float_type(), generate_layout(), n);
    const bandattn_tensor given = slice(TENSOR(F32, PLAIN, ba_round_up(n, 16)), 0, 0, n);
    const bandattn_tensor widened = slice(TENSOR(F32, PLAIN, ba_round_up(n, 16)), 0, 0, n);
    const ba_view view = {.dtype = row.dtype, .stride[3] = byte_stride(&row, 0)};
    for (int e = 0; e < n; e++)
        put(&given, e, generate_float());
    const bandattn_tensor wanted = copy_of(&given, row.dtype, PLAIN);
    CALL(kernels->convert, narrow, &view, row.data, n, given.data);
    CHECK(same_numbers(&row, &wanted) && surroundings_untouched(&row), "%s, narrow", table_name);
    copy_into(&row, &wanted);
    CALL(kernels->convert, widen, &view, row.data, n, widened.data);
    CHECK(same_numbers(&widened, &wanted), "%s, widen", table_name);
}

static void converter(void) { on_each_table("converter", 700, false, check_converter); }

int main(void) {
    const test tests[] = {TEST(converter), TEST(decode), TEST(prefill), TEST(int16_prefill),
                          TEST(backward)};
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = report_crash}, &earlier_action);
    return run_on_every_kernel(tests, COUNT(tests));
}
