/* ONNX Runtime's tensors, attributes and statuses, as the kernels use them. */
#ifndef PLUGIN_VALUES_H
#define PLUGIN_VALUES_H

#include <inttypes.h>
#include <onnxruntime_c_api.h>
#include <stdbool.h>

/* The first version with kernel registries. Asking for no more lets one build serve every later
 * runtime. */
#define PLUGIN_API_VERSION 24

extern const OrtApi *ort;

#define I64 "%" PRId64

#define TRY(call)                        \
    do {                                 \
        OrtStatus *const tried = (call); \
        if (tried) return tried;         \
    } while (0)

__attribute__((format(printf, 1, 2))) OrtStatus *invalid(const char *format, ...);
OrtStatus *out_of_memory(void);

/* Releases the status of a call that is allowed to fail. */
bool succeeded(OrtStatus *status);

/* A contiguous tensor. If it is absent, all is zero. */
typedef struct value {
    bool given;
    ONNXTensorElementDataType type;
    size_t rank, bytes;
    const int64_t *shape;
    char *data;
} value;

OrtStatus *get_input(const OrtKernelContext *context, size_t index, value *input);
OrtStatus *make_output(OrtKernelContext *context, size_t index, const int64_t *shape, size_t rank,
                       value *output);

int64_t int_attribute(const OrtKernelInfo *info, const char *name, int64_t fallback);

#endif
