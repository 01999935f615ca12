#include "common/masks.h"

#include <math.h>
#include <stdatomic.h>

/* The mask holds this many elements at a time, or else this many rows of each head. */
enum { MASK_ELEMENTS = 1 << 22, MASK_ROWS = 64 };

/* A graph adds its masks to the scores in turn. If a bias above this cancels another, the scores
 * have been rounded away in between. */
#define LARGEST_BIAS 0x1p13f

typedef struct job {
    mask_step steps[MAX_MASK_STEPS]; /* with the result's shape */
    int count;
    float *result;
    int64_t queries, keys;
    _Atomic bool *has_large_bias;
} job;

/* Returns whether one of its numbers is large. */
static bool add_bias(float *row, int64_t keys, const view *x, const char *from, int64_t stride) {
    int large = 0;
    if (x->type == TYPE(FLOAT)) {
        for (int64_t j = 0; j < keys; j++) {
            const float bias = ((const float *)from)[j * stride];
            large |= bias > LARGEST_BIAS;
            row[j] += bias;
        }
    } else {
        for (int64_t j = 0; j < keys; j++) {
            const float bias = number_at(from, x->type, j * stride);
            large |= bias > LARGEST_BIAS;
            row[j] += bias;
        }
    }
    return large;
}

static void fill(float *row, int64_t keys, const mask_step *s, const char *from, int64_t stride) {
    const bool where = s->action == FILL_WHERE;
    const float number = s->number;
    if (s->x.type == TYPE(BOOL))
        for (int64_t j = 0; j < keys; j++)
            row[j] = (from[j * stride] != 0) == where ? number : row[j];
    else
        for (int64_t j = 0; j < keys; j++)
            row[j] = (((const int32_t *)from)[j * stride] > 0) == where ? number : row[j];
}

static void apply(const job *m, const mask_step *s, int64_t n, float *row) {
    const int64_t stride = s->x.stride[s->x.shape.rank - 1];
    switch (s->action) {
    case ADD_BIAS:
        if (add_bias(row, m->keys, &s->x, row_at(&s->x, n), stride))
            atomic_store(m->has_large_bias, true);
        break;
    case FILL_UNLESS:
    case FILL_WHERE: fill(row, m->keys, s, row_at(&s->x, n), stride); break;
    case FILL_FUTURE:
        for (int64_t j = n % m->queries + s->offset + 1; j < m->keys; j++)
            row[j] = s->number;
        break;
    case RAISE_TO:
        for (int64_t j = 0; j < m->keys; j++)
            row[j] = row[j] < s->number ? s->number : row[j];
        break;
    }
}

static void hide_swamped_keys(float *row, int64_t keys) {
    int sees_a_key = 0;
    for (int64_t j = 0; j < keys; j++)
        sees_a_key |= row[j] > SWAMPS_SCORES / 2;
    if (!sees_a_key) return;
    for (int64_t j = 0; j < keys; j++)
        row[j] = row[j] <= SWAMPS_SCORES ? -INFINITY : row[j];
}

static void combine_rows(const void *data, int64_t begin, int64_t end) {
    const job *m = data;
    for (int64_t n = begin; n < end; n++) {
        float *row = m->result + n * m->keys;
        memset(row, 0, (size_t)m->keys * sizeof *row);
        for (int s = 0; s < m->count; s++)
            apply(m, &m->steps[s], n, row);
        hide_swamped_keys(row, m->keys);
    }
}

static bandattn_tensor tensor_of(const view *x) {
    bandattn_tensor t = bandattn_tensor_of(x->data, dtype_of(x->type), 4, x->shape.size);
    memcpy(t.stride, x->stride, sizeof t.stride);
    return t;
}

/* A copy would gain nothing in f16, which has no such low number, or if each head has its own. */
static bool is_read_in_place(const mask_step *s) {
    return s->action == ADD_BIAS && (s->x.type == TYPE(FLOAT16) || s->x.shape.size[1] > 1);
}

