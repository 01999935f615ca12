#include "fusion/written_out.h"

#include <math.h>

/* Q, K or V. With a `group` above 1 it has rank 4, and each of its heads stands for so many. */
typedef struct operand {
    view view;
    int64_t group;
    double factor;
} operand;

typedef struct run {
    const pattern *pattern;
    node_run *node;
    const value *in;
    operand q, k, v;
    double scale;
    mask_step masks[MAX_MASK_STEPS];
    int mask_count;
    dims masked_shape; /* of the scores between two Reshapes, or of rank 0 if there are none */
    view out;
} run;

/* ---- Q, K and V ---- */

/* `rank` is that of the tensor which it scales. */
static OrtStatus *apply_factor(const run *r, const step *s, size_t rank, double *scale) {
    const value *x = &r->in[s->operand];
    if (element_count(x->shape, x->rank) != 1 || x->rank > rank)
        return invalid("the scale is not one number");
    const double number = number_at(x->data, x->type, 0);
    if (number != 0 && !(fabs(number) <= LARGEST_SCALE && fabs(number) >= 1 / LARGEST_SCALE))
        r->node->doubt = "a scale is huge, tiny or not finite";
    *scale = s->kind == DIVIDE ? *scale / number : *scale * number;
    return NULL;
}

/* Whether a Reshape makes GQA's repeated heads out of (B, Hk, group, keys, channels), and the later
 * steps leave them on their axis. */
static bool repeats_heads(const view *v, const dims *shape, const step *s, const step *end) {
    const int64_t *from = v->shape.size;
    if (v->shape.rank != 5 || v->stride[2] != 0 || from[2] < 2 ||
        !same_dims(shape, &(dims){4, {from[0], from[1] * from[2], from[3], from[4]}}))
        return false;
    while (++s < end)
        if (s->kind > TRANSPOSE || (s->kind == TRANSPOSE && s->permutation.size[1] != 1))
            return false;
    return true;
}

static OrtStatus *apply_step(run *r, const step *s, const step *end, bool keep_groups, operand *x) {
    view *v = &x->view;
    dims shape = v->shape, target;
    if (s->kind == TRANSPOSE) return transpose(v, &s->permutation);
    if (s->kind == MULTIPLY || s->kind == DIVIDE) return apply_factor(r, s, shape.rank, &x->factor);
    const value *given = &r->in[s->operand];
    if (s->kind == EXPAND) {
        TRY(dims_of((const int64_t *)given->data, given->bytes / sizeof(int64_t), &target));
        TRY(broadcast_dims(&shape, &target));
        expand(v, &shape);
        return NULL;
    }
    TRY(reshaped_dims(&shape, given, s->allow_zero));
    if (keep_groups && repeats_heads(v, &shape, s, end)) {
        x->group = v->shape.size[2];
        shape.size[1] /= x->group;
        v->shape.size[2] = 1;
    }
    return reshape(r->node, v, &shape);
}

static OrtStatus *read_operand(run *r, const path *p, bool keep_groups, operand *x) {
    *x = (operand){.group = 1, .factor = 1};
    TRY(view_of(&r->in[p->source], &x->view));
    for (const step *s = p->steps, *end = s + p->count; s < end; s++)
        TRY(apply_step(r, s, end, keep_groups, x));
    return x->view.shape.rank < 2 ? invalid("an operand of a MatMul is a vector") : NULL;
}

static int64_t *size_at(view *v, size_t from_end) {
    return &v->shape.size[v->shape.rank - from_end];
}

static bool reshapes(const path *p) {
    for (const step *s = p->steps; s < p->steps + p->count; s++)
        if (s->kind == RESHAPE) return true;
    return false;
}

