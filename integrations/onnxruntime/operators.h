/* The operators that have a kernel here, and which of their nodes it takes. */
#ifndef PLUGIN_OPERATORS_H
#define PLUGIN_OPERATORS_H

#include "borrowed_gemm.h"
#include "report.h"

/* What the kernels of one session have in common. */
typedef struct kernel_services {
    borrowed_gemm gemm;
    report report;
} kernel_services;

OrtStatus *add_kernels(OrtKernelRegistry *registry, kernel_services *services);

/* For a node of one of those operators. It is taken only if all that it holds is understood. */
bool takes_node(const OrtNode *node, borrowed_gemm *gemm, reason *why);

#endif