/* Gives the steps the smallest shape that holds them all. */
static void align_steps(job *m, const bandattn_args *args) {
    const dims scores = {4,
                         {args->q.shape[0], args->q.shape[2], args->q.shape[1], args->k.shape[1]}};
    dims shape = {4, {1, 1, 1, 1}};
    for (mask_step *s = m->steps; s < m->steps + m->count; s++) {
        expand(&s->x, &scores);
        for (size_t axis = 0; axis < 4; axis++)
            if (s->x.stride[axis] || (s->action == FILL_FUTURE && axis >= 2))
                shape.size[axis] = scores.size[axis];
    }
    for (mask_step *s = m->steps; s < m->steps + m->count; s++)
        s->x.shape = shape;
}

/* Narrows a job and its call to some of the sequences, or of the queries, that the mask has. */
static void narrow(job *m, bandattn_args *args, bool queries, int64_t begin, int64_t count) {
    const size_t axis = queries ? 2 : 0;
    const int64_t left = m->steps->x.shape.size[axis] - begin;
    if (!begin && count >= left) return;
    count = count < left ? count : left;
    for (mask_step *s = m->steps; s < m->steps + m->count; s++) {
        if (s->x.data) s->x.data = slice(tensor_of(&s->x), (int)axis, begin, count).data;
        s->x.shape.size[axis] = count;
        if (queries) s->offset += begin;
    }
    args->q = slice(args->q, queries, begin, count);
    args->out = slice(args->out, queries, begin, count);
    if (queries) return;
    args->k = slice(args->k, 0, begin, count);
    args->v = slice(args->v, 0, begin, count);
}

static OrtStatus *attend_rows(node_run *run, job m, bandattn_args args, int64_t first,
                              int64_t count, row_rules rules) {
    narrow(&m, &args, true, first, count);
    const int64_t *size = m.steps->x.shape.size;
    m.queries = size[2];
    m.keys = size[3];
    TRY(for_rows(run, element_count(size, 3), m.keys * (int64_t)sizeof(float), combine_rows, &m));
    if (m.count > 1 && *m.has_large_bias)
        return invalid("a bias is so large that the order of the masks matters");
    args.mask = bandattn_tensor_of(m.result, BANDATTN_F32, 4, size);
    bandattn_band band;
    if (args.band) {
        band = *args.band;
        band.q_offset.all.value += first;
        args.band = &band;
    }
    return attend_and_doubt(run, &args, rules, false);
}

static OrtStatus *attend_in_parts(node_run *run, job *whole, const bandattn_args *args,
                                  row_rules rules) {
    const int64_t *size = whole->steps->x.shape.size, row = size[1] * size[3];
    const int64_t fit = MASK_ELEMENTS / row;
    int64_t rows = fit < MASK_ROWS ? MASK_ROWS : fit - fit % MASK_ROWS, sequences = 1;
    if (rows >= size[2]) rows = size[2];
    if (fit > size[2]) sequences = fit / size[2] < size[0] ? fit / size[2] : size[0];
    TRY(allocate(run, sequences * rows * row, sizeof(float), &whole->result));
    for (int64_t b = 0; b < size[0]; b += sequences) {
        job some = *whole;
        bandattn_args call = *args;
        narrow(&some, &call, false, b, sequences);
        for (int64_t i = 0; i < size[2]; i += rows)
            TRY(attend_rows(run, some, call, i, rows, rules));
        if (size[2] == 1)
            call.mask = bandattn_tensor_of(some.result, BANDATTN_F32, 4, some.steps->x.shape.size);
        TRY(size[2] == 1 ? doubt_hidden_keys(run, &call) : doubt_keys_in_use(run, &call));
    }
    return NULL;
}

OrtStatus *attend_masked(node_run *run, const bandattn_args *args, const mask_step *steps,
                         int count, bool empty_is_zero) {
    const row_rules rules = {empty_is_zero, -INFINITY, count > 1};
    if (!element_count(args->q.shape, 3) || !args->k.shape[1]) count = 0;
    _Atomic bool has_large_bias = false;
    job m = {.count = count, .has_large_bias = &has_large_bias};
    memcpy(m.steps, steps, (size_t)count * sizeof *steps);
    align_steps(&m, args);
    if (count > 1 || (count && !is_read_in_place(m.steps)))
        return attend_in_parts(run, &m, args, rules);
    bandattn_args call = *args;
    if (count) call.mask = tensor_of(&m.steps->x);
    TRY(attend_and_doubt(run, &call, rules, false));
    return doubt_hidden_keys(run, &call);
}
