#include "runtime/openmp.h"

#if defined(_OPENMP) || defined(BA_BORROWS_OPENMP)

#include <ctype.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/os.h"
#include "runtime/process.h"

/* After a fork, libgomp waits for ever on threads that the child does not have. The host may have
 * started them without us, and may even have forked before it loaded us. */
static bool forked;
static void note_fork(void) { forked = true; }
__attribute__((constructor)) static void watch_forks(void) {
    forked = ba_is_forked();
    ba_after_fork(note_fork);
}

typedef struct job {
    bandattn_task task;
    void *data;
    int32_t count;
} job;

#ifdef _OPENMP

#include <omp.h>

static bool has_runtime(void) { return true; }

/* The runtime's own default is every CPU, whatever the container's quota. */
int ba_openmp_threads(void) {
    const int count = omp_get_max_threads();
    return count == omp_get_num_procs() ? 0 : count;
}

static void run_team(job *j, int32_t size) {
#pragma omp parallel for num_threads(size) schedule(static, 1)
    for (int32_t i = 0; i < j->count; i++)
        j->task(j->data, i);
}

#else

#include <dlfcn.h>

/* GCC's interface, which the runtimes of LLVM and Intel have too. */
static struct {
    void (*parallel)(void (*function)(void *), void *data, unsigned threads, unsigned flags);
    int (*max_threads)(void), (*thread_num)(void), (*num_threads)(void);
} omp;
static _Atomic bool found;

static void find_functions(void) {
    *(void **)&omp.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&omp.max_threads = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    *(void **)&omp.thread_num = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    *(void **)&omp.num_threads = dlsym(RTLD_DEFAULT, "omp_get_num_threads");
    found = omp.parallel && omp.max_threads && omp.thread_num && omp.num_threads;
}

/* The host may load its runtime at any time, so this looks until it has found one. */
static bool has_runtime(void) {
    static ba_once once = BA_ONCE_INIT;
    if (!found && dlsym(RTLD_DEFAULT, "GOMP_parallel")) ba_call_once(&once, find_functions);
    return found;
}

int ba_openmp_threads(void) { return has_runtime() ? omp.max_threads() : 0; }

static void run_share(void *data) {
    const job *j = data;
    for (int32_t i = omp.thread_num(); i < j->count; i += omp.num_threads())
        j->task(j->data, i);
}

static void run_team(job *j, int32_t size) { omp.parallel(run_share, j, (unsigned)size, 0); }

#endif

bool ba_has_openmp(void) { return !forked && has_runtime(); }

/* The stack of an OpenMP thread in bytes, or 0 for the system's default. The variable's unit is
 * KiB unless a letter names another. */
static size_t stack_size(void) {
    const char *text = getenv("OMP_STACKSIZE"), *units = "bkmg";
    if (!text) text = getenv("GOMP_STACKSIZE");
    if (!text) return 0;
    char *rest;
    const size_t count = strtoull(text, &rest, 10);
    rest += strspn(rest, " \t");
    const char *unit = strchr(units, *rest ? tolower((unsigned char)*rest) : 'k');
    return unit ? count << 10 * (unit - units) : 0;
}

/* libgomp ends the process if it cannot start a thread. So each caller, which has a team of its own
 * there, first tries whether the threads that it adds can be had. A smaller team ends the threads
 * that it leaves out, and those must then be tried again. */
static bool team_can_start(int32_t size) {
    static _Thread_local int32_t running = 1, refused = INT32_MAX;
    if (size >= refused) return false;
    const bool can = size <= running || ba_can_start_threads(size - running, stack_size());
    *(can ? &running : &refused) = size;
    return can;
}

bool ba_run_on_openmp(int32_t count, bandattn_task task, void *data, int32_t size) {
    if (!ba_has_openmp() || !team_can_start(size)) return false;
    run_team(&(job){task, data, count}, size);
    return true;
}

#else

bool ba_has_openmp(void) { return false; }
int ba_openmp_threads(void) { return 0; }

bool ba_run_on_openmp(int32_t count, bandattn_task task, void *data, int32_t size) {
    (void)count, (void)task, (void)data, (void)size;
    return false;
}

#endif
