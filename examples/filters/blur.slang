import pixels;

[shader("compute")]
[numthreads(64, 2, 1)]
void blur(
    uint2 id: SV_DispatchThreadID,
    StructuredBuffer<int> image, RWStructuredBuffer<int> result, uniform int2 size, uniform int2 step
) {
    int2 p = int2(id);
    if (p.x >= size.x || p.y >= size.y) return;
    int near = image[at(p - step, size)] + image[at(p + step, size)];
    int far = image[at(p - 2 * step, size)] + image[at(p + 2 * step, size)];
    result[at(p, size)] = (6 * image[at(p, size)] + 4 * near + far) >> 4;
}
