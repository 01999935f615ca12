#include "common/run.h"

#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_HEADER = 64, TASK_BYTES = 1 << 17, ROLL_CALL_NS = 300000 };

OrtMemoryInfo *cpu_memory;

/* The runtime does not tell the size of its pool. Workers take their tasks from one counter, so
 * asking for more workers than it has threads is harmless: the late ones find nothing to do. */
static int32_t workers;

OrtStatus *prepare_runs(void) {
    if (cpu_memory) return NULL; /* it may be registered under several names */
    workers = (int32_t)sysconf(_SC_NPROCESSORS_ONLN);
    return ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu_memory);
}

OrtStatus *allocate(node_run *run, int64_t count, size_t size, void *pointer) {
    if (!run->allocator)
        TRY(ort->KernelContext_GetAllocator(run->context, cpu_memory, &run->allocator));
    size_t bytes;
    void *block;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX) return out_of_memory();
    TRY(ort->AllocatorAlloc(run->allocator, BLOCK_HEADER + bytes, &block));
    if (!block) return out_of_memory();
    *(void **)block = run->newest_block;
    run->newest_block = block;
    const char *memory = (char *)block + BLOCK_HEADER;
    memcpy(pointer, &memory, sizeof memory);
    return NULL;
}

void free_since(node_run *run, const void *mark) {
    while (run->newest_block != mark) {
        void *block = run->newest_block;
        run->newest_block = *(void **)block;
        run->allocator->Free(run->allocator, block);
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

typedef struct roll_call {
    int64_t end;
    _Atomic int answers;
} roll_call;

/* A thread that answers stays until the end, so it answers only once. */
static void answer(void *data, size_t index) {
    (void)index;
    roll_call *r = data;
    if (nanoseconds() >= r->end) return;
    atomic_fetch_add(&r->answers, 1);
    for (int64_t left; (left = r->end - nanoseconds()) > 0;)
        nanosleep(&(struct timespec){.tv_nsec = left}, NULL);
}

OrtStatus *count_threads(const node_run *run, int *count) {
    roll_call r = {nanoseconds() + ROLL_CALL_NS, 0};
    TRY(ort->KernelContext_ParallelFor(run->context, answer, (size_t)workers, 0, &r));
    *count = r.answers ? r.answers : 1;
    return NULL;
}

OrtStatus *checked(node_run *run, bandattn_status status) {
    OrtStatus *pool_status = run->pool_status;
    run->pool_status = NULL;
    if (pool_status) return pool_status;
    if (status == BANDATTN_NO_MEMORY) return out_of_memory();
    return status == BANDATTN_OK ? NULL : invalid("%s", run->error.message);
}

typedef struct library_job {
    bandattn_task task;
    void *data;
} library_job;

static void run_library_task(void *data, size_t index) {
    const library_job *job = data;
    job->task(job->data, (int32_t)index);
}

static void parallel_for(void *user, int32_t count, bandattn_task task, void *data) {
    node_run *run = user;
    if (!run->pool_status)
        run->pool_status = ort->KernelContext_ParallelFor(
            run->context, run_library_task, (size_t)count, 0, &(library_job){task, data});
}

OrtStatus *run_node(OrtKernelContext *context, node_function *function, const void *kernel) {
    node_run run = {.context = context};
    bandattn_info defaults = BANDATTN_INFO_INIT;
    TRY(checked(&run, bandattn_get_info(NULL, &defaults, &run.error)));
    const bandattn_options options = {sizeof options, workers, defaults.isa,
                                      .parallel_for = parallel_for, .user = &run};
    TRY(checked(&run, bandattn_context_create(&options, &run.library, &run.error)));
    OrtStatus *status = function(&run, kernel);
    bandattn_context_destroy(run.library);
    free_since(&run, NULL);
    if (run.allocator) ort->ReleaseAllocator(run.allocator);
    return status;
}

typedef struct row_job {
    row_function *function;
    const void *job;
    int64_t rows, task_rows;
} row_job;

static void run_row_task(void *data, size_t index) {
    const row_job *j = data;
    const int64_t begin = (int64_t)index * j->task_rows, end = begin + j->task_rows;
    j->function(j->job, begin, end < j->rows ? end : j->rows);
}

OrtStatus *for_rows(const node_run *run, int64_t rows, int64_t row_bytes, row_function *function,
                    const void *job) {
    if (!rows || !row_bytes) return NULL;
    row_job j = {function, job, rows, TASK_BYTES / row_bytes + 1};
    const size_t tasks = (size_t)((rows - 1) / j.task_rows + 1);
    return ort->KernelContext_ParallelFor(run->context, run_row_task, tasks, 0, &j);
}
