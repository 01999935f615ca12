/* A CPU with every feature, in place of src/runtime/cpu.c. */
#include "runtime/cpu.h"

#include <stdlib.h>

ba_features ba_cpu_detect(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) _Exit(SKIPPED);
    return UINT32_MAX;
}
