// What every kernel uses. The files of this folder are compiled as one source, with no headers.
//
// Grids have one dimension, and blocks have THREADS threads. Blocks exchange data only across launches or
// through integer atomics, so no result depends on their order. `compile.rs` defines the shared constants, and
// checks each record's size against its Rust twin.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Without the 1, the compiler spills registers to fit more blocks on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define INLINE __device__ __forceinline__
#define INF __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)
#define WARPS (THREADS / 32)
#define LANE (threadIdx.x % 32)
#define WARP (threadIdx.x / 32)
#define WHOLE_WARP 0xffffffffu
#define EACH (CHUNK / THREADS)

enum Kind : u32 { F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64 };

// A matrix of floats whose rows are each contiguous. Null `data` means that there is none.
struct View {
    char* data;
    u64 stride;
    u32 rows, cols, kind, unused;
};

// A caller's small tensor of any type and strides. Null `data` means that there is none.
struct Values {
    char* data;
    i64 strides[2];
    u32 kind, unused;
};

// What one instruction reads: four f32, or eight bf16.
struct alignas(16) Four {
    float x[4];
};

struct alignas(16) Eight {
    u32 pairs[4];
};

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return a < b ? b : a; }
INLINE u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float gelu(float x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }
INLINE bool is_finite(float x) { return fabsf(x) < INF; }

// Returns an integer that orders as `value` does, NaN included, and as `tiebreak` does where values are equal.
INLINE u64 rank_of(float value, u32 tiebreak) {
    u32 bits = __float_as_uint(value);
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | tiebreak;
}

INLINE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

// These wrap single instructions. The tests' stand-in has its own.
#ifdef __CUDA_ARCH__
INLINE float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

// A warp adds a [16, 16] · b [16, 8] to `sums`; `a` and `b` hold pairs of bf16. Lane 4g + t has rows g and g + 8 of
// the sums, at columns 2t and 2t + 1. It gives those rows of `a`, and column g of `b`, at 2t and then at 2t + 8.
INLINE void multiply_tile(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}
#endif

INLINE u16 to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE u32 pair_of(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_bf16(low) | (u32)to_bf16(high) << 16;
#endif
}

INLINE float load(const char* data, u32 kind, i64 at) {
    if (kind == F32) return ((const float*)data)[at];
    u32 bits = ((const u16*)data)[at];
    return kind == BF16 ? from_bf16(bits) : from_f16(bits);
}

// Only f32 and bf16 are ever written.
INLINE void store(char* data, u32 kind, i64 at, float value) {
    if (kind == F32) ((float*)data)[at] = value;
    else ((u16*)data)[at] = pair_of(value, 0);
}

INLINE float load(const View& x, u64 row, u32 column) { return load(x.data, x.kind, row * x.stride + column); }
INLINE void store(const View& x, u64 row, u32 column, float value) { store(x.data, x.kind, row * x.stride + column, value); }

INLINE i64 integer(const Values& x, u32 i, u32 j = 0) {
    i64 at = i * x.strides[0] + j * x.strides[1];
    switch (x.kind) {
        case I8: return ((const signed char*)x.data)[at];
        case I16: return ((const short*)x.data)[at];
        case I32: return ((const int*)x.data)[at];
        case U8: return ((const unsigned char*)x.data)[at];
        case U16: return ((const u16*)x.data)[at];
        case U32: return ((const u32*)x.data)[at];
        default: return ((const i64*)x.data)[at];
    }
}

INLINE float real(const Values& x, u32 i, u32 j = 0) {
    i64 at = i * x.strides[0] + j * x.strides[1];
    if (x.kind == F64) return ((const double*)x.data)[at];
    return x.kind < F64 ? load(x.data, x.kind, at) : (float)integer(x, i, j);
}

template <class T> INLINE T& element(const Values& x, u32 i, u32 j = 0) {
    return ((T*)x.data)[i * x.strides[0] + j * x.strides[1]];
}

INLINE bool within(i64 value, u64 end) { return (u64)value < end; }

// This block's share, when each row is cut into chunks of `size` columns.
struct Tile {
    u32 row, chunk, chunks, first, end;
};

INLINE Tile tile_of(u32 cols, u32 size = CHUNK) {
    u32 chunks = div_ceil(cols, size), chunk = blockIdx.x % chunks;
    return {blockIdx.x / chunks, chunk, chunks, chunk * size, least(cols, (chunk + 1) * size)};
}

