#include "runtime/os.h"

#include <windows.h>

_Static_assert(sizeof(ba_once) == sizeof(INIT_ONCE) && sizeof(ba_lock) == sizeof(SRWLOCK) &&
                   sizeof(ba_condition) == sizeof(CONDITION_VARIABLE),
               "os.h has the wrong sizes");

void ba_call_once(ba_once *once, void (*function)(void)) {
    BOOL is_first = FALSE;
    InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL);
    if (!is_first) return;
    function();
    InitOnceComplete((INIT_ONCE *)once, 0, NULL);
}

void ba_acquire(ba_lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void ba_release(ba_lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }
void ba_wake_all(ba_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

void ba_sleep_on(ba_condition *condition, ba_lock *lock) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)lock, INFINITE, 0);
}

void ba_yield(void) { SwitchToThread(); }
void ba_after_fork(void (*function)(void)) { (void)function; }

static DWORD WINAPI enter_thread(void *data) {
    ba_thread *thread = data;
    thread->run(thread);
    return 0;
}

void ba_pin_library(void) {
    static const WCHAR in_this_module = 0;
    HMODULE module;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       &in_this_module, &module);
}

bool ba_start_thread(ba_thread *thread) {
    ba_pin_library();
    HANDLE handle = CreateThread(NULL, 0, enter_thread, thread, 0, NULL);
    if (handle) CloseHandle(handle);
    return handle != NULL;
}

/* Windows limits threads only by memory. */
bool ba_can_start_threads(int count, size_t stack_size) {
    (void)count, (void)stack_size;
    return true;
}

/* The mask covers one processor group, and is 0 for a process that has threads in several. */
int ba_allowed_cpus(void) {
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    return allowed ? __builtin_popcountll(allowed)
                   : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
