// A block's threads, as fibers. Each warp runs as far ahead as it may, which is when a missing barrier shows.
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "standin.h"

Index standin_thread, standin_block;

namespace {

enum State { IN_WARP, IN_BLOCK, DONE };

struct Fiber {
    jmp_buf registers;
    State state;
    unsigned exchanges;
};

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 128 << 10;
Fiber fibers[MAX_THREADS];
unsigned started;
uint64_t lanes[MAX_THREADS / 32][2][32];
jmp_buf scheduler, escape;
const Work* body;
const char* running = "a copy or a product";
std::minstd_rand order(getenv("STANDIN_SEED") ? atoi(getenv("STANDIN_SEED")) : 1);

[[noreturn]] void fault(const char* what) {
    fprintf(stderr, "stand-in: %s in %s, block %u, thread %u\n", what, running, standin_block.x, standin_thread.x);
    _longjmp(escape, 1);
}

void pause(State state) {
    Fiber& fiber = fibers[standin_thread.x];
    fiber.state = state;
    if (!_setjmp(fiber.registers)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) pause(DONE), (*body)();
}

void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    standin_thread.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
    standin_thread.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].registers, 1);
}

// Runs a warp up to the block's next barrier, or to its end.
State run_warp(unsigned warp) {
    for (;;) {
        // An odd stride visits every lane.
        unsigned lane = order(), stride = order() | 1;
        for (unsigned turn = 0; turn < 32; turn++) resume(32 * warp + (lane + turn * stride) % 32);
        Fiber* first = &fibers[32 * warp];
        if (!std::all_of(first, first + 32, [&](Fiber& fiber) { return fiber.state == first->state; })) fault("a divided warp");
        if (first->state != IN_WARP) return first->state;
    }
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> items(count);
    std::iota(items.begin(), items.end(), 0);
    std::shuffle(items.begin(), items.end(), order);
    return items;
}

}  // namespace

void standin_sync_block() { pause(IN_BLOCK); }

const uint64_t* standin_exchange(uint64_t bits) {
    // A lane may reach the next exchange before another has read this one, so two sets of values take turns.
    uint64_t* values = lanes[standin_thread.x / 32][fibers[standin_thread.x].exchanges++ % 2];
    values[standin_thread.x % 32] = bits;
    pause(IN_WARP);
    return values;
}

void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, const Work& work) {
    const char* before = running;
    running = kernel.name, body = &work;
    while (started < threads) start(started++);
    for (unsigned block : shuffled(blocks)) {
        standin_block.x = block;
        kernel.poison_shared();
        for (unsigned done = 0; done == 0;) {
            for (unsigned warp : shuffled(threads / 32)) done += run_warp(warp) == DONE;
            if (done % (threads / 32)) fault("a barrier that not every thread reaches");
        }
    }
    running = before;
}

bool guarded(const Work& work) {
    // The kernels are built to trap at a misaligned address, or an index beyond an array.
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction ours = {}, theirs[std::size(signals)];
    ours.sa_handler = [](int) { fault("an illegal access"); }, ours.sa_flags = SA_NODEFER;
    for (size_t index = 0; index < std::size(signals); index++) sigaction(signals[index], &ours, &theirs[index]);
    volatile bool whole = false;
    if (!_setjmp(escape)) work(), whole = true;
    for (size_t index = 0; index < std::size(signals); index++) sigaction(signals[index], &theirs[index], nullptr);
    return whole;
}
