#include "common/graph.h"

const char *name_of(const OrtNode *node) {
    const char *name;
    return node && succeeded(ort->Node_GetName(node, &name)) ? name : "";
}

const char *type_of(const OrtNode *node) {
    const char *type;
    return node && succeeded(ort->Node_GetOperatorType(node, &type)) ? type : "";
}

const char *domain_of(const OrtNode *node) {
    const char *domain;
    return node && succeeded(ort->Node_GetDomain(node, &domain)) ? domain : "";
}

bool is_op(const OrtNode *node, const char *type) {
    return !strcmp(type_of(node), type) && !*domain_of(node);
}

const OrtValueInfo *input_of(const OrtNode *node, size_t index) {
    const OrtValueInfo *values[MAX_NODE_VALUES] = {0};
    if (node) succeeded(ort->Node_GetInputs(node, values, MAX_NODE_VALUES));
    return values[index];
}

const OrtValueInfo *output_of(const OrtNode *node, size_t index) {
    const OrtValueInfo *values[MAX_NODE_VALUES] = {0};
    if (node) succeeded(ort->Node_GetOutputs(node, values, MAX_NODE_VALUES));
    return values[index];
}

size_t input_index(const OrtNode *node, const char *name) {
    const OrtValueInfo *values[MAX_NODE_VALUES] = {0};
    if (node) succeeded(ort->Node_GetInputs(node, values, MAX_NODE_VALUES));
    size_t index = 0;
    while (index < MAX_NODE_VALUES && strcmp(value_name(values[index]), name) != 0)
        index++;
    return index;
}

size_t node_attribute(const OrtNode *node, const char *name, OrtOpAttrType type, void *to,
                      size_t size) {
    const OrtOpAttr *attribute = NULL;
    if (node) succeeded(ort->Node_GetAttributeByName(node, name, &attribute));
    return attribute && succeeded(ort->ReadOpAttr(attribute, type, to, size, &size)) ? size : 0;
}

int64_t node_int(const OrtNode *node, const char *name, int64_t fallback) {
    int64_t number;
    return node_attribute(node, name, ORT_OP_ATTR_INT, &number, sizeof number) ? number : fallback;
}

const char *value_name(const OrtValueInfo *info) {
    const char *name;
    return info && succeeded(ort->GetValueInfoName(info, &name)) ? name : "";
}

static const OrtTensorTypeAndShapeInfo *tensor_info(const OrtValueInfo *info) {
    const OrtTypeInfo *type = NULL;
    const OrtTensorTypeAndShapeInfo *tensor = NULL;
    if (info && succeeded(ort->GetValueInfoTypeInfo(info, &type)) && type)
        succeeded(ort->CastTypeInfoToTensorInfo(type, &tensor));
    return tensor;
}

ONNXTensorElementDataType value_type(const OrtValueInfo *info) {
    const OrtTensorTypeAndShapeInfo *tensor = tensor_info(info);
    ONNXTensorElementDataType type;
    return tensor && succeeded(ort->GetTensorElementType(tensor, &type)) ? type : TYPE(UNDEFINED);
}

bool has_kernel_type(const OrtValueInfo *info) {
    const ONNXTensorElementDataType type = value_type(info);
    return type == TYPE(FLOAT) || type == TYPE(FLOAT16) || type == TYPE(BFLOAT16);
}

bool declared_shape(const OrtValueInfo *info, dims *shape) {
    const OrtTensorTypeAndShapeInfo *tensor = tensor_info(info);
    return tensor && ort->TensorTypeAndShape_HasShape(tensor) &&
           succeeded(ort->GetDimensionsCount(tensor, &shape->rank)) && shape->rank <= MAX_RANK &&
           succeeded(ort->GetDimensions(tensor, shape->size, shape->rank));
}

bool is_constant(const OrtValueInfo *info) {
    bool constant;
    return info && succeeded(ort->ValueInfo_IsConstantInitializer(info, &constant)) && constant;
}

value constant_of(const OrtValueInfo *info) {
    const OrtValue *tensor = NULL;
    value constant = {0};
    if (is_constant(info) && succeeded(ort->ValueInfo_GetInitializerValue(info, &tensor)) && tensor)
        succeeded(describe(tensor, &constant));
    return constant.given ? constant : (value){0};
}

const OrtNode *producer_of(const OrtValueInfo *info) {
    const OrtNode *node = NULL;
    bool outer;
    if (info && succeeded(ort->ValueInfo_IsFromOuterScope(info, &outer)) && !outer)
        succeeded(ort->ValueInfo_GetValueProducer(info, &node, NULL));
    return node;
}

bool is_used(const OrtValueInfo *info) {
    size_t count;
    bool is_output;
    return info && ((succeeded(ort->ValueInfo_IsGraphOutput(info, &is_output)) && is_output) ||
                    (succeeded(ort->ValueInfo_GetValueNumConsumers(info, &count)) && count));
}

size_t uses_of(const OrtValueInfo *info, const OrtNode *nodes[MAX_USES]) {
    int64_t indices[MAX_USES];
    size_t count;
    bool is_output;
    return info && succeeded(ort->ValueInfo_IsGraphOutput(info, &is_output)) && !is_output &&
                   succeeded(ort->ValueInfo_GetValueNumConsumers(info, &count)) &&
                   count <= MAX_USES &&
                   succeeded(ort->ValueInfo_GetValueConsumers(info, nodes, indices, count))
               ? count
               : 0;
}

const OrtNode *only_use_of(const OrtValueInfo *info) {
    const OrtNode *nodes[MAX_USES];
    return uses_of(info, nodes) == 1 ? nodes[0] : NULL;
}
