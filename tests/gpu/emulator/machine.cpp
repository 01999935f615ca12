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

sabotage left_out;

namespace {

constexpr int MAX_THREADS = 4 * WARP, ROOM = 128 << 10, POISON = 0xff;

enum state { READY, IN_WARP, AT_BARRIER, DONE };

struct copy {
    char *to;
    char bytes[16];
};

struct lane {
    void
        *context[5]; /* for __builtin_setjmp: swapcontext would make a system call at each switch */
    state at;
    void (*instruction)(void *const *);
    int barriers, waits;
    std::vector<copy> copies;
};

lane lanes[MAX_THREADS];
void *calls[MAX_THREADS], *scheduler[5];
int current, launches;
int64_t block;
bool vote, verdict;
char *shared, *shared_end;
const std::function<void()> *body;

void require(bool rule, const char *fault) {
    if (rule) return;
    (void)fprintf(stderr, "GPU fault in block %ld, thread %d: %s\n", (long)block, current, fault);
    abort();
}

/* Other fibers run during these calls, so the compiler must assume nothing about them. */
#ifdef __clang__
#define OPAQUE __attribute__((noinline, optnone))
#else
#define OPAQUE __attribute__((noipa))
#endif

OPAQUE void jump(void **to) { __builtin_longjmp(to, 1); }

OPAQUE void change(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void pause_as(state at) {
    lanes[current].at = at;
    change(lanes[current].context, scheduler);
}

void live() {
    for (;;) {
        pause_as(DONE);
        (*body)();
        require(lanes[current].copies.empty(), "a thread ended with a copy in flight");
    }
}

char *with_guard_after(size_t bytes) {
    char *memory =
        (char *)mmap(nullptr, bytes + ROOM, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED && !mprotect(memory, bytes, PROT_READ | PROT_WRITE), "no memory");
    return memory;
}

OPAQUE void start_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {with_guard_after(ROOM), 0, ROOM};
    context.uc_link = nullptr;
    makecontext(&context, live, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

/* Forwards, backwards or shuffled, in turn. */
template <class Index> std::vector<Index> order_of(Index count) {
    static std::mt19937 random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp): tests are seeded
    std::vector<Index> order((size_t)count);
    std::iota(order.begin(), order.end(), 0);
    if (launches % 3 == 1) std::reverse(order.begin(), order.end());
    if (launches % 3 == 2) std::shuffle(order.begin(), order.end(), random);
    return order;
}

/* Until it ends or meets a barrier. */
void run_warp(int first, const std::vector<int> &order) {
    for (;;) {
        for (const int n : order)
            if (lanes[current = first + n].at == READY) change(scheduler, lanes[current].context);
        const lane *own = lanes + first;
        if (std::none_of(own, own + WARP, [](const lane &l) { return l.at == IN_WARP; })) return;
        for (int n = first; n < first + WARP; n++) {
            require(lanes[n].at == IN_WARP && lanes[n].instruction == own->instruction,
                    "the lanes of a warp diverge at an instruction for all of them");
            lanes[n].at = READY;
        }
        own->instruction(calls + first);
    }
}

void run_block(int threads) {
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
        verdict = vote;
        vote = false;
    }
}

} // namespace

void launch(int64_t blocks, int threads, int shared_bytes, const std::function<void()> &kernel) {
    require(threads <= MAX_THREADS && threads % WARP == 0 && shared_bytes <= MAX_SHARED,
            "a block is too large");
    if (!shared_end) {
        shared_end = with_guard_after(ROOM) + ROOM;
        for (current = 0; current < MAX_THREADS; current++)
            start_fiber();
    }
    shared = shared_end - (ptrdiff_t)(shared_bytes + 15) / 16 * 16;
    body = &kernel;
    for (const int64_t index : order_of(blocks)) {
        block = index;
        run_block(threads);
    }
    launches++;
}

int thread_index() { return current; }
int64_t block_index() { return block; }
char *shared_memory() { return shared; }

void require_shared_chunk(const char *at) {
    require(at >= shared && at + 16 <= shared_end, "an address is outside shared memory");
    require((uintptr_t)at % 16 == 0, "an address in shared memory is not aligned");
}

bool barrier_or(bool x) {
    if (lanes[current].barriers++ == left_out.barrier) return x;
    vote |= x;
    pause_as(AT_BARRIER);
    return verdict;
}

void across_warp(void *call, void (*instruction)(void *const *)) {
    calls[current] = call;
    lanes[current].instruction = instruction;
    pause_as(IN_WARP);
}

void copy_async(char *to, const char *from, bool there) {
    require_shared_chunk(to);
    require((uintptr_t)from % 16 == 0, "the source of a copy is not aligned");
    copy &pending = lanes[current].copies.emplace_back(copy{to, {}});
    if (there) memcpy(pending.bytes, from, sizeof pending.bytes);
    memset(to, POISON, sizeof pending.bytes);
}

void wait_for_copies() {
    if (lanes[current].waits++ == left_out.wait) return;
    for (const copy &pending : lanes[current].copies)
        memcpy(pending.to, pending.bytes, sizeof pending.bytes);
    lanes[current].copies.clear();
}

} // namespace emulator
