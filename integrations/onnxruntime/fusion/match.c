#include "fusion/match.h"

#include <math.h>
#include <stdlib.h>

#include "common/graph.h"

enum { FAR = MAX_STEPS + 1, MAX_HOPS_AFTER_SOFTMAX = 4 };

/* ---- Candidates ---- */

static bool is_product(const OrtNode *node) {
    return is_op(node, "MatMul") || is_op(node, "Einsum") || !strcmp(type_of(node), "FusedMatMul");
}

/* The number of nodes between a value and the nearest product of two activations, at most `limit`.
 */
// NOLINTNEXTLINE(misc-no-recursion): the last argument bounds the depth
static int hops_from_product(const OrtValueInfo *x, int limit) {
    const OrtNode *node = producer_of(x);
    if (!node || !limit || is_op(node, "Shape")) return limit;
    if (is_product(node)) return is_constant(input_of(node, 1)) ? limit : 0;
    for (size_t n = 0; n < 3 && limit > 1; n++)
        limit = 1 + hops_from_product(input_of(node, n), limit - 1);
    return limit;
}

// NOLINTNEXTLINE(misc-no-recursion): the last argument bounds the depth
static bool reaches_product(const OrtValueInfo *x, int hops) {
    const OrtNode *uses[MAX_NODE_VALUES];
    int64_t indices[MAX_NODE_VALUES];
    size_t count = 0;
    if (x && hops) succeeded(ort->ValueInfo_GetValueNumConsumers(x, &count));
    if (!count || count > COUNT(uses) ||
        !succeeded(ort->ValueInfo_GetValueConsumers(x, uses, indices, count)))
        return false;
    for (size_t n = 0; n < count; n++)
        if (is_product(uses[n]) || reaches_product(output_of(uses[n], 0), hops - 1)) return true;
    return false;
}

bool looks_like_attention(const OrtNode *node) {
    return is_op(node, "Softmax") && hops_from_product(input_of(node, 0), FAR) < FAR &&
           reaches_product(output_of(node, 0), MAX_HOPS_AFTER_SOFTMAX);
}

/* ---- Single nodes ---- */

static bool is_claimed(const match *m, const OrtNode *node) {
    for (size_t n = 0; n < m->claimed_count; n++)
        if (m->claimed[n] == node) return true;
    return false;
}

static void add_node(match *m, const OrtNode *node) { m->nodes[m->node_count++] = node; }

/* A name that could not be copied is NULL, and fails the match at its end. */
static int add_input(pattern *p, const OrtValueInfo *x) {
    p->inputs[p->input_count] = strdup(value_name(x));
    return p->input_count++;
}

/* NaN unless it is a constant with one element, and too few axes to widen another's shape. */
static float constant_number(const OrtValueInfo *x) {
    const value c = constant_of(x);
    return c.given && c.rank <= 1 && element_count(c.shape, c.rank) == 1
               ? number_at(c.data, c.type, 0)
               : NAN;
}

/* Exporters also compute the scale from the last element of a shape. */
// NOLINTNEXTLINE(misc-no-recursion): the last argument bounds the depth
static bool is_scalar(const OrtValueInfo *x, int hops) {
    const OrtNode *node = hops ? producer_of(x) : NULL;
    dims shape;
    if (declared_shape(x, &shape) && (!shape.rank || (shape.rank == 1 && shape.size[0] == 1)))
        return true;
    if (is_op(node, "Slice"))
        return is_op(producer_of(input_of(node, 0)), "Shape") &&
               constant_number(input_of(node, 1)) == -1 &&
               (!input_of(node, 4) || constant_number(input_of(node, 4)) == 1);
    if (is_op(node, "Div") && !is_scalar(input_of(node, 1), hops - 1)) return false;
    return (is_op(node, "Div") || is_op(node, "Sqrt") || is_op(node, "Cast")) &&
           is_scalar(input_of(node, 0), hops - 1);
}

static bool read_permutation(const OrtNode *node, dims *p) {
    if (!is_op(node, "Transpose")) return false;
    p->rank =
        node_attribute(node, "perm", ORT_OP_ATTR_INTS, p->size, sizeof p->size) / sizeof(int64_t);
    dims shape;
    if (declared_shape(input_of(node, 0), &shape) && shape.rank != p->rank) return false;
    unsigned seen = 0;
    for (size_t n = 0; n < p->rank; n++)
        if (p->size[n] >= 0 && p->size[n] < MAX_RANK) seen |= 1u << p->size[n];
    return p->rank && seen == (1u << p->rank) - 1;
}

/* A step that is being read: the input through which its path goes on, and its other input. */
typedef struct link {
    const OrtNode *node;
    step step;
    const OrtValueInfo *from, *operand;
} link;

static bool read_scaling(link *l) {
    const bool divides = is_op(l->node, "Div");
    if (!divides && !is_op(l->node, "Mul")) return false;
    const size_t factor = divides || is_scalar(input_of(l->node, 1), MAX_STEPS);
    l->step.kind = divides ? DIVIDE : MULTIPLY;
    l->operand = input_of(l->node, factor);
    l->from = input_of(l->node, 1 - factor);
    return is_scalar(l->operand, MAX_STEPS);
}

