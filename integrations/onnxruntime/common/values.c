#include "common/values.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;
const OrtEpApi *ep_api;

static const char prefix[] = NAME ": ";

OrtStatus *invalid(const char *format, ...) {
    char message[1024];
    const size_t used = sizeof prefix - 1;
    memcpy(message, prefix, used);
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): clang-tidy 14 misses the va_start
    (void)vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

OrtStatus *out_of_memory(void) { return ort->CreateStatus(ORT_FAIL, "bandattn: out of memory"); }

const char *message_of(const OrtStatus *status) {
    const char *message = ort->GetErrorMessage(status);
    return strncmp(message, prefix, sizeof prefix - 1) ? message : message + sizeof prefix - 1;
}

bool succeeded(OrtStatus *status) {
    if (status) ort->ReleaseStatus(status);
    return !status;
}

OrtStatus *create_own_session(const void *model, size_t size, OrtSessionOptions *options,
                              OrtSession **session) {
    /* This is the process's one environment, which outlives the session that loaded us. To keep
     * the last reference would unload the plug-in from inside its own code. */
    OrtEnv *env;
    TRY(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, NAME, &env));
    OrtStatus *status = ort->CreateSessionFromArray(env, model, size, options, session);
    ort->ReleaseEnv(env);
    return status;
}

OrtStatus *describe(const OrtValue *tensor, value *v) {
    const void *data;
    TRY(ort->GetTensorElementTypeAndShapeDataReference(tensor, &v->type, &v->shape, &v->rank));
    TRY(ort->GetTensorSizeInBytes(tensor, &v->bytes));
    TRY(ort->GetTensorData(tensor, &data));
    v->data = (char *)data;
    v->given = true;
    return NULL;
}

OrtStatus *get_input(const OrtKernelContext *context, size_t index, value *input) {
    const OrtValue *tensor = NULL;
    size_t count;
    *input = (value){0};
    TRY(ort->KernelContext_GetInputCount(context, &count));
    if (index < count) TRY(ort->KernelContext_GetInput(context, index, &tensor));
    return tensor ? describe(tensor, input) : NULL;
}

OrtStatus *get_inputs(const OrtKernelContext *context, size_t count, value *inputs) {
    for (size_t n = 0; n < count; n++)
        TRY(get_input(context, n, &inputs[n]));
    return NULL;
}

OrtStatus *make_output(OrtKernelContext *context, size_t index, const int64_t *shape, size_t rank,
                       value *output) {
    OrtValue *tensor = NULL;
    size_t count;
    *output = (value){0};
    TRY(ort->KernelContext_GetOutputCount(context, &count));
    if (index < count) TRY(ort->KernelContext_GetOutput(context, index, shape, rank, &tensor));
    return tensor ? describe(tensor, output) : NULL;
}

/* One that is skipped has an empty name. */
bool has_input(const OrtKernelInfo *info, size_t index) {
    size_t size = 0;
    return succeeded(ort->KernelInfo_GetInputName(info, index, NULL, &size)) && size > 1;
}

bool has_output(const OrtKernelInfo *info, size_t index) {
    size_t size = 0;
    return succeeded(ort->KernelInfo_GetOutputName(info, index, NULL, &size)) && size > 1;
}

int64_t int_attribute(const OrtKernelInfo *info, const char *name, int64_t fallback) {
    int64_t number;
    return succeeded(ort->KernelInfoGetAttribute_int64(info, name, &number)) ? number : fallback;
}

float float_attribute(const OrtKernelInfo *info, const char *name, float fallback) {
    float number;
    return succeeded(ort->KernelInfoGetAttribute_float(info, name, &number)) ? number : fallback;
}

int64_t element_count(const int64_t *shape, size_t rank) {
    int64_t count = 1;
    for (size_t axis = 0; axis < rank; axis++)
        count *= shape[axis];
    return count;
}

