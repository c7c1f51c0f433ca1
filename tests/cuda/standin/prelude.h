// What CUDA C++ has built in, for a host compiler.
#include <math.h>
#include <string.h>

#include <tuple>

#include "standin.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __grid_constant__
#define __shared__ static
#define threadIdx standin_thread
#define blockIdx standin_block

template <class To, class From> To standin_cast(From from) {
    To to{};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

inline float __uint_as_float(unsigned bits) { return standin_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return standin_cast<unsigned>(value); }
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define sinpif(x) ((float)sin(M_PI * (x)))
#define cospif(x) ((float)cos(M_PI * (x)))

inline void __syncthreads() { standin_sync_block(); }
inline void __syncwarp() { standin_exchange(0); }

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned offset) {
    return standin_cast<T>(standin_exchange(standin_cast<uint64_t>(value))[threadIdx.x % 32 ^ offset]);
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned offset) {
    unsigned lane = threadIdx.x % 32;
    return standin_cast<T>(standin_exchange(standin_cast<uint64_t>(value))[lane < offset ? lane : lane - offset]);
}

template <class T> T __shfl_sync(unsigned, T value, unsigned lane) {
    return standin_cast<T>(standin_exchange(standin_cast<uint64_t>(value))[lane]);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int byte = 0; byte < 4; byte++) result |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
    return result;
}

inline float from_f16(unsigned bits) {
    unsigned rest = (bits & 0x7fff) << 13;
    unsigned size = (bits & 0x7c00) == 0x7c00 ? rest | 0x7f800000u : __float_as_uint(__uint_as_float(rest) * 0x1p112f);
    return __uint_as_float(size | (bits & 0x8000) << 16);
}

// mma.m16n8k16, with its fragments laid out as the PTX manual says.
inline void multiply_tile(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    uint16_t rows[2][16], columns[2][16];
    for (int side = 0; side < 2; side++) memcpy(rows[side], standin_exchange((uint64_t)a[side + 2] << 32 | a[side]) + 4 * row, 32);
    memcpy(columns, standin_exchange((uint64_t)b[1] << 32 | b[0]) + 4 * column, 64);
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) sums[i] += __uint_as_float(rows[i / 2][k] << 16) * __uint_as_float(columns[i % 2][k] << 16);
    }
}

template <class T> T atomicAdd(T* address, T value) { return (*address += value) - value; }

template <class... Parameters> Work standin_bind(void (*kernel)(Parameters...), void** arguments) {
    std::tuple<Parameters...> copies{*(Parameters*)*arguments++...};
    return [=] { std::apply(kernel, copies); };
}

// The shared variables are the module's only ones without an initial value.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
inline void standin_poison() { memset(__bss_start, 0xff, _end - __bss_start); }

#define STANDIN_KERNEL(name)                   \
    EXPORT const Kernel standin_kernel_##name; \
    const Kernel standin_kernel_##name = {#name, [](void** arguments) { return standin_bind(name, arguments); }, standin_poison};
