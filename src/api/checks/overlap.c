#include "api/checks/overlap.h"

#include <stdlib.h>

#include "api/checks/tensor.h"

/* The memory of a tensor, with every stride made positive and in bytes. */
typedef struct footprint {
    int64_t start;
    int element, axes;
    int64_t count[4], stride[4];
} footprint;

/* Returns false for a tensor with no memory. */
static bool footprint_of(const bandattn_tensor *t, footprint *f) {
    if (!ba_given(t)) return false;
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] == 0) return false;
    *f = (footprint){.start = (int64_t)(intptr_t)t->data, .element = ba_dtype_size(t->dtype)};
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] == 1) continue;
        const int64_t stride = t->stride[axis] * f->element;
        f->start += ba_min(stride, 0) * (t->shape[axis] - 1);
        f->count[f->axes] = t->shape[axis];
        f->stride[f->axes++] = llabs(stride);
    }
    return true;
}

/* The bytes that f spans, without the axes whose stride is a multiple of a nonzero `period`. */
static int64_t span(const footprint *f, int64_t period) {
    int64_t bytes = f->element;
    for (int axis = 0; axis < f->axes; axis++)
        if (!period || f->stride[axis] % period) bytes += f->stride[axis] * (f->count[axis] - 1);
    return bytes;
}

/* Slices of one buffer, such as a fused QKV, interleave: they are apart modulo a stride. */
static bool interleaved(const footprint *a, const footprint *b) {
    for (int axis = 0; axis < a->axes; axis++) {
        const int64_t period = a->stride[axis];
        if (!period) continue;
        const int64_t gap = ((b->start - a->start) % period + period) % period;
        if (span(a, period) <= gap && gap + span(b, period) <= period) return true;
    }
    return false;
}

static bool apart(const footprint *a, const footprint *b) {
    return a->start + span(a, 0) <= b->start || b->start + span(b, 0) <= a->start ||
           interleaved(a, b) || interleaved(b, a);
}

/* A tensor cannot overlap itself if each stride is at least the extent of the finer axes. */
static bool overlaps_itself(const footprint *f) {
    for (int axis = 0; axis < f->axes; axis++) {
        int64_t finer = f->element;
        for (int other = 0; other < f->axes; other++)
            if (other != axis && f->stride[other] <= f->stride[axis])
                finer += f->stride[other] * (f->count[other] - 1);
        if (f->stride[axis] < finer) return true;
    }
    return false;
}

bandattn_status ba_check_overlap(const ba_named *tensors, int outputs, int count,
                                 bandattn_error *error) {
    for (int i = 0; i < outputs; i++) {
        footprint output, other;
        if (!footprint_of(tensors[i].tensor, &output)) continue;
        if (overlaps_itself(&output))
            return BA_BAD_VALUE("%s has strides that overlap: each element of an output needs its "
                                "own memory",
                                tensors[i].name);
        for (int j = i + 1; j < count; j++)
            if (footprint_of(tensors[j].tensor, &other) && !apart(&output, &other))
                return BA_BAD_VALUE("%s overlaps %s: an output needs its own memory",
                                    tensors[i].name, tensors[j].name);
    }
    return BANDATTN_OK;
}
