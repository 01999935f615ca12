/* Compiles only if the plug-in's tables agree with ONNX Runtime's headers. With OWN_TYPES, it holds
 * the structs that the plug-in makes of those tables to the same slots. */
#ifdef OWN_TYPES
#include "abi/ort.h"
#else
#include <onnxruntime_c_api.h>
#include <stddef.h>

#include "abi/tables.h"
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names
#define FUNCTION(slot, result, name, ...)                                                    \
    _Static_assert(offsetof(STRUCT, name) == (slot) * sizeof(void *), "the slot of " #name); \
    _Static_assert(_Generic(((STRUCT *)0)->name, result(*)(__VA_ARGS__) : 1, default : 0),   \
                   "the type of " #name);
#define NONE(first, count)
#define SLOTS(count) _Static_assert(sizeof(STRUCT) == (count) * sizeof(void *), "the size");
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#define ELEMENT_TYPE(name, value) CONSTANT(ONNX_TENSOR_ELEMENT_DATA_TYPE_##name, value)
// NOLINTEND(bugprone-macro-parentheses)

ORT_CONSTANTS(CONSTANT)
ORT_ELEMENT_TYPES(ELEMENT_TYPE)

#define STRUCT OrtApiBase
ORT_API_BASE(FUNCTION)
#undef STRUCT

#define STRUCT OrtAllocator
ORT_ALLOCATOR(FUNCTION)
#undef STRUCT

#define STRUCT OrtApi
ORT_API_FUNCTIONS(FUNCTION)
#undef STRUCT

#define STRUCT OrtEpApi
ORT_EP_API(FUNCTION)
#undef STRUCT

#define STRUCT OrtEpFactory
ORT_EP_FACTORY(FUNCTION, NONE)
SLOTS(18)
#undef STRUCT

#define STRUCT OrtEp
ORT_EP(FUNCTION, NONE)
SLOTS(15)
#undef STRUCT

#define STRUCT OrtKernelImpl
ORT_KERNEL_IMPL(FUNCTION, NONE)
SLOTS(5)
#undef STRUCT

#define STRUCT OrtNodeComputeInfo
ORT_NODE_COMPUTE_INFO(FUNCTION, NONE)
SLOTS(4)
