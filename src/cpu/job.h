/* What the plans of all operators share: a count of tasks, and the workers that take them. Each
 * operator's plan begins with this, and lies in the call's workspace. */
#ifndef BA_CPU_JOB_H
#define BA_CPU_JOB_H

#include "cpu/interrupt.h"
#include "runtime/arena.h"
#include "runtime/threads.h"

typedef struct bandattn_plan {
    _Atomic int64_t next_task;
    char own_cache_line[BA_LINE - sizeof(int64_t)];
    int64_t end_task;
    int32_t threads, workers; /* that may take part, and that are worth waking */
    _Atomic bool stopped;
    int32_t (*should_stop)(void *user);
    void *user;
    char *worker_memory;
    size_t worker_bytes;
    /* Takes tasks until none is left. It runs in the kernels' floating-point mode. */
    void (*work)(struct bandattn_plan *job, ba_arena own_memory, ba_interrupt interrupt);
} ba_job;

/* In multiply-adds, some microseconds: less is not worth a task, or waking a thread. */
enum { BA_MIN_COST = 256 * 1024 };

static inline int32_t ba_workers_for(double cost, int32_t threads) {
    return (int32_t)fmin(fmax(cost / (double)BA_MIN_COST, 1), threads);
}

/* Gives each of the threads as much memory as `one` has measured. */
void ba_take_worker_memory(ba_job *job, ba_arena *arena, int32_t threads, ba_arena one);

/* Makes a job ready to run, with at most so many workers. */
void ba_open_job(ba_job *job, int64_t tasks, int32_t workers);

/* Returns -1 if no task is left, or the call was interrupted. */
static inline int64_t ba_take_task(ba_job *job) {
    const int64_t index = job->next_task++;
    return index < job->end_task && !job->stopped ? index : -1;
}

/* Both return false if the call was interrupted. The first works as one thread of the job. */
bool ba_work_on_job(ba_job *job, int32_t thread);
bool ba_run_job(ba_job *job, const ba_threads *threads);

#endif
