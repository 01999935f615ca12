/* The part of ONNX Runtime's C ABI, version 24, that the plug-in uses. No package on PyPI has the
 * runtime's headers, and with these tables `pip install` needs none. The runtime only ever appends
 * to its structs. tests/onnx/layout.c holds every row to the real headers.
 *
 * A function is X(its slot in the struct, its result, its name, its parameters). */
#ifndef PLUGIN_ABI_TABLES_H
#define PLUGIN_ABI_TABLES_H

// clang-format off

/* ---- What the runtime supplies ---- */

#define ORT_API_BASE(X) \
    X(0, const OrtApi *, GetApi, uint32_t) \
    X(1, const char *, GetVersionString, void)

#define ORT_ALLOCATOR(X) X(2, void, Free, OrtAllocator *, void *)

#define ORT_API_FUNCTIONS(X) \
    X(0, OrtStatus *, CreateStatus, OrtErrorCode, const char *) \
    X(2, const char *, GetErrorMessage, const OrtStatus *) \
    X(3, OrtStatus *, CreateEnv, OrtLoggingLevel, const char *, OrtEnv **) \
    X(8, OrtStatus *, CreateSessionFromArray, const OrtEnv *, const void *, size_t, const \
      OrtSessionOptions *, OrtSession **) \
    X(9, OrtStatus *, Run, OrtSession *, const OrtRunOptions *, const char *const *, const \
      OrtValue *const *, size_t, const char *const *, size_t, OrtValue **) \
    X(10, OrtStatus *, CreateSessionOptions, OrtSessionOptions **) \
    X(19, OrtStatus *, DisableCpuMemArena, OrtSessionOptions *) \
    X(22, OrtStatus *, SetSessionLogSeverityLevel, OrtSessionOptions *, int) \
    X(24, OrtStatus *, SetIntraOpNumThreads, OrtSessionOptions *, int) \
    X(49, OrtStatus *, CreateTensorWithDataAsOrtValue, const OrtMemoryInfo *, void *, size_t, \
      const int64_t *, size_t, ONNXTensorElementDataType, OrtValue **) \
    X(55, OrtStatus *, CastTypeInfoToTensorInfo, const OrtTypeInfo *, const \
      OrtTensorTypeAndShapeInfo **) \
    X(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *, \
      ONNXTensorElementDataType *) \
    X(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *) \
    X(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t) \
    X(69, OrtStatus *, CreateCpuMemoryInfo, OrtAllocatorType, OrtMemType, OrtMemoryInfo **) \
    X(75, OrtStatus *, AllocatorAlloc, OrtAllocator *, size_t, void **) \
    X(85, OrtStatus *, KernelInfoGetAttribute_float, const OrtKernelInfo *, const char *, float \
      *) \
    X(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, int64_t \
      *) \
    X(87, OrtStatus *, KernelInfoGetAttribute_string, const OrtKernelInfo *, const char *, char \
      *, size_t *) \
    X(88, OrtStatus *, KernelContext_GetInputCount, const OrtKernelContext *, size_t *) \
    X(89, OrtStatus *, KernelContext_GetOutputCount, const OrtKernelContext *, size_t *) \
    X(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue \
      **) \
    X(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, \
      size_t, OrtValue **) \
    X(92, void, ReleaseEnv, OrtEnv *) \
    X(93, void, ReleaseStatus, OrtStatus *) \
    X(95, void, ReleaseSession, OrtSession *) \
    X(96, void, ReleaseValue, OrtValue *) \
    X(100, void, ReleaseSessionOptions, OrtSessionOptions *) \
    X(132, void, ReleaseAllocator, OrtAllocator *) \
    X(163, OrtStatus *, KernelInfoGetAttributeArray_int64, const OrtKernelInfo *, const char *, \
      int64_t *, size_t *) \
    X(230, OrtStatus *, KernelInfo_GetInputCount, const OrtKernelInfo *, size_t *) \
    X(231, OrtStatus *, KernelInfo_GetOutputCount, const OrtKernelInfo *, size_t *) \
    X(232, OrtStatus *, KernelInfo_GetInputName, const OrtKernelInfo *, size_t, char *, size_t *) \
    X(233, OrtStatus *, KernelInfo_GetOutputName, const OrtKernelInfo *, size_t, char *, size_t \
      *) \
    X(237, OrtStatus *, HasSessionConfigEntry, const OrtSessionOptions *, const char *, int *) \
    X(238, OrtStatus *, GetSessionConfigEntry, const OrtSessionOptions *, const char *, char *, \
      size_t *) \
    X(244, OrtStatus *, KernelInfo_GetNodeName, const OrtKernelInfo *, char *, size_t *) \
    X(247, OrtStatus *, Logger_LogMessage, const OrtLogger *, OrtLoggingLevel, const char *, \
      const char *, int, const char *) \
    X(253, OrtStatus *, KernelContext_GetAllocator, const OrtKernelContext *, const OrtMemoryInfo \
      *, OrtAllocator **) \
    X(272, OrtStatus *, ReadOpAttr, const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *) \
    X(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *, void (*)(void *, \
      size_t), size_t, size_t, void *) \
    X(289, OrtStatus *, GetValueInfoName, const OrtValueInfo *, const char **) \
    X(290, OrtStatus *, GetValueInfoTypeInfo, const OrtValueInfo *, const OrtTypeInfo **) \
    X(307, OrtHardwareDeviceType, HardwareDevice_Type, const OrtHardwareDevice *) \
    X(317, const OrtEpApi *, GetEpApi, void) \
    X(318, OrtStatus *, GetTensorSizeInBytes, const OrtValue *, size_t *) \
    X(323, OrtStatus *, ValueInfo_GetValueProducer, const OrtValueInfo *, const OrtNode **, \
      size_t *) \
    X(324, OrtStatus *, ValueInfo_GetValueNumConsumers, const OrtValueInfo *, size_t *) \
    X(325, OrtStatus *, ValueInfo_GetValueConsumers, const OrtValueInfo *, const OrtNode **, \
      int64_t *, size_t) \
    X(326, OrtStatus *, ValueInfo_GetInitializerValue, const OrtValueInfo *, const OrtValue **) \
    X(330, OrtStatus *, ValueInfo_IsGraphOutput, const OrtValueInfo *, bool *) \
    X(331, OrtStatus *, ValueInfo_IsConstantInitializer, const OrtValueInfo *, bool *) \
    X(332, OrtStatus *, ValueInfo_IsFromOuterScope, const OrtValueInfo *, bool *) \
    X(344, OrtStatus *, Graph_GetNumNodes, const OrtGraph *, size_t *) \
    X(345, OrtStatus *, Graph_GetNodes, const OrtGraph *, const OrtNode **, size_t) \
    X(346, OrtStatus *, Graph_GetParentNode, const OrtGraph *, const OrtNode **) \
    X(349, OrtStatus *, Node_GetName, const OrtNode *, const char **) \
    X(350, OrtStatus *, Node_GetOperatorType, const OrtNode *, const char **) \
    X(351, OrtStatus *, Node_GetDomain, const OrtNode *, const char **) \
    X(352, OrtStatus *, Node_GetSinceVersion, const OrtNode *, int *) \
    X(354, OrtStatus *, Node_GetInputs, const OrtNode *, const OrtValueInfo **, size_t) \
    X(356, OrtStatus *, Node_GetOutputs, const OrtNode *, const OrtValueInfo **, size_t) \
    X(360, OrtStatus *, Node_GetAttributes, const OrtNode *, const OrtOpAttr **, size_t) \
    X(361, OrtStatus *, Node_GetAttributeByName, const OrtNode *, const char *, const OrtOpAttr \
      **) \
    X(364, OrtStatus *, OpAttr_GetName, const OrtOpAttr *, const char **) \
    X(368, OrtStatus *, Node_GetEpName, const OrtNode *, const char **) \
    X(378, OrtStatus *, GetTensorData, const OrtValue *, const void **) \
    X(390, bool, TensorTypeAndShape_HasShape, const OrtTensorTypeAndShapeInfo *) \
    X(392, OrtStatus *, KernelInfo_GetOperatorDomain, const OrtKernelInfo *, char *, size_t *) \
    X(393, OrtStatus *, KernelInfo_GetOperatorType, const OrtKernelInfo *, char *, size_t *) \
    X(394, OrtStatus *, KernelInfo_GetOperatorSinceVersion, const OrtKernelInfo *, int *) \
    X(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, const OrtValue *, \
      ONNXTensorElementDataType *, const int64_t **, size_t *)

