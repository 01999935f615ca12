#include "values.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;

OrtStatus *invalid(const char *format, ...) {
    char message[640] = "bandattn: ";
    const size_t used = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): clang-tidy 14 misses the va_start
    (void)vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

OrtStatus *out_of_memory(void) { return ort->CreateStatus(ORT_FAIL, "bandattn: out of memory"); }

bool succeeded(OrtStatus *status) {
    if (status) ort->ReleaseStatus(status);
    return !status;
}

static OrtStatus *describe(const OrtValue *tensor, value *v) {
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

OrtStatus *make_output(OrtKernelContext *context, size_t index, const int64_t *shape, size_t rank,
                       value *output) {
    OrtValue *tensor = NULL;
    size_t count;
    *output = (value){0};
    TRY(ort->KernelContext_GetOutputCount(context, &count));
    if (index < count) TRY(ort->KernelContext_GetOutput(context, index, shape, rank, &tensor));
    return tensor ? describe(tensor, output) : NULL;
}

int64_t int_attribute(const OrtKernelInfo *info, const char *name, int64_t fallback) {
    int64_t number;
    return succeeded(ort->KernelInfoGetAttribute_int64(info, name, &number)) ? number : fallback;
}
