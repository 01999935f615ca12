/* Strided views of the runtime's tensors. Its Transpose, Expand and most of its Reshapes copy
 * nothing here. */
#ifndef PLUGIN_VIEW_H
#define PLUGIN_VIEW_H

#include "common/run.h"

typedef struct dims {
    size_t rank;
    int64_t size[MAX_RANK];
} dims;

typedef struct view {
    char *data;
    ONNXTensorElementDataType type;
    dims shape;
    int64_t stride[MAX_RANK]; /* in elements */
} view;

OrtStatus *dims_of(const int64_t *sizes, size_t rank, dims *shape);
bool same_dims(const dims *a, const dims *b);

/* Widens `shape` to what it and `other` broadcast to. */
OrtStatus *broadcast_dims(dims *shape, const dims *other);

/* The result of the Reshape operator on a tensor of this shape. */
OrtStatus *reshaped_dims(dims *shape, const value *target, bool allow_zero);

view contiguous(void *data, ONNXTensorElementDataType type, dims shape);
OrtStatus *view_of(const value *x, view *v);

/* The address of a row along the last axis. Rows are counted in order over the other axes. */
char *row_at(const view *v, int64_t row);

OrtStatus *transpose(view *v, const dims *permutation);

/* `shape` must be one to which the view broadcasts. */
void expand(view *v, const dims *shape);

/* To a shape with as many elements. It copies if the strides cannot say it. */
OrtStatus *reshape(node_run *run, view *v, const dims *shape);

#endif
