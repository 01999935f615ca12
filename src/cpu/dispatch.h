#ifndef BA_CPU_DISPATCH_H
#define BA_CPU_DISPATCH_H

#include "cpu/kernels/backward_kernel.h"

/* A sequence runs on `decode` if its rows fit one of that kernel's tiles. */
typedef struct ba_kernels {
    const ba_kernel *prefill, *decode;
    const ba_backward_kernel *backward;
    const ba_converter *convert;
} ba_kernels;

ba_kernels ba_choose_kernels(int max_isa, int32_t compute);

#endif