static bool read_shaping(link *l) {
    l->from = input_of(l->node, 0);
    l->operand = input_of(l->node, 1);
    l->step.kind = is_op(l->node, "Reshape")  ? RESHAPE
                   : is_op(l->node, "Expand") ? EXPAND
                                              : TRANSPOSE;
    l->step.allow_zero = node_int(l->node, "allowzero", 0);
    return l->step.kind == TRANSPOSE ? read_permutation(l->node, &l->step.permutation)
                                     : l->operand != NULL;
}

/* Where and Max replace a score. That is the same as an additive mask only if the number swamps it.
 */
static bool read_masking(link *l) {
    const bool is_where = is_op(l->node, "Where");
    if (!is_where && !is_op(l->node, "Add") && (!is_op(l->node, "Max") || input_of(l->node, 2)))
        return false;
    const OrtValueInfo *a = input_of(l->node, is_where), *b = input_of(l->node, is_where + 1u);
    const bool scores_first = hops_from_product(a, FAR) <= hops_from_product(b, FAR);
    const OrtValueInfo *other = scores_first ? b : a;
    l->from = scores_first ? a : b;
    l->step.kind = MASK;
    if (is_op(l->node, "Add")) {
        l->step.mask.action = ADD_BIAS;
        l->operand = other;
        return has_kernel_type(other);
    }
    l->step.mask.action = !is_where ? RAISE_TO : scores_first ? FILL_UNLESS : FILL_WHERE;
    l->step.mask.number = constant_number(other);
    l->operand = is_where ? input_of(l->node, 0) : NULL;
    return l->step.mask.number <= SWAMPS_SCORES;
}

/* Whether it is a Cast that loses nothing, or that only rounds to the type `result`. */
static bool is_harmless_cast(const OrtNode *node, ONNXTensorElementDataType result) {
    const ONNXTensorElementDataType to = value_type(output_of(node, 0));
    return is_op(node, "Cast") && has_kernel_type(input_of(node, 0)) &&
           (to == TYPE(FLOAT) || to == value_type(input_of(node, 0)) || to == result);
}

/* The links were found backwards, and become steps in the order in which they run. */
static void add_path(match *m, const link *links, int count, path *p) {
    for (p->count = 0; count-- > 0; p->count++) {
        const link *l = &links[count];
        p->steps[p->count] = l->step;
        p->steps[p->count].operand = l->operand ? add_input(&m->pattern, l->operand) : -1;
        add_node(m, l->node);
    }
}

/* ---- The parts of the pattern ---- */

/* Takes the nodes that only scale or lay out an operand, so that it is read where it lies. Returns
 * whether one of them is a Transpose. */
static bool match_operand(match *m, const OrtValueInfo *x, bool may_scale, path *p) {
    link links[MAX_STEPS];
    int count = 0, useful = 0;
    bool transposes = false;
    for (const OrtValueInfo *at = x; count < MAX_STEPS && only_use_of(at);) {
        link *l = &links[count];
        *l = (link){.node = producer_of(at)};
        if (is_claimed(m, l->node) || !((may_scale && read_scaling(l)) || read_shaping(l))) break;
        at = l->from;
        count++;
        transposes |= l->step.kind == TRANSPOSE;
        if (l->step.kind != RESHAPE) useful = count; /* the runtime reshapes for nothing too */
    }
    add_path(m, links, useful, p);
    p->source = add_input(&m->pattern, useful ? links[useful - 1].from : x);
    return transposes;
}

/* Scales come first. Masks may lie between two Reshapes, which give the heads an axis and take it
 * away again. */
static bool has_known_order(const path *p) {
    int reshapes = 0, masks[3] = {0};
    for (const step *s = p->steps; s < p->steps + p->count; s++) {
        if (s->kind == RESHAPE && ++reshapes > 2) return false;
        masks[reshapes] += s->kind == MASK;
        if (s->kind < TRANSPOSE && masks[0] + masks[1] + masks[2]) return false;
    }
    return !reshapes || (reshapes == 2 && !masks[0] && !masks[2]);
}

static bool match_scores(match *m, const OrtValueInfo *x, const OrtNode **product) {
    link links[MAX_STEPS];
    int count = 0;
    for (int hops = 0; only_use_of(x); hops++) {
        link l = {.node = producer_of(x)};
        if (is_op(l.node, "MatMul")) {
            add_node(m, *product = l.node);
            add_path(m, links, count, &m->pattern.scores);
            return has_known_order(&m->pattern.scores) ||
                   leave(&m->why, "its scores are scaled, masked and reshaped in an unknown order");
        }
        if (hops < MAX_STEPS && is_harmless_cast(l.node, TYPE(FLOAT))) {
            add_node(m, l.node);
            x = input_of(l.node, 0);
        } else if (hops < MAX_STEPS && (read_scaling(&l) || read_masking(&l) ||
                                        (is_op(l.node, "Reshape") && read_shaping(&l)))) {
            links[count++] = l;
            x = l.from;
        } else {
            return leave(&m->why, "its scores come from a %s node that is not a scale or a mask",
                         type_of(l.node));
        }
    }
    return leave(&m->why, "its scores are used elsewhere");
}

