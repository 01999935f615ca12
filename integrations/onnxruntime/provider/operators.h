/* The operators that have a kernel here, and which of their nodes it takes. */
#ifndef PLUGIN_OPERATORS_H
#define PLUGIN_OPERATORS_H

#include "provider/report.h"

OrtStatus *add_kernels(OrtKernelRegistry *registry, report *r);

/* For a node of one of those operators. It is taken only if all that it holds is understood. */
bool takes_node(const OrtNode *node, reason *why);

#endif