#define ORT_EP_API(X) \
    X(0, OrtStatus *, CreateEpDevice, OrtEpFactory *, const OrtHardwareDevice *, const \
      OrtKeyValuePairs *, const OrtKeyValuePairs *, OrtEpDevice **) \
    X(2, OrtStatus *, EpGraphSupportInfo_AddNodesToFuse, OrtEpGraphSupportInfo *, const OrtNode \
      *const *, size_t, const OrtNodeFusionOptions *) \
    X(3, OrtStatus *, EpGraphSupportInfo_AddSingleNode, OrtEpGraphSupportInfo *, const OrtNode *) \
    X(18, OrtStatus *, CreateKernelRegistry, OrtKernelRegistry **) \
    X(19, void, ReleaseKernelRegistry, OrtKernelRegistry *) \
    X(20, OrtStatus *, KernelRegistry_AddKernel, OrtKernelRegistry *, const OrtKernelDef *, \
      OrtKernelCreateFunc, void *) \
    X(21, OrtStatus *, CreateKernelDefBuilder, OrtKernelDefBuilder **) \
    X(22, void, ReleaseKernelDefBuilder, OrtKernelDefBuilder *) \
    X(23, OrtStatus *, KernelDefBuilder_SetOperatorType, OrtKernelDefBuilder *, const char *) \
    X(24, OrtStatus *, KernelDefBuilder_SetDomain, OrtKernelDefBuilder *, const char *) \
    X(25, OrtStatus *, KernelDefBuilder_SetSinceVersion, OrtKernelDefBuilder *, int, int) \
    X(26, OrtStatus *, KernelDefBuilder_SetExecutionProvider, OrtKernelDefBuilder *, const char \
      *) \
    X(29, OrtStatus *, KernelDefBuilder_AddTypeConstraint, OrtKernelDefBuilder *, const char *, \
      const OrtDataType *const *, size_t) \
    X(31, OrtStatus *, KernelDefBuilder_AddInputOutputMutableAliases, OrtKernelDefBuilder *, \
      const int *, const int *, size_t) \
    X(32, OrtStatus *, KernelDefBuilder_Build, OrtKernelDefBuilder *, OrtKernelDef **) \
    X(33, void, ReleaseKernelDef, OrtKernelDef *) \
    X(40, OrtStatus *, GetTensorDataType, ONNXTensorElementDataType, const OrtDataType **) \
    X(41, OrtStatus *, EpGraphSupportInfo_LookUpKernel, OrtEpGraphSupportInfo *, const OrtNode *, \
      const OrtKernelDef **)

