// Copies items between two sets of strides, and converts them as NumPy does.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// In the order of `_TYPES` in items.py.
enum Type { BOOL, I1, I2, I4, I8, U1, U2, U4, U8, BF2, F2, F4, F8 };

// The fastest axis comes first. Strides are in bytes.
struct Layout { unsigned sizes[6]; int read[6], written[6]; int from, to; };

template <class T> __device__ void store(char* at, int type, T value) {
    switch (type) {
    case BOOL: *(bool*)at = value != 0; break;
    case I1: case U1: *(unsigned char*)at = (long long)value; break;
    case I2: case U2: *(unsigned short*)at = (long long)value; break;
    case I4: case U4: *(unsigned*)at = (long long)value; break;
    case I8: *(long long*)at = value; break;
    case U8: *(unsigned long long*)at = value; break;
    case BF2: *(__nv_bfloat16*)at = __float2bfloat16((float)value); break;
    case F2: *(__half*)at = __double2half((double)value); break;
    case F4: *(float*)at = value; break;
    case F8: *(double*)at = value; break;
    }
}

__device__ void copy(const char* source, char* target, int from, int to) {
    switch (from) {
    case BOOL: return store<long long>(target, to, *source != 0);
    case I1: return store<long long>(target, to, *(const signed char*)source);
    case I2: return store<long long>(target, to, *(const short*)source);
    case I4: return store<long long>(target, to, *(const int*)source);
    case I8: return store<long long>(target, to, *(const long long*)source);
    case U1: return store<long long>(target, to, *(const unsigned char*)source);
    case U2: return store<long long>(target, to, *(const unsigned short*)source);
    case U4: return store<long long>(target, to, *(const unsigned*)source);
    case U8: return store(target, to, *(const unsigned long long*)source);
    case BF2: return store(target, to, __bfloat162float(*(const __nv_bfloat16*)source));
    case F2: return store(target, to, __half2float(*(const __half*)source));
    case F4: return store(target, to, *(const float*)source);
    case F8: return store(target, to, *(const double*)source);
    }
}

#define ALONG(i, count) \
    for (unsigned i = blockIdx.i * blockDim.i + threadIdx.i; i < (count); i += gridDim.i * blockDim.i)

extern "C" __global__ void hal_copy_items(const char* source, char* target, Layout layout) {
    const unsigned* sizes = layout.sizes;
    ALONG(z, sizes[2] * sizes[3] * sizes[4] * sizes[5]) {
        int read = 0, written = 0;
        unsigned rest = z;
        for (int axis = 2; axis < 6; rest /= sizes[axis++]) {
            read += int(rest % sizes[axis]) * layout.read[axis];
            written += int(rest % sizes[axis]) * layout.written[axis];
        }
        ALONG(y, sizes[1]) ALONG(x, sizes[0])
            copy(source + (read + int(y) * layout.read[1] + int(x) * layout.read[0]),
                 target + (written + int(y) * layout.written[1] + int(x) * layout.written[0]),
                 layout.from, layout.to);
    }
}
