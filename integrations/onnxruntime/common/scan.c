#include "common/scan.h"

#include <math.h>
#include <stdatomic.h>

/* Magnitudes are in the order of their bits. */
static bool run_reaches(const char *data, int32_t dtype, int64_t count, float limit) {
    int32_t bits;
    memcpy(&bits, &limit, sizeof bits);
    if (dtype == BANDATTN_BOOL) return memchr(data, 0, (size_t)count) != NULL;
    int32_t signs = 0;
    if (dtype == BANDATTN_F32) {
        for (int64_t n = 0; n < count; n++)
            signs |= bits - 1 - (((const int32_t *)data)[n] & INT32_MAX);
    } else if (dtype == BANDATTN_F16 || dtype == BANDATTN_BF16) {
        bits = dtype == BANDATTN_F16 ? 0x7c00 : bits >> 16;
        for (int64_t n = 0; n < count; n++)
            signs |= bits - 1 - (((const int16_t *)data)[n] & INT16_MAX);
    } else if (dtype == BANDATTN_F64) {
        for (int64_t n = 0; n < count; n++)
            if (!(fabs(((const double *)data)[n]) < limit)) return true;
    }
    return signs < 0;
}

typedef struct scan {
    bandattn_tensor x;
    float limit;
    _Atomic bool *found;
} scan;

static void scan_runs(const void *job, int64_t begin, int64_t end) {
    const scan *s = job;
    const int64_t *shape = s->x.shape, *stride = s->x.stride;
    const int64_t size = (int64_t)element_size(s->x.dtype);
    for (int64_t n = begin, rows; n < end; n += rows) {
        const int64_t outer = n / shape[2], row = n % shape[2];
        const char *data =
            (const char *)s->x.data +
            size * (outer / shape[1] * stride[0] + outer % shape[1] * stride[1] + row * stride[2]);
        rows = stride[2] == shape[3] && stride[3] == 1 ? shape[2] - row : 1;
        rows = rows < end - n ? rows : end - n;
        const int64_t together = stride[3] == 1 ? rows * shape[3] : 1;
        for (int64_t e = 0; e < rows * shape[3]; e += together)
            if (run_reaches(data + e * stride[3] * size, s->x.dtype, together, s->limit))
                atomic_store(s->found, true);
    }
}

/* The elements are read in the order in which they lie, and broadcast ones only once. */
OrtStatus *reaches(const node_run *run, const bandattn_tensor *x, float limit, bool *result) {
    _Atomic bool found = false;
    scan s = {{x->data, x->dtype, 4, {1, 1, 1, 1}, {0}}, limit, &found};
    int64_t *shape = s.x.shape, *stride = s.x.stride;
    for (int axis = 0, kept = 0; axis < x->rank; axis++) {
        if (x->shape[axis] == 1 || (x->shape[axis] && !x->stride[axis])) continue;
        int at = 3 - kept++;
        for (; at < 3 && stride[at + 1] > x->stride[axis]; at++) {
            shape[at] = shape[at + 1];
            stride[at] = stride[at + 1];
        }
        shape[at] = x->shape[axis];
        stride[at] = x->stride[axis];
    }
    TRY(for_rows(run, element_count(shape, 3), shape[3] * (int64_t)element_size(x->dtype),
                 scan_runs, &s));
    *result = found;
    return NULL;
}
