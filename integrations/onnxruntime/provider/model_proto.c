#include "provider/model_proto.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/graph.h"

/* Field numbers and attribute types of onnx.proto. */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8 };
enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_TYPE = 4, NODE_ATTRIBUTE = 5, NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_FLOAT, ATTRIBUTE_INT, ATTRIBUTE_STRING };
enum { ATTRIBUTE_INTS = 8, ATTRIBUTE_TYPE = 20 };
enum { IS_FLOAT = 1, IS_INT = 2, IS_STRING = 3, IS_INTS = 7 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TENSOR_ELEMENT = 1 };

enum { IR_VERSION = 10, OLDEST_OPSET = 7, MAX_TEXT = 64, MAX_INTS = 64 };

/* ---- Protobuf ---- */

enum { VARINT = 0, DELIMITED = 2, FIXED32 = 5 };

static void put_bytes(proto *p, const void *bytes, size_t size) {
    char *longer = realloc(p->data, p->size + size + 1);
    p->failed |= !longer;
    if (!longer) return;
    if (size) memcpy(longer + p->size, bytes, size);
    p->data = longer;
    p->size += size;
}

static void put_varint(proto *p, uint64_t number) {
    uint8_t bytes[10];
    size_t size = 0;
    for (; number >= 128; number >>= 7)
        bytes[size++] = (uint8_t)(number | 128);
    bytes[size++] = (uint8_t)number;
    put_bytes(p, bytes, size);
}

static void put_int(proto *p, unsigned field, int64_t number) {
    put_varint(p, field << 3 | VARINT);
    put_varint(p, (uint64_t)number);
}

static void put_float(proto *p, unsigned field, float number) {
    put_varint(p, field << 3 | FIXED32);
    put_bytes(p, &number, sizeof number);
}

static void put_string(proto *p, unsigned field, const char *text) {
    put_varint(p, field << 3 | DELIMITED);
    put_varint(p, strlen(text));
    put_bytes(p, text, strlen(text));
}

void put_proto(proto *model, const proto *other) {
    put_bytes(model, other->data, other->size);
    model->failed |= other->failed;
}

/* Frees the inner message. */
static void put_message(proto *p, unsigned field, proto inner) {
    put_varint(p, field << 3 | DELIMITED);
    put_varint(p, inner.size);
    put_proto(p, &inner);
    free(inner.data);
}

/* ---- Parts of a model ---- */

static port_name numbered(const char *prefix, size_t index) {
    port_name name;
    (void)snprintf(name.text, sizeof name.text, "%s%zu", prefix, index);
    return name;
}

port_name input_name(size_t index) { return numbered("i", index); }
port_name output_name(size_t index) { return numbered("o", index); }

static void put_in_graph(proto *model, unsigned field, proto part) {
    proto graph = {0};
    put_message(&graph, field, part);
    put_message(model, MODEL_GRAPH, graph);
}

static void put_opset(proto *model, const char *domain, int version) {
    proto opset = {0};
    put_string(&opset, OPSET_DOMAIN, domain);
    put_int(&opset, OPSET_VERSION, version);
    put_message(model, MODEL_OPSET, opset);
    put_int(model, MODEL_IR_VERSION, IR_VERSION);
}

void put_graph_input(proto *model, size_t index, ONNXTensorElementDataType type) {
    proto input = {0}, kind = {0}, tensor = {0};
    put_int(&tensor, TENSOR_ELEMENT, type);
    put_message(&kind, TYPE_TENSOR, tensor);
    put_string(&input, VALUE_NAME, input_name(index).text);
    put_message(&input, VALUE_TYPE, kind);
    put_in_graph(model, GRAPH_INPUT, input);
}

/* The runtime infers its type. */
static void put_graph_output(proto *model, size_t index) {
    proto output = {0};
    put_string(&output, VALUE_NAME, output_name(index).text);
    put_in_graph(model, GRAPH_OUTPUT, output);
    model->outputs |= (uint64_t)1 << index;
}

typedef struct attribute {
    const char *name;
    int type; /* 0 if it could not be read */
    float number;
    char text[MAX_TEXT];
    int64_t ints[MAX_INTS];
    size_t count;
} attribute;

static void put_attribute(proto *node, const attribute *a) {
    proto p = {0};
    put_string(&p, ATTRIBUTE_NAME, a->name);
    put_int(&p, ATTRIBUTE_TYPE, a->type);
    if (a->type == IS_FLOAT) put_float(&p, ATTRIBUTE_FLOAT, a->number);
    if (a->type == IS_STRING) put_string(&p, ATTRIBUTE_STRING, a->text);
    if (a->type == IS_INT) put_int(&p, ATTRIBUTE_INT, a->ints[0]);
    for (size_t n = 0; a->type == IS_INTS && n < a->count; n++)
        put_int(&p, ATTRIBUTE_INTS, a->ints[n]);
    put_message(node, NODE_ATTRIBUTE, p);
}

