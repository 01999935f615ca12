/* PyTorch's fused CPU attention and its backward pass. The results have PyTorch's strides, which
 * compiled code asserts, and its LSE. So either library can run the backward pass of the other's
 * forward pass. */
#include "route.h"

#include <math.h>

#include "../huge_pages.h"
#include "torch_tensors.h"

/* With fewer queries, most lanes of our backward kernel are idle, and PyTorch's is the faster. */
enum { MIN_BACKWARD_QUERIES = 16 };

#define OTHER_TENSORS "float64, or other tensors that the kernels do not take"

static bandattn_tensor rows_of(torch_tensor tensor) { return tokens_first(view_of(tensor)); }

static bandattn_tensor rows_to_write(torch_tensor tensor) {
    const bandattn_tensor t = rows_of(tensor);
    const int64_t elements = t.shape[0] * t.shape[1] * t.shape[2] * t.shape[3];
    ask_for_huge_pages(t.data, elements * (t.dtype == BANDATTN_F32 ? 4 : 2));
    return t;
}

/* (B, H, S, D), or (B, H, S) in f32, with each token's heads side by side. NULL on failure. */
static torch_tensor empty_by_token(torch_tensor like, int64_t rank) {
    int64_t *shape;
    int32_t type = torch.float32();
    if (torch.shape(like, &shape) || (rank == 4 && torch.dtype(like, &type))) return NULL;
    const int64_t row = rank == 4 ? shape[3] : 1;
    const int64_t strides[] = {shape[2] * shape[1] * row, row, shape[1] * row, 1};
    torch_tensor result;
    return torch.empty(rank, shape, strides, type, torch.cpu(), -1, &result) ? NULL : result;
}

/* Most models' queries are tokens first, for which the dispatcher is a detour. */
static torch_tensor empty_like(torch_tensor query, const bandattn_tensor *rows) {
    const bandattn_tensor dense = bandattn_tensor_of(NULL, 0, 4, rows->shape);
    return memcmp(dense.stride, rows->stride, sizeof dense.stride)
               ? call_operator("aten::empty_like", query)
               : empty_by_token(query, 4);
}

/* Both operators take their tensors, and then these. */
typedef struct options {
    double dropout;
    bool causal;
    torch_tensor *mask; /* NULL for None, as is `scale` */
    double *scale;
} options;

static options options_at(const torch_value *stack) {
    return (options){stack[0].real, stack[1].flag, (torch_tensor *)stack[2].optional,
                     (double *)stack[3].optional};
}

/* Frees the arguments and leaves the results in their place, or throws PyTorch's error. */
static void finish(torch_value *stack, int tensors, torch_error failed, const torch_tensor *results,
                   int count) {
    const options o = options_at(stack + tensors);
    for (int n = 0; n < tensors; n++)
        release(&stack[n].tensor, 1);
    if (o.mask) release(o.mask, 1);
    if (o.mask) torch.free_optional((torch_value *)o.mask);
    if (o.scale) torch.free_optional((torch_value *)o.scale);
    if (failed) throw_last_error();
    for (int n = 0; n < count; n++)
        stack[n].tensor = results[n];
}

/* Returns false for a call that PyTorch would refuse, so that it says why. */
static bool describe(const torch_value *qkv, options o, bandattn_args *a, bandattn_band *band) {
    *band = (bandattn_band){sizeof *band, .causal = o.causal, .align = BANDATTN_TOP_LEFT};
    *a = (bandattn_args){sizeof *a, .q = rows_of(qkv[0].tensor), .k = rows_of(qkv[1].tensor),
                         .v = rows_of(qkv[2].tensor), .band = band};
    if (o.scale) a->scale = bandattn_real_of(*o.scale);
    if (o.mask) a->mask = view_of(*o.mask);
    const int32_t dtype = a->q.dtype;
    const bool is_mask = (a->mask.rank == 2 || a->mask.rank == 4) &&
                         (a->mask.dtype == dtype || a->mask.dtype == BANDATTN_F32);
    return route_is_open && o.dropout == 0 && dtype && a->k.dtype == dtype && a->v.dtype == dtype &&
           a->q.rank == 4 && a->k.rank == 4 && a->v.rank == 4 && a->v.shape[3] == a->k.shape[3] &&
           (!o.mask || is_mask);
}

