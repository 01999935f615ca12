/* The fast path of nn.MultiheadAttention and nn.TransformerEncoder, which calls no SDPA. */
#include "route.h"

#include <math.h>

#include "torch_tensors.h"

/* The operator's arguments. */
enum {
    QUERY,
    KEY,
    VALUE,
    WIDTH,
    HEADS,
    QKV_WEIGHT,
    QKV_BIAS,
    OUT_WEIGHT,
    OUT_BIAS,
    MASK,
    NEED_WEIGHTS,
    AVERAGE_WEIGHTS,
    MASK_TYPE
};
enum { KEY_PADDING = 1, PER_SCORE = 2 }; /* PyTorch's types of mask */

/* The tensors that a call makes, and frees at its end. */
enum { X_ROWS, QKV_WEIGHT_T, QKV, KEEPS, LSE, CONTEXT, OUT_WEIGHT_T, OUT_ROWS, TEMPORARIES };

static bool has_shape(torch_tensor tensor, int32_t dtype, int64_t rows, int64_t columns) {
    const bandattn_tensor t = view_of(tensor); /* of rank 1 if there are no columns */
    return t.dtype == dtype && t.rank == (columns ? 2 : 1) && t.shape[0] == rows &&
           t.shape[1] == columns;
}

static bool is_known_mask(const torch_value *stack, const bandattn_tensor *x) {
    if (!stack[MASK].optional) return true;
    const int64_t type = stack[MASK_TYPE].optional ? stack[MASK_TYPE].optional->integer : 0;
    const bandattn_tensor mask = view_of(stack[MASK].optional->tensor);
    return (type == KEY_PADDING && mask.rank == 2 && mask.shape[0] == x->shape[0] &&
            mask.shape[1] == x->shape[1]) ||
           (type == PER_SCORE && mask.rank == 4);
}

/* Self-attention without its weights, with arguments that PyTorch would take. */
static bool is_ours(const torch_value *stack, const bandattn_tensor *x) {
    const bandattn_tensor key = view_of(stack[KEY].tensor), value = view_of(stack[VALUE].tensor);
    const int64_t width = stack[WIDTH].integer, heads = stack[HEADS].integer;
    return route_is_open && !stack[NEED_WEIGHTS].flag && x->dtype && x->rank == 3 &&
           !memcmp(x, &key, sizeof key) && !memcmp(x, &value, sizeof value) && x->shape[0] &&
           x->shape[1] && x->shape[2] == width && heads > 0 && width >= heads &&
           width % heads == 0 && has_shape(stack[QKV_WEIGHT].tensor, x->dtype, 3 * width, width) &&
           has_shape(stack[QKV_BIAS].tensor, x->dtype, 3 * width, 0) &&
           has_shape(stack[OUT_WEIGHT].tensor, x->dtype, width, width) &&
           has_shape(stack[OUT_BIAS].tensor, x->dtype, width, 0) && is_known_mask(stack, x);
}

static torch_error as_matrix(torch_tensor tensor, int64_t rows, int64_t columns, int64_t row_stride,
                             int64_t column_stride, torch_tensor *matrix) {
    return torch.as_strided(tensor, 2, (int64_t[]){rows, columns},
                            (int64_t[]){row_stride, column_stride}, 0, matrix);
}

static torch_error empty_matrix(int64_t rows, int64_t columns, int32_t type, torch_tensor *matrix) {
    return torch.empty(2, (int64_t[]){rows, columns}, (int64_t[]){columns, 1}, type, torch.cpu(),
                       -1, matrix);
}

/* `parameters` are a weight and a bias. */
static torch_error linear(torch_tensor rows, const torch_value *parameters,
                          torch_tensor *transposed, torch_tensor out) {
    const bandattn_tensor w = view_of(parameters[0].tensor);
    return as_matrix(parameters[0].tensor, w.shape[1], w.shape[0], w.stride[1], w.stride[0],
                     transposed) ||
           torch.addmm(out, parameters[1].tensor, rows, *transposed, 1, 1);
}

/* Q, K or V of a matrix with a row for each token, in which `parts` of them lie side by side. */
static bandattn_tensor heads_of(torch_tensor matrix, const int64_t *shape, int part, int parts) {
    const bandattn_tensor m = view_of(matrix);
    const int64_t width = shape[2] * shape[3], bytes = m.dtype == BANDATTN_F32 ? 4 : 2;
    bandattn_tensor t =
        bandattn_tensor_of((char *)m.data + part * width * bytes, m.dtype, 4, shape);
    t.stride[0] *= parts;
    t.stride[1] *= parts;
    return t;
}

