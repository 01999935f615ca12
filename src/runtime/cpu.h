/* What the CPU and the operating system allow. */
#ifndef BA_RUNTIME_CPU_H
#define BA_RUNTIME_CPU_H

#include "core/base.h"

/* The highest BANDATTN_ISA_* of this CPU. It is slow under a hypervisor: ask once. */
int ba_cpu_detect(void);

/* Whether its vectors have a bf16 product that beats widening to f32. */
bool ba_cpu_has_fast_bf16(void);

/* Asks for the use of AMX tiles, for the whole process. */
bool ba_cpu_request_amx(void);

#endif