/* Leaves K as (..., keys, channels). */
static OrtStatus *read_operands(run *r) {
    const pattern *p = r->pattern;
    TRY(read_operand(r, &p->q, false, &r->q));
    TRY(read_operand(r, &p->k, !reshapes(&p->scores), &r->k));
    TRY(read_operand(r, &p->v, !reshapes(&p->scores), &r->v));
    if (r->k.group != r->v.group) {
        TRY(read_operand(r, &p->k, false, &r->k));
        TRY(read_operand(r, &p->v, false, &r->v));
    }
    dims swap = {.rank = r->k.view.shape.rank};
    for (size_t n = 0; n < swap.rank; n++)
        swap.size[n] = (int64_t)(n + 2 < swap.rank ? n : 2 * swap.rank - 3 - n);
    TRY(transpose(&r->k.view, &swap));
    r->scale = r->q.factor * r->k.factor;
    const int64_t q_dim = *size_at(&r->q.view, 1), k_dim = *size_at(&r->k.view, 1);
    if (q_dim == k_dim) return NULL;
    return invalid("the queries have " I64 " channels, and the keys " I64, q_dim, k_dim);
}

/* The operand's shape as the graph has it, with other sizes on the last two axes. */
static dims with_matrix(const operand *x, int64_t rows, int64_t columns) {
    dims shape = x->view.shape;
    shape.size[1] *= x->group;
    shape.size[shape.rank - 2] = rows;
    shape.size[shape.rank - 1] = columns;
    return shape;
}

/* ---- The scores ---- */

/* Finds the scale and the masks, and the shape that the scores have at the softmax. */
static OrtStatus *read_scores(run *r, dims *shape) {
    const path *p = &r->pattern->scores;
    const dims of_keys = with_matrix(&r->k, 1, *size_at(&r->k.view, 2));
    *shape = with_matrix(&r->q, *size_at(&r->q.view, 2), 1);
    TRY(broadcast_dims(shape, &of_keys));
    const dims product = *shape;
    for (const step *s = p->steps; s < p->steps + p->count; s++) {
        if (s->kind == MASK) {
            mask_step *mask = &r->masks[r->mask_count++];
            *mask = s->mask;
            if (s->operand >= 0) TRY(view_of(&r->in[s->operand], &mask->x));
            TRY(broadcast_dims(shape, &mask->x.shape));
        } else if (s->kind == RESHAPE) {
            r->masked_shape = *shape;
            TRY(reshaped_dims(shape, &r->in[s->operand], s->allow_zero));
        } else {
            TRY(apply_factor(r, s, shape->rank, &r->scale));
        }
    }
    const int64_t axis = r->pattern->softmax_axis;
    if (axis != -1 && axis + 1 != (int64_t)shape->rank)
        return invalid("written-out attention has its softmax on axis " I64 " of %zu", axis,
                       shape->rank);
    if (!reshapes(p)) return NULL;
    const dims *between = &r->masked_shape;
    if (!same_dims(shape, &product) || between->rank < 2 ||
        memcmp(between->size + between->rank - 2, shape->size + shape->rank - 2,
               2 * sizeof *shape->size) != 0)
        return invalid("a Reshape of the scores does more than regroup their heads");
    return NULL;
}

/* ---- The call ---- */

/* Makes the output, and views it in the order that it has before its Transpose. */
static OrtStatus *make_result(run *r, const dims *shape) {
    const dims *order = &r->pattern->output_permutation;
    view stored = {.shape = *shape};
    if (order->rank) TRY(transpose(&stored, order));
    value y;
    TRY(make_output(r->node->context, 0, stored.shape.size, stored.shape.rank, &y));
    TRY(view_of(&y, &r->out));
    dims inverse = *order;
    for (size_t n = 0; n < order->rank; n++)
        inverse.size[order->size[n]] = (int64_t)n;
    return order->rank ? transpose(&r->out, &inverse) : NULL;
}

/* Gives a view the leading axes that the scores have between their two Reshapes. The masks then
 * broadcast against it as they are. */
static OrtStatus *regroup(run *r, view *v, dims scores) {
    dims between = r->masked_shape;
    for (size_t n = 1; n <= 2; n++)
        scores.size[scores.rank - n] = between.size[between.rank - n] = *size_at(v, n);
    expand(v, &scores);
    return reshape(r->node, v, &between);
}

static OrtStatus *regroup_all(run *r, dims *scores) {
    const dims *between = &r->masked_shape;
    const char *out = r->out.data;
    if (element_count(scores->size, scores->rank - 2) !=
        element_count(between->size, between->rank - 2))
        return invalid("the values broadcast scores that were reshaped");
    view *views[] = {&r->q.view, &r->k.view, &r->v.view, &r->out};
    for (size_t n = 0; n < COUNT(views); n++)
        TRY(regroup(r, views[n], *scores));
    *scores = *between;
    return r->out.data == out ? NULL : invalid("the result is transposed across regrouped heads");
}

