/* Questions about a graph's nodes and values. Each takes NULL, and has an answer for what is absent
 * or unknown, so that a pattern can be matched without a status at every step. */
#ifndef PLUGIN_GRAPH_H
#define PLUGIN_GRAPH_H

#include "common/view.h"

enum { MAX_NODE_VALUES = 40 };

const char *name_of(const OrtNode *node);
const char *type_of(const OrtNode *node);
const char *domain_of(const OrtNode *node);

/* Whether it is this operator of the standard. */
bool is_op(const OrtNode *node, const char *type);

const OrtValueInfo *input_of(const OrtNode *node, size_t index);
const OrtValueInfo *output_of(const OrtNode *node, size_t index);

/* The place of the input with this name, or MAX_NODE_VALUES. */
size_t input_index(const OrtNode *node, const char *name);

int64_t node_int(const OrtNode *node, const char *name, int64_t fallback);

/* Reads an attribute of at most `size` bytes, and returns how many it has, or 0. */
size_t node_attribute(const OrtNode *node, const char *name, OrtOpAttrType type, void *to,
                      size_t size);

const char *value_name(const OrtValueInfo *info);
ONNXTensorElementDataType value_type(const OrtValueInfo *info);
bool has_kernel_type(const OrtValueInfo *info); /* f32, f16 or bf16 */

/* False if even the rank is unknown. An unknown size is negative. */
bool declared_shape(const OrtValueInfo *info, dims *shape);

bool is_constant(const OrtValueInfo *info);

/* Absent unless it is a constant. */
value constant_of(const OrtValueInfo *info);

/* Only within the value's own graph. */
const OrtNode *producer_of(const OrtValueInfo *info);

/* By a node, or as the graph's output. */
bool is_used(const OrtValueInfo *info);

/* Lists the value's uses and returns their number, or 0 if it has more or is the graph's output. */
enum { MAX_USES = 8 };
size_t uses_of(const OrtValueInfo *info, const OrtNode *nodes[MAX_USES]);
const OrtNode *only_use_of(const OrtValueInfo *info);

#endif