OrtStatus *check_shape(const char *name, const value *x, const char *axes, size_t rank,
                       const int64_t *shape) {
    if (x->given && x->rank == rank && !memcmp(x->shape, shape, rank * sizeof *shape)) return NULL;
    char sizes[MAX_RANK * 24] = "";
    for (size_t axis = 0, used = 0; axis < rank; axis++)
        used += (size_t)snprintf(sizes + used, sizeof sizes - used, "%s" I64, axis ? ", " : "",
                                 shape[axis]);
    return invalid("%s must have shape (%s) = (%s)", name, axes, sizes);
}

int32_t dtype_of(ONNXTensorElementDataType type) {
    switch (type) {
    case TYPE(FLOAT): return BANDATTN_F32;
    case TYPE(FLOAT16): return BANDATTN_F16;
    case TYPE(BFLOAT16): return BANDATTN_BF16;
    case TYPE(DOUBLE): return BANDATTN_F64;
    case TYPE(BOOL): return BANDATTN_BOOL;
    case TYPE(INT8): return BANDATTN_I8;
    case TYPE(FLOAT8E4M3FN): return BANDATTN_F8_E4M3;
    case TYPE(INT32): return BANDATTN_I32;
    default: return 0;
    }
}

size_t element_size(int32_t dtype) {
    switch (dtype) {
    case BANDATTN_BOOL:
    case BANDATTN_I8:
    case BANDATTN_F8_E4M3: return 1;
    case BANDATTN_F16:
    case BANDATTN_BF16: return 2;
    case BANDATTN_F32:
    case BANDATTN_I32: return 4;
    case BANDATTN_F64: return 8;
    default: return 0;
    }
}

static float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static float from_f16(uint32_t half) {
    const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    const float size =
        exponent ? from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                 : (float)fraction * 0x1p-24f;
    return half >> 15 ? -size : size;
}

float number_at(const void *data, ONNXTensorElementDataType type, int64_t n) {
    switch (type) {
    case TYPE(INT8): return ((const int8_t *)data)[n];
    case TYPE(UINT8): return ((const uint8_t *)data)[n];
    case TYPE(INT16): return ((const int16_t *)data)[n];
    case TYPE(UINT16): return ((const uint16_t *)data)[n];
    case TYPE(INT32): return (float)((const int32_t *)data)[n];
    case TYPE(UINT32): return (float)((const uint32_t *)data)[n];
    case TYPE(INT64): return (float)((const int64_t *)data)[n];
    case TYPE(UINT64): return (float)((const uint64_t *)data)[n];
    case TYPE(FLOAT16): return from_f16(((const uint16_t *)data)[n]);
    case TYPE(BFLOAT16): return from_bits((uint32_t)((const uint16_t *)data)[n] << 16);
    case TYPE(FLOAT): return ((const float *)data)[n];
    case TYPE(DOUBLE): return (float)((const double *)data)[n];
    default: return NAN;
    }
}

bandattn_tensor heads_first(void *data, int32_t dtype, const int64_t *shape) {
    bandattn_tensor t = bandattn_tensor4(data, dtype, shape[0], shape[2], shape[1], shape[3]);
    t.stride[1] = shape[3];
    t.stride[2] = shape[2] * shape[3];
    return t;
}

bandattn_tensor heads_in(const value *x, int64_t first, int64_t heads, int64_t dim) {
    const int64_t *shape = x->shape;
    const bandattn_tensor all = {x->data,
                                 dtype_of(x->type),
                                 4,
                                 {shape[0], shape[1], heads, shape[2]},
                                 {shape[1] * shape[2], shape[2], dim, 1}};
    return slice(all, 3, first, dim);
}

bandattn_tensor slice(bandattn_tensor t, int axis, int64_t begin, int64_t count) {
    if (t.data) t.data = (char *)t.data + begin * t.stride[axis] * (int64_t)element_size(t.dtype);
    t.shape[axis] = count;
    return t;
}
