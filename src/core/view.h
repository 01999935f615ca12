/* A checked tensor. Its shape lives in the problem, and a broadcast axis has stride 0. */
#ifndef BA_CORE_VIEW_H
#define BA_CORE_VIEW_H

#include "core/dtype.h"

typedef struct ba_view {
    char *data;
    int32_t dtype;     /* 0: absent */
    int64_t stride[4]; /* in bytes */
} ba_view;

/* The view of a checked tensor that has `rank` axes, or one fewer if it is packed. */
BA_INLINE ba_view ba_view_of(const bandattn_tensor *t, int rank) {
    ba_view view = {(char *)t->data, t->dtype, {0}};
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] > 1)
            view.stride[rank - t->rank + axis] = t->stride[axis] * ba_dtype_size(t->dtype);
    return view;
}

BA_INLINE bool ba_same_view(const ba_view *a, const ba_view *b) {
    bool same = a->data == b->data && a->dtype == b->dtype;
    for (int axis = 0; axis < 4; axis++)
        same = same && a->stride[axis] == b->stride[axis];
    return same;
}

BA_INLINE char *ba_at(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    return t->data +
           (i0 * t->stride[0] + i1 * t->stride[1] + i2 * t->stride[2] + i3 * t->stride[3]);
}

BA_INLINE double ba_real_at(const ba_view *t, int64_t i0, int64_t i1) {
    return ba_load_real(ba_at(t, i0, i1, 0, 0), t->dtype);
}

BA_INLINE int64_t ba_index_at(const ba_view *t, int64_t i0, int64_t i1, int64_t i2) {
    return ba_load_index(ba_at(t, i0, i1, i2, 0), t->dtype);
}

/* One number for each sequence. */
typedef struct ba_per_seq {
    bool given;
    int64_t all;
    ba_view each; /* (B) */
} ba_per_seq;

BA_INLINE int64_t ba_per_seq_at(const ba_per_seq *values, int64_t b, int64_t fallback) {
    if (!values->given) return fallback;
    return values->each.dtype ? ba_index_at(&values->each, b, 0, 0) : values->all;
}

/* A head without a sink has one of weight zero. */
BA_INLINE double ba_sink_logit(const ba_view *sinks, int64_t head) {
    return sinks->dtype ? ba_real_at(sinks, head, 0) : -INFINITY;
}

#endif
