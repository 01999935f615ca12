/* Writes the nodes that a kernel stands for as a serialised ONNX model.
 *
 * Protobuf merges a message that is given twice, so a model can be written piece by piece. Its
 * inputs and outputs are named after their places among the kernel's. */
#ifndef PLUGIN_MODEL_PROTO_H
#define PLUGIN_MODEL_PROTO_H

#include "common/values.h"

/* Starts from all zeros. Its owner frees `data`. */
typedef struct proto {
    char *data;
    size_t size;
    bool failed;      /* to get memory, or to read the node */
    uint64_t outputs; /* of a model: a bit for each that it has */
} proto;

typedef struct port_name {
    char text[24];
} port_name;

port_name input_name(size_t index);
port_name output_name(size_t index);

/* The node of a kernel. It has no attributes but those in the list, which NULL ends. */
void put_kernel_node(proto *model, const OrtKernelInfo *info, const char *const *attributes);

/* The standard nodes of a graph that `fused`, with its one output, has replaced. */
void put_fused_nodes(proto *model, const OrtNode *const *nodes, size_t count, const OrtNode *fused);

void put_graph_input(proto *model, size_t index, ONNXTensorElementDataType type);
void put_proto(proto *model, const proto *other);

#endif
