#include "runtime/os.h"

#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

void ba_call_once(ba_once *once, void (*function)(void)) { pthread_once(once, function); }
void ba_acquire(ba_lock *lock) { pthread_mutex_lock(lock); }
void ba_release(ba_lock *lock) { pthread_mutex_unlock(lock); }
void ba_wake_all(ba_condition *condition) { pthread_cond_broadcast(condition); }
void ba_sleep_on(ba_condition *condition, ba_lock *lock) { pthread_cond_wait(condition, lock); }
void ba_yield(void) { sched_yield(); }
void ba_after_fork(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

static void *enter_thread(void *data) {
    ba_thread *thread = data;
    thread->run(thread);
    return NULL;
}

static ba_once pinned = BA_ONCE_INIT;

void ba_pin_library(void) {
    Dl_info library;
    if (dladdr(&pinned, &library))
        dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

bool ba_start_thread(ba_thread *thread) {
    ba_call_once(&pinned, ba_pin_library);
    /* A new thread inherits the mask. Faults stay unblocked, for the host's crash handlers. */
    const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t n = 0; n < sizeof faults / sizeof *faults; n++)
        sigdelset(&blocked, faults[n]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t id;
    const bool started = pthread_create(&id, NULL, enter_thread, thread) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(id);
    return started;
}

typedef struct chain {
    int left;
    pthread_attr_t attributes;
} chain;

/* Starts the next thread of a chain, and waits for it. Returns NULL if any could not start. */
static void *extend_chain(void *data) {
    chain *c = data;
    if (!c->left--) return c;
    pthread_t next;
    void *result = NULL;
    if (pthread_create(&next, &c->attributes, extend_chain, c) == 0) pthread_join(next, &result);
    return result;
}

bool ba_can_start_threads(int count, size_t stack_size) {
    chain c = {.left = count};
    if (pthread_attr_init(&c.attributes)) return false;
    if (stack_size) pthread_attr_setstacksize(&c.attributes, stack_size);
    const bool started = extend_chain(&c) != NULL;
    pthread_attr_destroy(&c.attributes);
    return started;
}

int ba_allowed_cpus(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
