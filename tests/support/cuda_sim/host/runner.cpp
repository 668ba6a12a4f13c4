// Runs a launch on the calling thread: one block at a time, and one of its threads at a time.
//
// A thread that gets to a barrier keeps its stack, and the next thread starts on another. So a
// kernel with no barrier runs all its threads on one stack, as plain calls.

#include "runner.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

// They are null unless AddressSanitizer is in the process.
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const void*, size_t);

// Pages that a kernel may reach. They are closed until it touches them, and again afterwards.
struct Window { char* start; size_t nbytes, protection; };

struct Launch {
    void (*kernel)(void**);
    void** parameters;
    const Window* windows;
    size_t window_count, shared_bytes, is_backwards, grid[3], block[3];
};

namespace {

enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716 };
constexpr size_t MOST_THREADS = 1024, STACK_BYTES = 128 << 10, GUARD_BYTES = 64 << 10;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

struct Fiber {
    char* stack;
    void* place[5];
    bool is_started, is_waiting;
};

Fiber fibers[MOST_THREADS], *fiber;
void* scheduler[5];
const Launch* launch;
size_t next_thread, thread_count;
int status;
pthread_t owner;
bool* is_open;
struct sigaction earlier[NSIG];
alignas(1024) char shared[256 << 10];

// These jumps make no system call, and AddressSanitizer does not intercept them.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void trade(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

uint3 index_of(size_t number, size_t count, dim3 sizes) {
    if (launch->is_backwards) number = count - 1 - number;
    if (count == sizes.x) return {unsigned(number), 0, 0};
    size_t row = number / sizes.x;
    return {unsigned(number % sizes.x), unsigned(row % sizes.y), unsigned(row / sizes.y)};
}

void run_threads() {
    for (;;) {
        while (next_thread < thread_count) {
            threadIdx = index_of(next_thread++, thread_count, blockDim);
            launch->kernel(launch->parameters);
        }
        trade(fiber->place, scheduler);
    }
}

__attribute__((noipa)) void start_fiber() {
    if (!fiber->stack) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        fiber->stack = (char*)mmap(0, GUARD_BYTES + STACK_BYTES, PROT_NONE, flags, -1, 0);
        mprotect(fiber->stack += GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE);
    }
    // A launch that failed may have left its variables' guards there.
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(fiber->stack, STACK_BYTES);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber->stack, 0, STACK_BYTES};
    makecontext(&context, run_threads, 0);
    fiber->is_started = true;
    setcontext(&context);
}

__attribute__((noipa)) void resume(Fiber* which) {
    (fiber = which)->is_waiting = false;
    if (fiber->is_started) trade(scheduler, fiber->place);
    else if (!__builtin_setjmp(scheduler)) start_fiber();
}

void run_block() {
    memset(shared, 0xA5, launch->shared_bytes);
    size_t used = next_thread = 0;
    while (next_thread < thread_count && !status) resume(&fibers[used++]);
    for (bool has_run = true; has_run;) {
        has_run = false;
        for (size_t i = 0; i < used && !status; i++)
            if (fibers[i].is_waiting) has_run = true, resume(&fibers[i]);
    }
}

void on_signal(int number, siginfo_t* info, void*) {
    if (!pthread_equal(pthread_self(), owner)) {
        sigaction(number, &earlier[number], 0);  // not a kernel's fault, and it will come again
        return;
    }
    if (number == SIGFPE) sim::fail(sim::DIVIDED_BY_ZERO);
    // The compiler's check of alignment traps.
    if (number == SIGILL || number == SIGTRAP) sim::fail(MISALIGNED_ADDRESS);
    for (size_t i = 0; i < launch->window_count; i++) {
        const Window& window = launch->windows[i];
        if (size_t((char*)info->si_addr - window.start) < window.nbytes && !is_open[i]) {
            mprotect(window.start, window.nbytes, window.protection);
            is_open[i] = true;
            return;
        }
    }
    sim::fail(ILLEGAL_ADDRESS);
}

}  // namespace

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
void* const sim::dynamic_shared = shared;

void sim::barrier() {
    uint3 own = threadIdx;
    fiber->is_waiting = true;
    trade(fiber->place, scheduler);
    threadIdx = own;
}

void sim::fail(int why) {
    status = why;
    for (Fiber& each : fibers) each.is_started = false;
    jump(scheduler);
}

// Returns 0, or what `sim::fail` was given.
extern "C" int sim_run(const Launch* given) {
    launch = given, status = 0, owner = pthread_self();
    gridDim = dim3(given->grid[0], given->grid[1], given->grid[2]);
    blockDim = dim3(given->block[0], given->block[1], given->block[2]);
    thread_count = blockDim.x * blockDim.y * blockDim.z;
    is_open = (bool*)memset(__builtin_alloca(given->window_count), 0, given->window_count);
    if (__asan_poison_memory_region) {
        __asan_poison_memory_region(shared, sizeof shared);
        __asan_unpoison_memory_region(shared, given->shared_bytes);
    }

    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    for (int number : SIGNALS) sigaction(number, &action, &earlier[number]);
    size_t count = given->grid[0] * given->grid[1] * given->grid[2];
    for (size_t i = 0; i < count && !status; i++) {
        blockIdx = index_of(i, count, gridDim);
        run_block();
    }
    for (int number : SIGNALS) sigaction(number, &earlier[number], 0);

    for (size_t i = 0; i < given->window_count; i++)
        if (is_open[i]) mprotect(given->windows[i].start, given->windows[i].nbytes, PROT_NONE);
    return status;
}