/* PyTorch's SDPA is exported with Where(IsNaN(weights), 0, weights), for rows that see no key. */
static const OrtValueInfo *past_nan_guard(match *m, const OrtValueInfo *weights) {
    const OrtNode *uses[MAX_USES];
    if (uses_of(weights, uses) != 2) return weights;
    const bool test_first = is_op(uses[0], "IsNaN");
    const OrtNode *test = uses[!test_first], *where = uses[test_first];
    if (!is_op(test, "IsNaN") || !is_op(where, "Where") ||
        only_use_of(output_of(test, 0)) != where || constant_number(input_of(where, 1)) != 0)
        return weights;
    m->pattern.guards_nan = true;
    add_node(m, test);
    add_node(m, where);
    return output_of(where, 0);
}

static bool match_weights(match *m, const OrtValueInfo *x, const OrtNode **product) {
    x = past_nan_guard(m, x);
    const OrtNode *node = only_use_of(x);
    for (int casts = 0; casts < 2 && is_op(node, "Cast"); casts++) {
        const OrtNode *next = only_use_of(output_of(node, 0));
        if (!is_harmless_cast(node, value_type(output_of(next, 0)))) break;
        add_node(m, node);
        x = output_of(node, 0);
        node = next;
    }
    if (!node) return leave(&m->why, "its weights are used elsewhere");
    if (!is_op(node, "MatMul") || producer_of(input_of(node, 0)) != producer_of(x))
        return leave(&m->why, "its weights go to a %s node, and not straight to the values",
                     type_of(node));
    add_node(m, *product = node);
    return true;
}

/* 0 if it is unknown. Shape inference often gives up before the scores, but a Transpose knows. */
static size_t rank_of_scores(const match *m, const OrtNode *softmax) {
    const path *k = &m->pattern.k;
    dims shape;
    if (declared_shape(input_of(softmax, 0), &shape)) return shape.rank;
    for (int n = k->count; n-- > 0 && k->steps[n].kind != RESHAPE;)
        if (k->steps[n].kind == TRANSPOSE) return k->steps[n].permutation.rank;
    return 0;
}

static bool takes_operands(match *m, const OrtNode *first, const OrtNode *second) {
    const OrtValueInfo *q = input_of(first, 0), *k = input_of(first, 1), *v = input_of(second, 1);
    if (!has_kernel_type(q) || !has_kernel_type(v))
        return leave(&m->why, "its type is not f32, f16 or bf16");
    const OrtValueInfo *operands[] = {q, k, v};
    for (size_t n = 0; n < COUNT(operands); n++) {
        dims shape;
        if (!declared_shape(operands[n], &shape)) continue;
        if (shape.rank < 2) return leave(&m->why, "one of its products has a vector");
        const int64_t dim = shape.size[shape.rank - 1 - (operands[n] == k)];
        if (!dim || dim > MAX_HEAD_SIZE)
            return leave(&m->why, "its head size is not 1 to %d", MAX_HEAD_SIZE);
    }
    match_operand(m, q, true, &m->pattern.q);
    match_operand(m, v, false, &m->pattern.v);
    return match_operand(m, k, true, &m->pattern.k) ||
           leave(&m->why, "its keys are stored transposed, which the kernels read slowly");
}

/* The kernels write the output in the order of a Transpose that leaves the channels last. */
static bool match_output(match *m, const OrtValueInfo *y) {
    const OrtNode *node = only_use_of(y);
    dims order;
    if (read_permutation(node, &order) && order.size[order.rank - 1] == (int64_t)order.rank - 1) {
        add_node(m, node);
        m->pattern.output_permutation = order;
        y = output_of(node, 0);
    }
    m->pattern.output = strdup(value_name(y));
    return is_used(y) || leave(&m->why, "its result is not used");
}

bool match_pattern(const OrtNode *softmax, match *m) {
    const OrtNode *first = NULL, *second = NULL;
    add_node(m, softmax);
    if (!match_scores(m, input_of(softmax, 0), &first) ||
        !match_weights(m, output_of(softmax, 0), &second) || !takes_operands(m, first, second))
        return false;
    const int64_t axis = m->pattern.softmax_axis = node_int(softmax, "axis", -1);
    if (axis != -1 && axis + 1 != (int64_t)rank_of_scores(m, softmax))
        return leave(&m->why, "its axis is not known to be the last");
    if (!match_output(m, output_of(second, 0))) return false;
    for (size_t n = 0; n < m->node_count; n++)
        if (is_claimed(m, m->nodes[n])) return leave(&m->why, "it shares a node with another");
    bool has_names = m->pattern.output;
    for (int n = 0; n < m->pattern.input_count; n++)
        has_names &= m->pattern.inputs[n] != NULL;
    return has_names || leave(&m->why, "there was no memory to describe it");
}

void free_pattern(pattern *p) {
    for (int n = 0; n < p->input_count; n++)
        free(p->inputs[n]);
    free(p->output);
}
