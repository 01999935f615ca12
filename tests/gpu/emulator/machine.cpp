/* The emulator's scheduler, with one fiber for each lane. machine.h says what it models. */
#include "machine.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {

fault_injection left_out;

namespace {

constexpr int MAX_THREADS = 4 * WARP, REGION_BYTES = 128 << 10, POISON = 0xff;

enum state { READY, IN_WARP, AT_BARRIER, DONE };

struct copy {
    char *to;
    char bytes[16];
};

struct lane {
    /* For __builtin_setjmp, because swapcontext makes a system call at each switch. */
    void *context[5];
    state at;
    void (*instruction)(void *const *);
    int barriers, waits;
    std::vector<copy> copies;
};

lane lanes[MAX_THREADS];
void *calls[MAX_THREADS], *scheduler[5];
int current, launches;
int next_lanes[WARP], turns; /* the lanes that have yet to run, the last one first */
int64_t thread_block;
bool vote, vote_result;
char *shared, *shared_end;
const std::function<void()> *body;

void require(bool rule, const char *fault) {
    if (rule) return;
    (void)fprintf(stderr, "GPU fault in thread block %ld, thread %d: %s\n", (long)thread_block,
                  current, fault);
    abort();
}

/* Other fibers run during these calls, so the compiler must assume nothing about them. */
#ifdef __clang__
#define OPAQUE __attribute__((noinline, optnone))
#else
#define OPAQUE __attribute__((noipa))
#endif

OPAQUE void jump(void **to) { __builtin_longjmp(to, 1); }

OPAQUE void switch_fiber(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

/* Runs the next lane that has a turn, or after the last one, the scheduler. */
void pass_on(void **from) {
    switch_fiber(from, turns ? lanes[current = next_lanes[--turns]].context : scheduler);
}

void pause_as(state at) {
    lanes[current].at = at;
    pass_on(lanes[current].context);
}

void fiber_main() {
    for (;;) {
        pause_as(DONE);
        (*body)();
        require(lanes[current].copies.empty(), "a thread ended with a copy in flight");
    }
}

char *with_guard_after(size_t bytes) {
    char *memory =
        (char *)mmap(nullptr, bytes + REGION_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED && !mprotect(memory, bytes, PROT_READ | PROT_WRITE), "no memory");
    return memory;
}

OPAQUE void start_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {with_guard_after(REGION_BYTES), 0, REGION_BYTES};
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

/* The order in which to run things: forwards, backwards or shuffled, changing with each launch. */
template <class Index> std::vector<Index> order_of(Index count) {
    static std::mt19937 random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp): tests are seeded
    std::vector<Index> order((size_t)count);
    std::iota(order.begin(), order.end(), 0);
    if (launches % 3 == 1) std::reverse(order.begin(), order.end());
    if (launches % 3 == 2) std::shuffle(order.begin(), order.end(), random);
    return order;
}

/* Runs a warp until it ends or reaches a barrier. */
void run_warp(int first_lane, const std::vector<int> &order) {
    for (;;) {
        for (auto n = order.rbegin(); n != order.rend(); ++n)
            if (lanes[first_lane + *n].at == READY) next_lanes[turns++] = first_lane + *n;
        if (turns) pass_on(scheduler);
        const lane *own = lanes + first_lane;
        if (std::none_of(own, own + WARP, [](const lane &l) { return l.at == IN_WARP; })) return;
        for (int n = first_lane; n < first_lane + WARP; n++) {
            require(lanes[n].at == IN_WARP && lanes[n].instruction == own->instruction,
                    "the lanes of a warp diverge at a warp-wide instruction");
            lanes[n].at = READY;
        }
        own->instruction(calls + first_lane);
    }
}

void run_thread_block(int threads) {
    memset(shared, POISON, (size_t)(shared_end - shared));
    for (int n = 0; n < threads; n++) {
        lanes[n].at = READY;
        lanes[n].barriers = lanes[n].waits = 0;
    }
    for (const std::vector<int> order = order_of(WARP);;) {
        for (const int warp : order_of(threads / WARP))
            run_warp(warp * WARP, order);
        const auto done =
            std::count_if(lanes, lanes + threads, [](const lane &l) { return l.at == DONE; });
        if (done == threads) return;
        require(!done, "some threads ended while others wait at a barrier");
        for (int n = 0; n < threads; n++)
            lanes[n].at = READY;
        vote_result = vote;
        vote = false;
    }
}

} // namespace

void launch(int64_t grid_size, int threads, int shared_bytes, const std::function<void()> &kernel) {
    require(threads <= MAX_THREADS && threads % WARP == 0 && shared_bytes <= MAX_SHARED,
            "a thread block is too large");
    if (!shared_end) {
        shared_end = with_guard_after(REGION_BYTES) + REGION_BYTES;
        for (current = 0; current < MAX_THREADS; current++)
            start_fiber();
    }
    shared = shared_end - (ptrdiff_t)(shared_bytes + 15) / 16 * 16;
    body = &kernel;
    for (const int64_t index : order_of(grid_size)) {
        thread_block = index;
        run_thread_block(threads);
    }
    launches++;
}

int thread_index() { return current; }
int64_t thread_block_index() { return thread_block; }
char *shared_memory() { return shared; }

void require_shared_vec8(const char *at) {
    require(at >= shared && at + 16 <= shared_end, "an address is outside shared memory");
    require((uintptr_t)at % 16 == 0, "an address in shared memory is not aligned");
}

bool barrier_or(bool x) {
    if (lanes[current].barriers++ == left_out.barrier) return x;
    vote |= x;
    pause_as(AT_BARRIER);
    return vote_result;
}

void across_warp(void *call, void (*instruction)(void *const *)) {
    calls[current] = call;
    lanes[current].instruction = instruction;
    pause_as(IN_WARP);
}

void copy_async(char *to, const char *from, bool valid) {
    require_shared_vec8(to);
    require((uintptr_t)from % 16 == 0, "the source of a copy is not aligned");
    copy &pending = lanes[current].copies.emplace_back(copy{to, {}});
    if (valid) memcpy(pending.bytes, from, sizeof pending.bytes);
    memset(to, POISON, sizeof pending.bytes);
}

void wait_for_copies() {
    if (lanes[current].waits++ == left_out.wait) return;
    for (const copy &pending : lanes[current].copies)
        memcpy(pending.to, pending.bytes, sizeof pending.bytes);
    lanes[current].copies.clear();
}

} // namespace emulator
