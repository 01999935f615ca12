/* The indexer on the CPU. */
#ifndef BA_CPU_INDEXER_H
#define BA_CPU_INDEXER_H

#include "core/indexer.h"
#include "cpu/job.h"
#include "runtime/cpu.h"

/* Reads only the problem's sizes. */
size_t ba_indexer_workspace(const ba_indexer *p, ba_features allowed, int32_t threads);

/* `problem` is a ba_indexer, of which the plan keeps a copy. */
ba_job *ba_plan_indexer(const void *problem, ba_features allowed, int32_t threads, void *workspace);

#endif
