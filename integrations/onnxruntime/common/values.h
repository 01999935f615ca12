/* ONNX Runtime's tensors, attributes and statuses, as the kernels use them. */
#ifndef PLUGIN_VALUES_H
#define PLUGIN_VALUES_H

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "abi/ort.h"
#include "bandattn.h"

/* The first version with kernel registries. Asking for no more lets one build serve every later
 * runtime. */
#define PLUGIN_API_VERSION 24

extern const OrtApi *ort;
extern const OrtEpApi *ep_api;

#define NAME "bandattn"
#define I64 "%" PRId64
#define COUNT(array) (sizeof(array) / sizeof *(array)) // NOLINT(bugprone-sizeof-expression)
#define TYPE(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name

enum { MAX_HEAD_SIZE = 1024, MAX_RANK = 8 };

#define TRY(call)                        \
    do {                                 \
        OrtStatus *const tried = (call); \
        if (tried) return tried;         \
    } while (0)

__attribute__((format(printf, 1, 2))) OrtStatus *invalid(const char *format, ...);
OrtStatus *out_of_memory(void);

/* Without the plug-in's name in front. It lasts as long as the status. */
const char *message_of(const OrtStatus *status);

/* Releases the status of a call that is allowed to fail. */
bool succeeded(OrtStatus *status);

/* A session of the runtime's CPU provider alone. */
OrtStatus *create_own_session(const void *model, size_t size, OrtSessionOptions *options,
                              OrtSession **session);

/* A contiguous tensor. If it is absent, all is zero. */
typedef struct value {
    bool given;
    ONNXTensorElementDataType type;
    size_t rank, bytes;
    const int64_t *shape;
    char *data;
} value;

OrtStatus *describe(const OrtValue *tensor, value *v);
OrtStatus *get_input(const OrtKernelContext *context, size_t index, value *input);
OrtStatus *get_inputs(const OrtKernelContext *context, size_t count, value *inputs);

/* An output that the node does not have is absent. */
OrtStatus *make_output(OrtKernelContext *context, size_t index, const int64_t *shape, size_t rank,
                       value *output);

/* Whether a kernel's node has this optional input, or output. */
bool has_input(const OrtKernelInfo *info, size_t index);
bool has_output(const OrtKernelInfo *info, size_t index);

int64_t int_attribute(const OrtKernelInfo *info, const char *name, int64_t fallback);
float float_attribute(const OrtKernelInfo *info, const char *name, float fallback);

int64_t element_count(const int64_t *shape, size_t rank);

/* Refuses a value that is absent or has another shape. `axes` names them for the message. */
OrtStatus *check_shape(const char *name, const value *x, const char *axes, size_t rank,
                       const int64_t *shape);

/* Each gives 0 for a type that bandattn does not have. */
int32_t dtype_of(ONNXTensorElementDataType type);
size_t element_size(int32_t dtype);

/* An element as a number, or NaN if its type is not one that masks, biases or scales have. */
float number_at(const void *data, ONNXTensorElementDataType type, int64_t n);

/* (B, heads, tokens, channels) memory as a (B, tokens, heads, channels) tensor. */
bandattn_tensor heads_first(void *data, int32_t dtype, const int64_t *shape);

/* `heads` heads of `dim` channels each, from channel `first` on, of (B, tokens, channels). */
bandattn_tensor heads_in(const value *x, int64_t first, int64_t heads, int64_t dim);

/* A range of one axis. */
bandattn_tensor slice(bandattn_tensor t, int axis, int64_t begin, int64_t count);

#endif