/* ---- The node of a kernel ---- */

static attribute kernel_attribute(const OrtKernelInfo *info, const char *name) {
    attribute a = {name, .count = MAX_INTS};
    size_t size = sizeof a.text;
    if (succeeded(ort->KernelInfoGetAttribute_int64(info, name, a.ints)))
        a.type = IS_INT;
    else if (succeeded(ort->KernelInfoGetAttribute_float(info, name, &a.number)))
        a.type = IS_FLOAT;
    else if (succeeded(ort->KernelInfoGetAttribute_string(info, name, a.text, &size)))
        a.type = IS_STRING;
    else if (succeeded(ort->KernelInfoGetAttributeArray_int64(info, name, a.ints, &a.count)))
        a.type = IS_INTS;
    return a;
}

static OrtStatus *describe_kernel_node(proto *model, proto *node, const OrtKernelInfo *info) {
    char type[MAX_TEXT], domain[MAX_TEXT];
    size_t inputs, outputs;
    int opset;
    TRY(ort->KernelInfo_GetOperatorType(info, type, &(size_t){sizeof type}));
    TRY(ort->KernelInfo_GetOperatorDomain(info, domain, &(size_t){sizeof domain}));
    TRY(ort->KernelInfo_GetOperatorSinceVersion(info, &opset));
    TRY(ort->KernelInfo_GetInputCount(info, &inputs));
    TRY(ort->KernelInfo_GetOutputCount(info, &outputs));
    put_opset(model, domain, opset);
    put_string(node, NODE_TYPE, type);
    put_string(node, NODE_DOMAIN, domain);
    for (size_t n = 0; n < inputs; n++)
        put_string(node, NODE_INPUT, has_input(info, n) ? input_name(n).text : "");
    for (size_t n = 0; n < outputs; n++) {
        put_string(node, NODE_OUTPUT, has_output(info, n) ? output_name(n).text : "");
        if (has_output(info, n)) put_graph_output(model, n);
    }
    return NULL;
}

void put_kernel_node(proto *model, const OrtKernelInfo *info, const char *const *attributes) {
    proto node = {0};
    if (!succeeded(describe_kernel_node(model, &node, info))) node.failed = true;
    for (; *attributes; attributes++) {
        const attribute a = kernel_attribute(info, *attributes);
        if (a.type) put_attribute(&node, &a);
    }
    put_in_graph(model, GRAPH_NODE, node);
}

/* ---- Fused nodes ---- */

/* These have no attributes but integers, and a Cast's mode for types that are not taken. */
static void put_int_attributes(proto *p, const OrtNode *node) {
    const OrtOpAttr *attributes[MAX_NODE_VALUES] = {0};
    p->failed |= !succeeded(ort->Node_GetAttributes(node, attributes, COUNT(attributes)));
    for (size_t n = 0; n < COUNT(attributes) && attributes[n]; n++) {
        attribute a = {.name = ""};
        succeeded(ort->OpAttr_GetName(attributes[n], &a.name));
        if (node_attribute(node, a.name, ORT_OP_ATTR_INT, a.ints, sizeof a.ints))
            a.type = IS_INT;
        else if ((a.count = node_attribute(node, a.name, ORT_OP_ATTR_INTS, a.ints, sizeof a.ints) /
                            sizeof *a.ints))
            a.type = IS_INTS;
        if (a.type) put_attribute(p, &a);
    }
}

static port_name name_in_model(const OrtValueInfo *x, const OrtNode *const *nodes, size_t count,
                               const OrtNode *fused) {
    const char *name = value_name(x);
    if (!strcmp(name, value_name(output_of(fused, 0)))) return output_name(0);
    for (size_t n = 0; n < count; n++)
        if (!strcmp(name, value_name(output_of(nodes[n], 0)))) return numbered("t", n);
    return input_name(input_index(fused, name));
}

void put_fused_nodes(proto *model, const OrtNode *const *nodes, size_t count,
                     const OrtNode *fused) {
    int opset = OLDEST_OPSET;
    for (size_t n = 0; n < count; n++) {
        proto node = {0};
        int since = 0;
        node.failed = !succeeded(ort->Node_GetSinceVersion(nodes[n], &since));
        opset = since > opset ? since : opset;
        put_string(&node, NODE_TYPE, type_of(nodes[n]));
        for (size_t i = 0; input_of(nodes[n], i); i++)
            put_string(&node, NODE_INPUT,
                       name_in_model(input_of(nodes[n], i), nodes, count, fused).text);
        put_string(&node, NODE_OUTPUT,
                   name_in_model(output_of(nodes[n], 0), nodes, count, fused).text);
        put_int_attributes(&node, nodes[n]);
        put_in_graph(model, GRAPH_NODE, node);
    }
    put_opset(model, "", opset);
    put_graph_output(model, 0);
}
