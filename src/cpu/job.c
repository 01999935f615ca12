#include "cpu/job.h"

void ba_take_worker_memory(ba_job *job, ba_arena *arena, int32_t threads, ba_arena one) {
    job->threads = threads;
    job->worker_bytes = one.used;
    job->worker_memory = ba_take(arena, threads, one.used);
}

void ba_open_job(ba_job *job, int64_t tasks, int32_t workers) {
    atomic_init(&job->next_task, 0);
    atomic_init(&job->stopped, false);
    job->end_task = tasks;
    job->workers = (int32_t)ba_min(workers, tasks);
}

bool ba_work_on_job(ba_job *job, int32_t thread) {
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    job->work(
        job, (ba_arena){job->worker_memory + (size_t)thread * job->worker_bytes, 0},
        (ba_interrupt){&job->stopped, thread == 0 ? job->should_stop : NULL, job->user, mode});
    ba_swap_float_mode(mode);
    return !job->stopped;
}

static void work_as(void *job, int32_t thread) { ba_work_on_job(job, thread); }

bool ba_run_job(ba_job *job, const ba_threads *threads) {
    ba_parallel_for(threads, job->workers, work_as, job);
    return !job->stopped;
}
