// A stand-in for NVIDIA's driver, NVRTC and cuBLAS, for tests only. It runs the real kernel source on the host.
//
// Device memory is host memory between guard pages, and starts as NaN. A stream runs nothing until something waits
// for it, so missing order shows. A block's threads are fibers that run in a seeded order. Blocks run one at a
// time, so it cannot see a race between them, and it says nothing about speed.
#pragma once
#include <cstdint>
#include <functional>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

using Work = std::function<void()>;
struct Stream;

struct Kernel {
    const char* name;
    // Copies a launch's arguments, and returns what each thread runs.
    Work (*bind)(void** arguments);
    void (*poison_shared)();
};

struct Index {
    unsigned x;
};
EXPORT Index standin_thread, standin_block;
EXPORT void standin_sync_block();
// Waits for the warp, and returns what each lane passed.
EXPORT const uint64_t* standin_exchange(uint64_t bits);

// Returns a CUresult. `what` is counted.
EXPORT int standin_enqueue(Stream* stream, const char* what, Work work);

void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, const Work& body);
// Runs device work. If that faults, it says so and returns false.
bool guarded(const Work& work);
