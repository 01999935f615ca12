#include "common/view.h"

OrtStatus *dims_of(const int64_t *sizes, size_t rank, dims *shape) {
    if (rank > MAX_RANK) return invalid("a tensor has rank %zu: the limit is %d", rank, MAX_RANK);
    *shape = (dims){.rank = rank};
    for (size_t axis = 0; axis < rank; axis++)
        shape->size[axis] = sizes[axis];
    return NULL;
}

bool same_dims(const dims *a, const dims *b) {
    return a->rank == b->rank && !memcmp(a->size, b->size, a->rank * sizeof *a->size);
}

/* n counts from the last axis, which is 1. */
static int64_t size_from_end(const dims *shape, size_t n) {
    return n <= shape->rank ? shape->size[shape->rank - n] : 1;
}

OrtStatus *broadcast_dims(dims *shape, const dims *other) {
    dims both = {.rank = shape->rank > other->rank ? shape->rank : other->rank};
    for (size_t n = 1; n <= both.rank; n++) {
        const int64_t a = size_from_end(shape, n), b = size_from_end(other, n);
        if (b < 0 || (a != b && a != 1 && b != 1))
            return invalid("sizes " I64 " and " I64 " do not broadcast, on axis -%zu", a, b, n);
        both.size[both.rank - n] = a == 1 ? b : a;
    }
    *shape = both;
    return NULL;
}

OrtStatus *reshaped_dims(dims *shape, const value *target, bool allow_zero) {
    dims result;
    TRY(dims_of((const int64_t *)target->data, target->bytes / sizeof(int64_t), &result));
    const int64_t count = element_count(shape->size, shape->rank);
    int64_t known = 1, *unknown = NULL;
    for (size_t axis = 0; axis < result.rank; axis++) {
        int64_t *size = &result.size[axis];
        if (!*size && !allow_zero) *size = axis < shape->rank ? shape->size[axis] : -2;
        if (*size == -1 && !unknown)
            unknown = size;
        else if (*size < 0 || __builtin_mul_overflow(known, *size, &known))
            return invalid("the target of a Reshape has a wrong size on axis %zu", axis);
    }
    if (unknown) *unknown = known ? count / known : 0;
    if (element_count(result.size, result.rank) != count)
        return invalid("the target of a Reshape does not have its input's " I64 " elements", count);
    *shape = result;
    return NULL;
}

view contiguous(void *data, ONNXTensorElementDataType type, dims shape) {
    view v = {data, type, shape, {0}};
    for (size_t axis = 0; axis < shape.rank; axis++)
        v.stride[axis] = element_count(shape.size + axis + 1, shape.rank - axis - 1);
    return v;
}

OrtStatus *view_of(const value *x, view *v) {
    dims shape = {0};
    TRY(dims_of(x->shape, x->rank, &shape));
    *v = contiguous(x->data, x->type, shape);
    return NULL;
}

char *row_at(const view *v, int64_t row) {
    int64_t offset = 0;
    for (size_t axis = v->shape.rank - 1; axis-- > 0; row /= v->shape.size[axis])
        offset += row % v->shape.size[axis] * v->stride[axis];
    return v->data + offset * (int64_t)element_size(dtype_of(v->type));
}

OrtStatus *transpose(view *v, const dims *permutation) {
    if (permutation->rank != v->shape.rank)
        return invalid("a Transpose of %zu axes has an input of rank %zu", permutation->rank,
                       v->shape.rank);
    const view from = *v;
    for (size_t axis = 0; axis < v->shape.rank; axis++) {
        v->shape.size[axis] = from.shape.size[permutation->size[axis]];
        v->stride[axis] = from.stride[permutation->size[axis]];
    }
    return NULL;
}

void expand(view *v, const dims *shape) {
    const view from = *v;
    v->shape = *shape;
    for (size_t n = 1; n <= shape->rank; n++)
        v->stride[shape->rank - n] =
            size_from_end(&from.shape, n) == 1 ? 0 : from.stride[from.shape.rank - n];
}

/* From the last axis on, each new axis takes its size out of a run of old axes that lie evenly. */
static bool find_strides(const view *from, view *to) {
    size_t old = from->shape.rank;
    int64_t left = 1, stride = 1;
    for (size_t axis = to->shape.rank; axis-- > 0;) {
        const int64_t size = to->shape.size[axis];
        while (left % size) {
            if (from->shape.size[--old] == 1) continue;
            if (left == 1) stride = from->stride[old];
            if (from->stride[old] != stride * left) return false;
            left *= from->shape.size[old];
        }
        to->stride[axis] = stride;
        stride *= size;
        left /= size;
    }
    return true;
}

static void copy_rows(const void *job, int64_t begin, int64_t end) {
    const view *from = job, *to = from + 1;
    const size_t size = element_size(dtype_of(from->type)), last = from->shape.rank - 1;
    const size_t bytes = (size_t)from->shape.size[last] * size, stride = (size_t)from->stride[last];
    for (int64_t row = begin; row < end; row++) {
        const char *source = row_at(from, row);
        char *target = to->data + (size_t)row * bytes;
        if (stride == 1) memcpy(target, source, bytes);
        for (size_t at = 0; stride != 1 && at < bytes; at += size)
            memcpy(target + at, source + at * stride, size);
    }
}

OrtStatus *reshape(node_run *run, view *v, const dims *shape) {
    const int64_t count = element_count(shape->size, shape->rank);
    view pair[2] = {*v, contiguous(v->data, v->type, *shape)};
    *v = pair[1];
    if (!count || find_strides(&pair[0], v)) return NULL;
    const size_t size = element_size(dtype_of(v->type));
    const int64_t row_size = size_from_end(&pair[0].shape, 1);
    TRY(allocate(run, count, size, &pair[1].data));
    *v = pair[1];
    return for_rows(run, count / row_size, row_size * (int64_t)size, copy_rows, pair);
}