/* PyTorch's result for a row that sees no key is NaN. */
static void spoil_empty_rows(const bandattn_args *a) {
    const int64_t heads = a->out.shape[2], dim = a->out.shape[3];
    const int64_t bytes = a->out.dtype == BANDATTN_F32 ? 4 : 2; /* all ones are NaN in each type */
    for (int64_t row = 0; row < a->out.shape[0] * a->out.shape[1] * heads; row++)
        if (((const float *)a->lse.data)[row] == -INFINITY)
            memset((char *)a->out.data + row * dim * bytes, 0xff, (size_t)(dim * bytes));
}

static bool attend(const torch_value *stack, const int64_t *shape, torch_tensor *t, why_left *why) {
    bandattn_args a = {sizeof a, .q = heads_of(t[QKV], shape, 0, 3),
                       .k = heads_of(t[QKV], shape, 1, 3), .v = heads_of(t[QKV], shape, 2, 3),
                       .out = heads_of(t[CONTEXT], shape, 0, 1)};
    if (stack[MASK].optional) {
        /* PyTorch hides a key wherever the mask is not 0, also if that is a mask of floats. */
        t[KEEPS] = call_operator("aten::logical_not", stack[MASK].optional->tensor);
        if (!t[KEEPS] || empty_matrix(shape[0] * shape[1], shape[2], torch.float32(), &t[LSE]))
            return false;
        const bandattn_tensor m = view_of(t[KEEPS]);
        a.mask = m.rank == 4 ? m
                             : (bandattn_tensor){m.data,
                                                 0,
                                                 4,
                                                 {m.shape[0], 1, 1, m.shape[1]},
                                                 {m.stride[0], 0, 0, m.stride[1]}};
        a.mask.dtype = BANDATTN_BOOL;
        a.lse = tokens_first(bandattn_tensor_of(view_of(t[LSE]).data, BANDATTN_F32, 3, shape));
    }
    if (!timed_attention(&a, why)) return false;
    if (a.lse.dtype) spoil_empty_rows(&a);
    return true;
}

static bool run(const torch_value *stack, const bandattn_tensor *x, torch_tensor *t,
                torch_tensor *out, why_left *why) {
    const int64_t rows = x->shape[0] * x->shape[1], width = x->shape[2],
                  heads = stack[HEADS].integer;
    const int64_t shape[] = {x->shape[0], x->shape[1], heads, width / heads};
    const bandattn_tensor dense = bandattn_tensor_of(NULL, 0, 3, x->shape);
    int32_t type;
    if (torch.dtype(stack[QUERY].tensor, &type) ||
        torch.empty(3, dense.shape, dense.stride, type, torch.cpu(), -1, out))
        return false;
    /* A query with other strides is first copied to where the result will be. */
    const bool is_dense = !memcmp(x->stride, dense.stride, sizeof dense.stride);
    return (is_dense || !torch.copy(*out, stack[QUERY].tensor, false)) &&
           !as_matrix(is_dense ? stack[QUERY].tensor : *out, rows, width, width, 1, &t[X_ROWS]) &&
           !empty_matrix(rows, 3 * width, type, &t[QKV]) &&
           !linear(t[X_ROWS], &stack[QKV_WEIGHT], &t[QKV_WEIGHT_T], t[QKV]) &&
           !empty_matrix(rows, width, type, &t[CONTEXT]) && attend(stack, shape, t, why) &&
           !as_matrix(*out, rows, width, width, 1, &t[OUT_ROWS]) &&
           !linear(t[CONTEXT], &stack[OUT_WEIGHT], &t[OUT_WEIGHT_T], t[OUT_ROWS]);
}

static void release_arguments(torch_value *stack) {
    for (int n = QUERY; n <= OUT_BIAS; n++)
        if (n != WIDTH && n != HEADS) release(&stack[n].tensor, 1);
    if (stack[MASK].optional) release(&stack[MASK].optional->tensor, 1);
    if (stack[MASK].optional) torch.free_optional(stack[MASK].optional);
    if (stack[MASK_TYPE].optional) torch.free_optional(stack[MASK_TYPE].optional);
}

void multi_head(torch_value *stack, uint64_t Py_UNUSED(arguments), uint64_t Py_UNUSED(outputs)) {
    const bandattn_tensor x = view_of(stack[QUERY].tensor);
    torch_tensor temporaries[TEMPORARIES] = {NULL}, results[2] = {NULL};
    why_left why = {.reason = "nn.MultiheadAttention that returns its weights, or is in float64"};
    const bool ran = is_ours(stack, &x) && run(stack, &x, temporaries, &results[0], &why) &&
                     !torch.undefined(&results[1]);
    release(temporaries, TEMPORARIES);
    count_forward_call(&why);
    if (ran) {
        release_arguments(stack);
        stack[0].tensor = results[0];
        stack[1].tensor = results[1];
        return;
    }
    release(results, 2);
    /* The ABI has no way to PyTorch's own kernel, so the route gives that another name. */
    if (torch.call("bandattn::pytorch_multi_head", "", stack, TORCH_ABI_VERSION))
        throw_last_error();
}