/* ---- What the plug-in supplies. Slot 0 holds the version, and NONE(first, count) stays NULL. ---- */

#define ORT_EP_FACTORY(X, NONE) \
    X(1, const char *, GetName, const OrtEpFactory *) \
    X(2, const char *, GetVendor, const OrtEpFactory *) \
    X(3, OrtStatus *, GetSupportedDevices, OrtEpFactory *, const OrtHardwareDevice *const *, \
      size_t, OrtEpDevice **, size_t, size_t *) \
    X(4, OrtStatus *, CreateEp, OrtEpFactory *, const OrtHardwareDevice *const *, \
      const OrtKeyValuePairs *const *, size_t, const OrtSessionOptions *, const OrtLogger *, \
      OrtEp **) \
    X(5, void, ReleaseEp, OrtEpFactory *, OrtEp *) \
    X(6, uint32_t, GetVendorId, const OrtEpFactory *) \
    X(7, const char *, GetVersion, const OrtEpFactory *) \
    NONE(8, 3) \
    X(11, OrtStatus *, CreateDataTransfer, OrtEpFactory *, OrtDataTransferImpl **) \
    X(12, bool, IsStreamAware, const OrtEpFactory *) \
    NONE(13, 5)

#define ORT_EP(X, NONE) \
    X(1, const char *, GetName, const OrtEp *) \
    X(2, OrtStatus *, GetCapability, OrtEp *, const OrtGraph *, OrtEpGraphSupportInfo *) \
    X(3, OrtStatus *, Compile, OrtEp *, const OrtGraph **, const OrtNode **, size_t, \
      OrtNodeComputeInfo **, OrtNode **) \
    X(4, void, ReleaseNodeComputeInfos, OrtEp *, OrtNodeComputeInfo **, size_t) \
    NONE(5, 2) \
    X(7, OrtStatus *, SetDynamicOptions, OrtEp *, const char *const *, const char *const *, size_t) \
    X(8, OrtStatus *, OnRunStart, OrtEp *, const OrtRunOptions *) \
    NONE(9, 4) \
    X(13, OrtStatus *, GetKernelRegistry, OrtEp *, const OrtKernelRegistry **) \
    NONE(14, 1)

#define ORT_KERNEL_IMPL(X, NONE) \
    X(1, OrtStatus *, Compute, OrtKernelImpl *, OrtKernelContext *) \
    X(2, void, Release, OrtKernelImpl *) \
    NONE(3, 2)

#define ORT_NODE_COMPUTE_INFO(X, NONE) \
    X(1, OrtStatus *, CreateState, OrtNodeComputeInfo *, OrtNodeComputeContext *, void **) \
    X(2, OrtStatus *, Compute, OrtNodeComputeInfo *, void *, OrtKernelContext *) \
    X(3, void, ReleaseState, OrtNodeComputeInfo *, void *)

/* ---- Constants, as X(name, value) ---- */

#define ORT_ELEMENT_TYPES(X) \
    X(UNDEFINED, 0) X(FLOAT, 1) X(UINT8, 2) X(INT8, 3) X(UINT16, 4) X(INT16, 5) X(INT32, 6) \
    X(INT64, 7) X(BOOL, 9) X(FLOAT16, 10) X(DOUBLE, 11) X(UINT32, 12) X(UINT64, 13) \
    X(BFLOAT16, 16) X(FLOAT8E4M3FN, 17) X(FLOAT8E4M3FNUZ, 18) X(FLOAT8E5M2, 19) \
    X(FLOAT8E5M2FNUZ, 20)

#define ORT_CONSTANTS(X) \
    X(ORT_FAIL, 1) X(ORT_INVALID_ARGUMENT, 2) \
    X(ORT_LOGGING_LEVEL_INFO, 1) X(ORT_LOGGING_LEVEL_WARNING, 2) X(ORT_LOGGING_LEVEL_FATAL, 4) \
    X(ORT_OP_ATTR_INT, 1) X(ORT_OP_ATTR_INTS, 2) X(ORT_OP_ATTR_STRING, 5) \
    X(OrtArenaAllocator, 1) X(OrtMemTypeDefault, 0) X(OrtHardwareDeviceType_CPU, 0)

// clang-format on

#endif
