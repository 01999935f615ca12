/* What the library needs from the operating system. os_posix.c and os_windows.c each supply it. */
#ifndef BA_RUNTIME_OS_H
#define BA_RUNTIME_OS_H

#include "core/base.h"

#ifdef _WIN32
/* An INIT_ONCE, an SRWLOCK and a CONDITION_VARIABLE, without windows.h and its macros. */
typedef void *ba_once, *ba_lock, *ba_condition;
#define BA_ONCE_INIT NULL
#define BA_LOCK_INIT NULL
#define BA_CONDITION_INIT NULL
#else
#include <pthread.h>
typedef pthread_once_t ba_once;
typedef pthread_mutex_t ba_lock;
typedef pthread_cond_t ba_condition;
#define BA_ONCE_INIT PTHREAD_ONCE_INIT
#define BA_LOCK_INIT PTHREAD_MUTEX_INITIALIZER
#define BA_CONDITION_INIT PTHREAD_COND_INITIALIZER
#endif

void ba_call_once(ba_once *once, void (*function)(void));

void ba_acquire(ba_lock *lock);
void ba_release(ba_lock *lock);
void ba_sleep_on(ba_condition *condition, ba_lock *lock);
void ba_wake_all(ba_condition *condition);
void ba_yield(void);

/* Keeps the library that holds this code loaded for good. */
void ba_pin_library(void);

typedef struct ba_thread {
    void (*run)(struct ba_thread *self);
} ba_thread;

/* Starts a thread that is never joined and takes none of the host's signals, or returns false. From
 * then on the library cannot be unloaded. */
bool ba_start_thread(ba_thread *thread);

/* Whether so many more threads could run at once. A stack size of 0 is the default. */
bool ba_can_start_threads(int count, size_t stack_size);

/* Has `function` called in each child that the process forks, where there is such a thing. */
void ba_after_fork(void (*function)(void));

/* The CPUs on which the calling thread may run. */
int ba_allowed_cpus(void);

#endif