INLINE u32 own_column(const Tile& tile, int i) { return tile.first + i * THREADS + threadIdx.x; }

// Loads this thread's columns from `first`, and `fill` from `end` on. It tests the type once, so that loads overlap.
template <int N> INLINE void load_own(const View& x, u64 row, u32 first, u32 end, float fill, float (&values)[N]) {
    const int APART = THREADS, left = (int)end - (int)(first + threadIdx.x);
    u64 at = row * x.stride + first + threadIdx.x;
    if (x.kind == F32) {
        const float* from = (const float*)x.data + at;
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = i * APART < left ? from[i * APART] : fill;
    } else if (x.kind == BF16) {
        const u16* from = (const u16*)x.data + at;
        u32 bits[N];
#pragma unroll
        for (int i = 0; i < N; i++) bits[i] = i * APART < left ? from[i * APART] : __float_as_uint(fill) >> 16;
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = from_bf16(bits[i]);
    } else {
        const u16* from = (const u16*)x.data + at;
        u32 bits[N];
#pragma unroll
        for (int i = 0; i < N; i++) bits[i] = i * APART < left ? from[i * APART] : 0;
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = i * APART < left ? from_f16(bits[i]) : fill;
    }
}

template <int N, class Value> INLINE void store_own(const View& x, u64 row, u32 first, u32 end, Value value) {
    const int APART = THREADS, left = (int)end - (int)(first + threadIdx.x);
    u64 at = row * x.stride + first + threadIdx.x;
    if (x.kind == F32) {
        float* to = (float*)x.data + at;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i * APART < left) to[i * APART] = value(i);
        }
    } else {
        u16* to = (u16*)x.data + at;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i * APART < left) to[i * APART] = pair_of(value(i), 0);
        }
    }
}

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Most {
    template <class T> INLINE T operator()(T a, T b) const { return most(a, b); }
};
struct Least {
    template <class T> INLINE T operator()(T a, T b) const { return least(a, b); }
};

// Reduces over each run of LANES lanes.
template <int LANES = 32, class T, class Op> INLINE T warp_reduce(T value, Op op) {
#pragma unroll
    for (int offset = LANES / 2; offset > 0; offset /= 2) value = op(value, __shfl_xor_sync(WHOLE_WARP, value, offset));
    return value;
}

// Like the scan below, it must be reached by the whole block, and gives every thread the same result.
template <class T, class Op> INLINE T block_reduce(T value, Op op) {
    __shared__ T parts[WARPS];
    value = warp_reduce(value, op);
    if (LANE == 0) parts[WARP] = value;
    __syncthreads();  // The parts are written.
    value = parts[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) value = op(value, parts[warp]);
    __syncthreads();
    return value;
}

// Returns `running` plus the values of the threads before this one, and adds the whole block's to `running`.
template <class T> INLINE T block_scan(T value, T& running) {
    __shared__ T parts[WARPS];
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
        T lower = __shfl_up_sync(WHOLE_WARP, value, offset);
        if (LANE >= offset) value += lower;
    }
    if (LANE == 31) parts[WARP] = value;
    T before = __shfl_up_sync(WHOLE_WARP, value, 1);
    if (LANE == 0) before = 0;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        if (warp == WARP) before += running;
        running += parts[warp];
    }
    __syncthreads();
    return before;
}

// Hands the value of the one thread that is `chosen` to the whole block.
template <class T> INLINE T block_share(T value, bool chosen) {
    __shared__ T shared;
    if (chosen) shared = value;
    __syncthreads();
    value = shared;
    __syncthreads();
    return value;
}

// Returns how many of `count` sorted items are `before` some point.
template <class Before> INLINE u32 partition_point(u32 count, Before before) {
    u32 low = 0;
    while (low < count) {
        u32 middle = low + (count - low) / 2;
        if (before(middle)) low = middle + 1;
        else count = middle;
    }
    return low;
}

struct Payload {
    u32 words[PAYLOAD_WORDS];
};

// An upload that travels in the launch itself, so that it never waits and a graph can replay it.
KERNEL put(u32* to, u32 count, const __grid_constant__ Payload payload) {
    for (u32 index = threadIdx.x; index < count; index += THREADS) to[index] = payload.words[index];
}