/* The n-th (B, heads, rows, columns) part of a view of rank 4 or more. */
static view part_of(const view *v, int64_t n) {
    const size_t first = v->shape.rank - 4;
    const int64_t *size = v->shape.size + first, *stride = v->stride + first;
    const bool has_rows = v->data && element_count(size, 3);
    return (view){has_rows ? row_at(v, n * element_count(size, 3)) : v->data,
                  v->type,
                  {4, {size[0], size[1], size[2], size[3]}},
                  {stride[0], stride[1], stride[2], stride[3]}};
}

static bandattn_tensor tokens_first(const view *v, int64_t n) {
    const view part = part_of(v, n);
    const int64_t *size = part.shape.size, *stride = part.stride;
    return (bandattn_tensor){part.data,
                             dtype_of(part.type),
                             4,
                             {size[0], size[2], size[1], size[3]},
                             {stride[0], stride[2], stride[1], stride[3]}};
}

/* Gives a view the scores' leading axes, and its own last three. */
static void expand_like(view *v, dims shape, int64_t heads, int64_t rows, int64_t columns) {
    memcpy(shape.size + shape.rank - 3, (int64_t[]){heads, rows, columns}, 3 * sizeof(int64_t));
    expand(v, &shape);
}

static int64_t heads_of(view *v) { return v->shape.rank > 2 ? *size_at(v, 3) : 1; }

static OrtStatus *call_library(run *r, dims scores) {
    view *q = &r->q.view, *k = &r->k.view, *v = &r->v.view;
    TRY(broadcast_dims(&scores, &(dims){4, {1, 1, 1, 1}}));
    const int64_t *last = scores.size + scores.rank - 3, heads = last[0], dim = *size_at(q, 1);
    const int64_t kv_heads = heads_of(k) == heads_of(v) ? heads_of(k) : heads;
    if (r->k.group > 1 && heads_of(k) != heads_of(v))
        return invalid("the keys and the values have different numbers of heads");
    expand_like(q, scores, heads, last[1], dim);
    expand_like(k, scores, kv_heads, last[2], dim);
    expand_like(v, scores, kv_heads, last[2], *size_at(v, 1));
    expand_like(&r->out, scores, heads, last[1], *size_at(v, 1));
    for (int s = 0; s < r->mask_count; s++)
        expand(&r->masks[s].x, &scores);
    for (int64_t n = 0; n < element_count(scores.size, scores.rank - 4); n++) {
        const bandattn_args args = {sizeof args,
                                    .q = tokens_first(q, n),
                                    .k = tokens_first(k, n),
                                    .v = tokens_first(v, n),
                                    .out = tokens_first(&r->out, n),
                                    .scale = bandattn_real_of(r->scale)};
        mask_step masks[MAX_MASK_STEPS];
        for (int s = 0; s < r->mask_count; s++) {
            masks[s] = r->masks[s];
            masks[s].x = part_of(&r->masks[s].x, n);
        }
        void *const mark = r->node->newest_block;
        TRY(attend_masked(r->node, &args, masks, r->mask_count, r->pattern->guards_nan));
        free_since(r->node, mark);
    }
    return NULL;
}

OrtStatus *attend_written_out(node_run *node, const pattern *p, const value *inputs) {
    run r = {.pattern = p, .node = node, .in = inputs};
    dims scores;
    TRY(read_operands(&r));
    TRY(read_scores(&r, &scores));
    const int64_t keys = scores.size[scores.rank - 1], values = *size_at(&r.v.view, 2);
    if (keys != values) return invalid("there are " I64 " keys, and " I64 " values", keys, values);
    const dims of_values = with_matrix(&r.v, 1, 1);
    TRY(broadcast_dims(&scores, &of_values));
    dims result = scores;
    result.size[result.rank - 1] = *size_at(&r.v.view, 1);
    TRY(make_result(&r, &result));
    if (!element_count(result.size, result.rank)) return NULL;
    if (r.masked_shape.rank) TRY(regroup_all(&r, &scores));
    return call_library(&r, scores);
}
