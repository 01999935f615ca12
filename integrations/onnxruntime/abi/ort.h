/* The types that tables.h describes, under the names that ONNX Runtime's documentation gives them.
 */
#ifndef PLUGIN_ABI_ORT_H
#define PLUGIN_ABI_ORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi/tables.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names
// clang-format off
#define DECLARE(name) typedef struct name name;
DECLARE(OrtAllocator) DECLARE(OrtApi) DECLARE(OrtApiBase) DECLARE(OrtDataTransferImpl)
DECLARE(OrtDataType) DECLARE(OrtEnv) DECLARE(OrtEp) DECLARE(OrtEpApi) DECLARE(OrtEpDevice)
DECLARE(OrtEpFactory) DECLARE(OrtEpGraphSupportInfo) DECLARE(OrtGraph) DECLARE(OrtHardwareDevice)
DECLARE(OrtKernelContext) DECLARE(OrtKernelDef) DECLARE(OrtKernelDefBuilder) DECLARE(OrtKernelImpl)
DECLARE(OrtKernelInfo) DECLARE(OrtKernelRegistry) DECLARE(OrtKeyValuePairs) DECLARE(OrtLogger)
DECLARE(OrtMemoryInfo) DECLARE(OrtNode) DECLARE(OrtNodeComputeContext) DECLARE(OrtNodeComputeInfo)
DECLARE(OrtNodeFusionOptions) DECLARE(OrtOpAttr) DECLARE(OrtRunOptions) DECLARE(OrtSession)
DECLARE(OrtSessionOptions) DECLARE(OrtStatus) DECLARE(OrtTensorTypeAndShapeInfo)
DECLARE(OrtTypeInfo) DECLARE(OrtValue) DECLARE(OrtValueInfo)
#undef DECLARE

typedef int OrtAllocatorType, OrtMemType;
typedef unsigned ONNXTensorElementDataType, OrtErrorCode, OrtHardwareDeviceType, OrtLoggingLevel,
    OrtOpAttrType;
typedef OrtStatus *(*OrtKernelCreateFunc)(void *state, const OrtKernelInfo *, OrtKernelImpl **);

#define ELEMENT_TYPE(name, value) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name = value,
#define CONSTANT(name, value) name = value,
enum { ORT_ELEMENT_TYPES(ELEMENT_TYPE) ORT_CONSTANTS(CONSTANT) };
#undef ELEMENT_TYPE
#undef CONSTANT

/* The runtime's structs are only read, so each function can bring its own padding. */
#define AT_SLOT(slot, result, name, ...) \
    __extension__ struct { void *before_##name[slot]; result (*name)(__VA_ARGS__); };
struct OrtApiBase { union { ORT_API_BASE(AT_SLOT) }; };
struct OrtAllocator { union { ORT_ALLOCATOR(AT_SLOT) }; };
struct OrtApi { union { ORT_API_FUNCTIONS(AT_SLOT) }; };
struct OrtEpApi { union { ORT_EP_API(AT_SLOT) }; };
#undef AT_SLOT

#define FIELD(slot, result, name, ...) result (*name)(__VA_ARGS__);
#define NONE(first, count) void *none_from_##first[count];
struct OrtEpFactory { uint32_t ort_version_supported; ORT_EP_FACTORY(FIELD, NONE) };
struct OrtEp { uint32_t ort_version_supported; ORT_EP(FIELD, NONE) };
struct OrtKernelImpl { uint32_t ort_version_supported, flags; ORT_KERNEL_IMPL(FIELD, NONE) };
struct OrtNodeComputeInfo { uint32_t ort_version_supported; ORT_NODE_COMPUTE_INFO(FIELD, NONE) };
#undef FIELD
#undef NONE
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

#endif
