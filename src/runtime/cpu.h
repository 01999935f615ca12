/* What the CPU and the operating system allow. */
#ifndef BA_RUNTIME_CPU_H
#define BA_RUNTIME_CPU_H

#include "core/base.h"

/* A set of the bits below. */
typedef uint32_t ba_features;

enum {
    BA_CPU_AVX2 = 1 << 0,   /* with FMA and F16C */
    BA_CPU_AVX512 = 1 << 1, /* F, DQ, BW and VL */
    BA_CPU_AVX512_BF16 = 1 << 2,
    BA_CPU_FAST_DPBF16 = 1 << 3, /* VDPBF16PS beats FMA; on Intel it has half FMA's rate */
    BA_CPU_AMX_BF16 = 1 << 4,    /* it also needs ba_cpu_request_amx */
    BA_CPU_NEON = 1 << 5,
    BA_CPU_NEON_BF16 = 1 << 6,
    BA_CPU_FAST_MADDWD = 1 << 7, /* VPMADDWD has FMA's rate; before Zen 3, AMD's has half of it */
    BA_CPU_AVX_VNNI = 1 << 8,
    BA_CPU_AVX512_VNNI = 1 << 9,
    BA_CPU_NEON_DOT = 1 << 10
};

/* It is slow under a hypervisor: ask once. */
ba_features ba_cpu_detect(void);

/* Asks for the use of AMX tiles, for the whole process. */
bool ba_cpu_request_amx(void);

#endif
