import pixels;

[shader("compute")]
[numthreads(64, 2, 1)]
void grey(
    uint2 id: SV_DispatchThreadID,
    StructuredBuffer<uint> colour, RWStructuredBuffer<int> result, uniform int2 size
) {
    int2 p = int2(id);
    if (p.x >= size.x || p.y >= size.y) return;
    uint c = colour[at(p, size)];
    result[at(p, size)] = int(77 * (c & 255) + 150 * (c >> 8 & 255) + 29 * (c >> 16 & 255)) >> 8;
}