static bool attend(const torch_value *stack, options o, torch_tensor *results, why_left *why) {
    bandattn_args a;
    bandattn_band band;
    if (!describe(stack, o, &a, &band)) return false;
    results[0] = empty_like(stack[0].tensor, &a.q);
    results[1] = empty_by_token(stack[0].tensor, 3);
    a.out = rows_to_write(results[0]);
    a.lse = view_of(results[1]);
    if (!a.lse.dtype || !timed_attention(&a, why)) return false;
    float *lse = a.lse.data; /* PyTorch's is 0 for a row that sees no key */
    for (int64_t n = a.lse.shape[0] * a.lse.shape[1] * a.lse.shape[2] - 1; o.mask && n >= 0; n--)
        lse[n] = lse[n] == -INFINITY ? 0 : lse[n];
    return true;
}

/* q, k, v, options -> out, lse */
void fused_forward(torch_value *stack, uint64_t Py_UNUSED(arguments), uint64_t Py_UNUSED(outputs)) {
    const options o = options_at(stack + 3);
    torch_tensor results[2] = {NULL};
    torch_error failed = 0;
    why_left why = {.reason = OTHER_TENSORS};
    if (!attend(stack, o, results, &why)) {
        release(results, 2);
        failed = torch.fused_forward(stack[0].tensor, stack[1].tensor, stack[2].tensor, o.dropout,
                                     o.causal, o.mask, o.scale, &results[0], &results[1]);
    }
    count_forward_call(&why);
    finish(stack, 3, failed, results, 2);
}

static bool differentiate(torch_value *stack, options o, torch_tensor *results, why_left *why) {
    bandattn_args a;
    bandattn_band band;
    if (!describe(stack + 1, o, &a, &band)) return false;
    if (a.q.shape[1] < MIN_BACKWARD_QUERIES) {
        why->reason = "a backward pass so small that PyTorch's is faster";
        return false;
    }
    torch_tensor dense; /* dO is expanded after out.sum(), and the kernels gather that slowly */
    if (view_of(stack[0].tensor).rank == 4 && !view_of(stack[0].tensor).stride[3] &&
        !torch.clone(stack[0].tensor, &dense)) {
        release(&stack[0].tensor, 1);
        stack[0].tensor = dense;
    }
    for (int n = 0; n < 3; n++)
        results[n] = empty_by_token(stack[1 + n].tensor, 4);
    a.out = rows_of(stack[4].tensor);
    a.lse = view_of(stack[5].tensor);
    const bandattn_gradients g = {
        sizeof g, .d_out = rows_of(stack[0].tensor), .d_q = rows_to_write(results[0]),
        .d_k = rows_to_write(results[1]), .d_v = rows_to_write(results[2])};
    return g.d_out.dtype && g.d_q.dtype && g.d_k.dtype && g.d_v.dtype &&
           timed_backward(&a, &g, why);
}

/* d_out, q, k, v, out, lse, options -> d_q, d_k, d_v */
void fused_backward(torch_value *stack, uint64_t Py_UNUSED(arguments),
                    uint64_t Py_UNUSED(outputs)) {
    const options o = options_at(stack + 6);
    torch_tensor results[3] = {NULL};
    torch_error failed = 0;
    why_left why = {.reason = OTHER_TENSORS};
    if (!differentiate(stack, o, results, &why)) {
        release(results, 3);
        failed =
            torch.fused_backward(stack[0].tensor, stack[1].tensor, stack[2].tensor, stack[3].tensor,
                                 stack[4].tensor, stack[5].tensor, o.dropout, o.causal, o.mask,
                                 o.scale, &results[0], &results[1], &results[2]);
    }
    count_backward_call(&why);
    finish(stack, 6, failed, results, 3);
}
