import pixels;

[shader("compute")]
[numthreads(64, 2, 1)]
void edges(
    uint2 id: SV_DispatchThreadID,
    StructuredBuffer<int> image, RWStructuredBuffer<int> result, uniform int2 size
) {
    int2 p = int2(id);
    if (p.x >= size.x || p.y >= size.y) return;
    int2 slope = 0;
    [ForceUnroll]
    for (int i = -1; i <= 1; i++) {
        int weight = 2 - abs(i);
        slope.x += weight * (image[at(p + int2(1, i), size)] - image[at(p + int2(-1, i), size)]);
        slope.y += weight * (image[at(p + int2(i, 1), size)] - image[at(p + int2(i, -1), size)]);
    }
    result[at(p, size)] = abs(slope.x) + abs(slope.y);
}
