/* The kernel that runs in place of a pattern's nodes. */
#ifndef PLUGIN_FUSED_KERNEL_H
#define PLUGIN_FUSED_KERNEL_H

#include "fusion/pattern.h"
#include "provider/report.h"

/* `graph` has the nodes that `fused` stands for. The result does not refer to `p`. */
OrtStatus *compile_pattern(const pattern *p, const OrtGraph *graph, const OrtNode *fused, report *r,
                           OrtNodeComputeInfo **result);
void free_compiled(OrtNodeComputeInfo *compiled);

#endif
