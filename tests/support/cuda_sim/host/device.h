// What NVRTC builds in, for the host's compiler. The vector and half types are NVIDIA's own.

#include "runner.h"

// C's header, which compiles in a tenth of the time that C++'s takes.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <string.h>
#include <vector_functions.h>

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

constexpr int warpSize = 32;

inline void __syncthreads() { sim::barrier(); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { sim::fail(719); }

// It reads only global memory. This library's variables count as shared, and its stack as local.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];
template <class T> T __ldg(const T* at) {
    char* byte = (char*)at;
    bool is_local = size_t(byte - (char*)__builtin_frame_address(0)) < 64 << 10;
    if (is_local || (__ehdr_start <= byte && byte < _end)) sim::fail(717);
    return *at;
}

// Numbers

template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }
template <class T> T abs(T value) { return value < 0 ? -value : value; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Atomics. Only one thread runs at a time, and it gives way only at a barrier.

#define SIM_ATOMIC(name, result) \
    template <class T, class Given> T name(T* at, Given given) { \
        T old = *at, value = given; \
        *at = result; \
        return old; \
    }
SIM_ATOMIC(atomicAdd, old + value) SIM_ATOMIC(atomicSub, old - value)
SIM_ATOMIC(atomicMin, min(old, value)) SIM_ATOMIC(atomicMax, max(old, value))
SIM_ATOMIC(atomicAnd, old & value) SIM_ATOMIC(atomicOr, old | value)
SIM_ATOMIC(atomicXor, old ^ value) SIM_ATOMIC(atomicExch, value)
SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
SIM_ATOMIC(atomicDec, !old || old > value ? value : old - 1)
template <class T, class Expected, class Given> T atomicCAS(T* at, Expected expected, Given given) {
    return atomicExch(at, *at == T(expected) ? T(given) : *at);
}

// What is not modelled, but is named by the header that comes with all of Slang's code.

namespace sim {
template <class T> T not_modelled() { return fail(NOT_MODELLED), T(); }
}
#define SIM_PTX(...) sim::fail(sim::NOT_MODELLED)
#define SIM_LACKS(name, Result) \
    template <class First = int, class Second = int, class... Rest> \
    Result name(First = {}, Second = {}, Rest...) { return sim::not_modelled<Result>(); }
SIM_LACKS(__activemask, unsigned) SIM_LACKS(__ballot_sync, unsigned) SIM_LACKS(__syncwarp, int)
SIM_LACKS(__all_sync, int) SIM_LACKS(__any_sync, int)
SIM_LACKS(__match_all_sync, unsigned) SIM_LACKS(__match_any_sync, unsigned)
SIM_LACKS(__shfl_sync, Second) SIM_LACKS(__shfl_xor_sync, Second)
SIM_LACKS(__shfl_up_sync, Second) SIM_LACKS(__shfl_down_sync, Second)
SIM_LACKS(__brev, First) SIM_LACKS(__brevll, First) SIM_LACKS(__hfma, First)
SIM_LACKS(hceil, First) SIM_LACKS(hfloor, First) SIM_LACKS(hrint, First) SIM_LACKS(htrunc, First)
SIM_LACKS(hcos, First) SIM_LACKS(hsin, First) SIM_LACKS(hsqrt, First) SIM_LACKS(hrsqrt, First)
SIM_LACKS(hexp, First) SIM_LACKS(hexp2, First)
SIM_LACKS(hlog, First) SIM_LACKS(hlog2, First) SIM_LACKS(hlog10, First)

template <class T> struct __nv_isurf_trait { using type = void; };
#define SIM_SURFACE(name, ...) \
    template <class T> T name##read(cudaSurfaceObject_t, __VA_ARGS__, cudaSurfaceBoundaryMode) { \
        return sim::not_modelled<T>(); \
    } \
    template <class T> \
    void name##write(T, cudaSurfaceObject_t, __VA_ARGS__, cudaSurfaceBoundaryMode) { \
        sim::not_modelled<int>(); \
    }
SIM_SURFACE(surf1D, int) SIM_SURFACE(surf2D, int, int) SIM_SURFACE(surf3D, int, int, int)
SIM_SURFACE(surf1DLayered, int, int) SIM_SURFACE(surf2DLayered, int, int, int)
SIM_SURFACE(surfCubemap, int, int, int) SIM_SURFACE(surfCubemapLayered, int, int, int)

// How the runner calls a kernel

namespace hal {
template <class T> struct span;
}

namespace sim {

template <class T> constexpr bool is_address = false;
template <class T> constexpr bool is_address<T*> = true;
template <class T> constexpr bool is_address<hal::span<T>> = true;

struct Entry {
    void (*call)(void**);
    // For each parameter, its size, negated if it starts with an address. Then 0.
    const int* sizes;
};

template <class T> T value_at(const void* at) {
    alignas(T) char value[sizeof(T)];
    return *(T*)memcpy(value, at, sizeof value);
}

template <size_t... Positions> struct positions {};

template <auto Kernel, class... Parameters> struct caller {
    static constexpr int sizes[] = {
        (is_address<Parameters> ? -1 : 1) * int(sizeof(Parameters))..., 0};

    template <size_t... At> static void call_with(void** values, positions<At...>) {
        Kernel(value_at<Parameters>(values[At])...);
    }
    static void call(void** values) {
        call_with(values, positions<__integer_pack(sizeof...(Parameters))...>());
    }
};

template <auto Kernel, class... Parameters> constexpr Entry entry(void (*)(Parameters...)) {
    return {caller<Kernel, Parameters...>::call, caller<Kernel, Parameters...>::sizes};
}

}  // namespace sim
