"""The source text of the suite's kernels. `kernels` has their Python forms."""

GLSL = {
    "transpose": """
        layout(local_size_x = 8, local_size_y = 8) in;
        layout(binding = 0) readonly buffer Matrix { uint matrix[]; };
        layout(binding = 1) writeonly buffer Out { uint result[]; };
        layout(push_constant) uniform Scalars { uint rows; uint columns; };
        void main() {
            uint row = gl_GlobalInvocationID.x, column = gl_GlobalInvocationID.y;
            if (row < rows && column < columns)
                result[row * columns + column] = matrix[column * rows + row];
        }""",
    "keep_odd": """
        layout(local_size_x = 1) in;
        layout(binding = 0) readonly buffer Values { uint values[]; };
        layout(binding = 1) writeonly buffer Out { uint result[]; };
        layout(binding = 2) writeonly buffer Sizes { int sizes[]; };
        layout(push_constant) uniform Scalars { int excess; };
        void main() {
            int count = 0;
            for (int i = 0; i < values.length(); i++)
                if (values[i] % 2 == 1) result[count++] = values[i];
            sizes[0] = count + excess;
        }""",
    "step_all": """
        #extension GL_EXT_buffer_reference : require
        #extension GL_EXT_buffer_reference_uvec2 : require
        layout(local_size_x = 32) in;
        struct Row { uvec2 address; uvec2 nbytes; };
        layout(buffer_reference, buffer_reference_align = 4) buffer Items { uint items[]; };
        layout(buffer_reference, buffer_reference_align = 16) buffer Inner { Row rows[]; };
        layout(binding = 0) buffer Table { Row table[]; };
        layout(push_constant) uniform Scalars { uint increment; uint depth; };
        void update(uvec2 address, uint nbytes) {
            Items leaf = Items(address);
            for (uint i = gl_LocalInvocationID.x; i < nbytes / 4; i += 32)
                leaf.items[i] = leaf.items[i] * 3 + increment;
        }
        void main() {
            uvec2 address = table[gl_WorkGroupID.y].address;
            uint nbytes = table[gl_WorkGroupID.y].nbytes.x;
            if (depth == 0) update(address, nbytes);
            else for (uint i = 0; i < nbytes / 16; i++)
                update(Inner(address).rows[i].address, Inner(address).rows[i].nbytes.x);
        }""",
    "add": """
        layout(local_size_x = 64) in;
        layout(binding = 0) writeonly buffer Out { uint result[]; };
        layout(binding = 2) readonly buffer A { uint a[]; };
        layout(binding = 5) readonly buffer B { uint b[]; };
        layout(push_constant) uniform Scalars { uint factor; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < result.length()) result[i] = a[i] * factor + b[i];
        }""",
    "step": """
        layout(local_size_x = 64) in;
        layout(binding = 0) buffer State { uint state[]; };
        layout(push_constant) uniform Scalars { uint increment; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < state.length()) state[i] = state[i] * 3 + increment;
        }""",
    "saxpy": """
        layout(local_size_x = 32) in;
        layout(binding = 0) readonly buffer X { float x[]; };
        layout(binding = 1) buffer Y { float y[]; };
        layout(push_constant) uniform Scalars { int count; float scale; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < count) y[i] += scale * x[i];
        }""",
    "coordinates": """
        layout(local_size_x = 4, local_size_y = 2, local_size_z = 2) in;
        layout(binding = 0) writeonly buffer Out { uint result[]; };
        layout(push_constant) uniform Scalars { uvec3 size; };
        void main() {
            uvec3 at = gl_GlobalInvocationID;
            if (all(lessThan(at, size)))
                result[(at.z * size.y + at.y) * size.x + at.x] = at.x + 100 * at.y + 10000 * at.z;
        }""",
    "lengths": """
        layout(local_size_x = 1) in;
        layout(binding = 0) readonly buffer A { uint a[]; };
        layout(binding = 1) readonly buffer B { uint b[]; };
        layout(binding = 2) writeonly buffer Out { uint result[2]; };
        void main() { result[0] = a.length(); result[1] = b.length(); }""",
}

CUDA = {
    "transpose": """
        __global__ void transpose(
            const unsigned* matrix, unsigned* out, unsigned rows, unsigned columns) {
            if (X < rows && Y < columns) out[X * columns + Y] = matrix[Y * rows + X];
        }""",
    "keep_odd": """
        __global__ void keep_odd(
            hal::span<const unsigned> values, unsigned* out, int* sizes, int excess) {
            int count = 0;
            for (size_t i = 0; i < values.size(); i++)
                if (values[i] % 2 == 1) out[count++] = values[i];
            sizes[0] = count + excess;
        }""",
    "step_all": """
        #define HAL_BLOCK 32
        struct Row { void* address; size_t nbytes; };
        __device__ void update(Row leaf, unsigned increment) {
            unsigned* items = (unsigned*)leaf.address;
            for (size_t i = threadIdx.x; i < leaf.nbytes / 4; i += 32)
                items[i] = items[i] * 3 + increment;
        }
        __global__ void step_all(Row* table, unsigned increment, unsigned depth) {
            Row row = table[Y];
            if (depth == 0) update(row, increment);
            else for (size_t i = 0; i < row.nbytes / 16; i++)
                update(((Row*)row.address)[i], increment);
        }""",
    "add": """
        __global__ void add(
            hal::span<unsigned> out, unsigned factor, const unsigned* a, const unsigned* b) {
            if (X < out.size()) out[X] = a[X] * factor + b[X];
        }""",
    "step": """
        __global__ void step(hal::span<unsigned> state, unsigned increment) {
            if (X < state.size()) state[X] = state[X] * 3 + increment;
        }""",
    "saxpy": """
        extern "C" __global__ void saxpy(const float* x, float* y, int count, float scale) {
            if (X < count) y[X] += scale * x[X];
        }""",
    "coordinates": """
        #define HAL_BLOCK 4, 2, 2
        __global__ void coordinates(
            unsigned* out, unsigned width, unsigned height, unsigned depth) {
            if (X < width && Y < height && Z < depth)
                out[(Z * height + Y) * width + X] = X + 100 * Y + 10000 * Z;
        }""",
    "lengths": """
        __global__ void lengths(
            hal::span<const unsigned> a, hal::span<const unsigned> b, unsigned* out) {
            out[0] = a.size();
            out[1] = b.size();
        }""",
}
GLSL_HEADER = "#version 450\n"
CUDA_HEADER = """
#define X (blockIdx.x * blockDim.x + threadIdx.x)
#define Y (blockIdx.y * blockDim.y + threadIdx.y)
#define Z (blockIdx.z * blockDim.z + threadIdx.z)
"""
