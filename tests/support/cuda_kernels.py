"""The CUDA tests' kernels."""

SCALARS = """
__global__ void scalars(bool a, signed char b, float c, short d, unsigned long long e,
                        double* __restrict__ out, unsigned char f, double g, unsigned short h,
                        const long i, unsigned j) {
    double all[] = {1.0 * a, 1.0 * b, c, 1.0 * d, 1.0 * e, 1.0 * f, g, 1.0 * h, 1.0 * i, 1.0 * j};
    for (int n = 0; n < 10; n++) out[n] = all[n];
}"""

SWAP = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
/* The only __global__ function() here. */
__global__ void __launch_bounds__((128)) swap(hal::span<float4> items) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < items.size()) items[i] = {items[i].w, items[i].z, items[i].y, items[i].x};
}"""

MARK = """
template <class T> __global__ void __launch_bounds__(96) mark(T* out, int w, int h, int d) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (x < w && y < h && z < d) out[(z * h + y) * w + x] = 1;
}
template __global__ void mark(unsigned char*, int, int, int);"""

STRAY = "__global__ void stray(const size_t* address) { *(int*)*address = 1; }"

REVERSE = """
#include "items.h"
__global__ void reverse(hal::span<ITEM> items, const float2 line) {
    extern __shared__ ITEM kept[];
    kept[threadIdx.x] = items[threadIdx.x];
    __syncthreads();
    items[threadIdx.x] = kept[HAL_BLOCK - 1 - threadIdx.x] * line.x + line.y + OFFSET;
}"""

REDUCE = """
#define HAL_BLOCK 128
__global__ void reduce(hal::span<const int> values, int* out) {
    __shared__ int sums[HAL_BLOCK];
    unsigned own = threadIdx.x, i = blockIdx.x * HAL_BLOCK + own;
    sums[own] = i < values.size() ? values[i] : 0;
    atomicMax(out + 1, sums[own]);
    if (i < values.size()) atomicAdd(out + 2, 1);
    for (unsigned half = HAL_BLOCK / 2; half; half /= 2) {
        __syncthreads();
        if (own < half) sums[own] += sums[own + half];
    }
    if (!own) atomicAdd(out, sums[0]);
}"""

MISBEHAVIOURS = "race", "store", "divide", "shuffle", "tensor", "shared", "dynamic", "ldg"
MISBEHAVE = """
__global__ void misbehave(size_t* out, int how, size_t at) {
    __shared__ volatile size_t fixed[2];
    extern __shared__ int dynamic[];
    switch (how) {
    case 0: if (!threadIdx.x) fixed[0] = at; out[threadIdx.x] = fixed[0]; break;
    case 1: *(int*)at = 1; break;
    case 2: out[0] = 7 / at; break;
    case 3: out[0] = __shfl_sync(3, how, 0); break;
    case 4: out[at] = 1; break;
    case 5: fixed[at] = 1; break;
    case 6: dynamic[at] = 1; break;
    case 7: out[0] = __ldg((const size_t*)fixed + at); break;
    }
}"""
