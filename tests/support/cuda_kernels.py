"""The CUDA tests' kernels, each with its twin for the simulator."""

import numpy as np

from support.cuda_sim.launches import twin

SCALARS = """
__global__ void scalars(bool a, signed char b, float c, short d, unsigned long long e,
                        double* __restrict__ out, unsigned char f, double g, unsigned short h,
                        const long i, unsigned j) {
    double all[] = {1.0 * a, 1.0 * b, c, 1.0 * d, 1.0 * e, 1.0 * f, g, 1.0 * h, 1.0 * i, 1.0 * j};
    for (int n = 0; n < 10; n++) out[n] = all[n];
}"""


@twin("?, i1, f4, i2, u8, f8*, u1, f8, u2, i8, u4")
def scalars(launch, *arguments):
    arguments[5][:10] = arguments[:5] + arguments[6:]


SWAP = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
/* The only __global__ function() here. */
__global__ void __launch_bounds__((128)) swap(hal::span<float4> items) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < items.size()) items[i] = {items[i].w, items[i].z, items[i].y, items[i].x};
}"""


@twin("V16[]")
def swap(launch, items):
    rows = items[: launch.threads[0]].view("f4").reshape(-1, 4)
    rows[...] = rows[:, ::-1]


MARK = """
template <class T> __global__ void __launch_bounds__(96) mark(T* out, int w, int h, int d) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (x < w && y < h && z < d) out[(z * h + y) * w + x] = 1;
}
template __global__ void mark(unsigned char*, int, int, int);"""


@twin("u1*, i4, i4, i4")
def mark(launch, out, w, h, d):
    x, y, z = launch.threads
    out[: w * h * d].reshape(d, h, w)[:z, :y, :x] = 1


STRAY = "__global__ void stray(const size_t* address) { *(int*)*address = 1; }"


@twin("const u8*")
def stray(launch, address):
    launch.array(int(address[0]), "i4")[0] = 1


REVERSE = """
#include "items.h"
__global__ void reverse(hal::span<ITEM> items, const float2 line) {
    extern __shared__ ITEM kept[];
    kept[threadIdx.x] = items[threadIdx.x];
    __syncthreads();
    items[threadIdx.x] = kept[HAL_BLOCK - 1 - threadIdx.x] * line.x + line.y + OFFSET;
}"""


@twin("f4[], V8")
def reverse(launch, items, line):
    launch.machine.require(launch.shared_bytes >= items.nbytes, "it has too little shared memory")
    slope, start = np.frombuffer(line, "f4")
    items[:] = items[::-1] * slope + start + 0.5
