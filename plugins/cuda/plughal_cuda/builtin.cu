// What the runtime's own functions cannot do, or cannot do without blocking the host.

#define HAL_BLOCK 256
#define EACH(i, count) \
    for (size_t i = blockIdx.x * 256ull + threadIdx.x; i < (count); i += gridDim.x * 256ull)

extern "C" __global__ void hal_fill(unsigned* target, size_t count, unsigned word) {
    EACH(i, count) target[i] = word;
}

// Each is a source offset, a target offset and a size. They fit the 4 KiB that parameters may take.
struct Regions { size_t of[128][3]; };

extern "C" __global__ void hal_copy(const char* source, char* target, Regions regions) {
    source += regions.of[blockIdx.y][0];
    target += regions.of[blockIdx.y][1];
    size_t nbytes = regions.of[blockIdx.y][2];
    size_t wide = ((size_t)source | (size_t)target) % 16 ? 0 : nbytes / 16;
    EACH(i, wide) ((uint4*)target)[i] = ((const uint4*)source)[i];
    EACH(i, nbytes - 16 * wide) target[16 * wide + i] = source[16 * wide + i];
}
