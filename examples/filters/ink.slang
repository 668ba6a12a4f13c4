import pixels;

[shader("compute")]
[numthreads(64, 2, 1)]
void ink(
    uint2 id: SV_DispatchThreadID,
    StructuredBuffer<int> edge, RWStructuredBuffer<uint> colour, uniform int2 size, uniform int threshold
) {
    int2 p = int2(id);
    if (p.x >= size.x || p.y >= size.y) return;
    uint c = colour[at(p, size)];
    uint light = uint(clamp(256 - 6 * (edge[at(p, size)] - threshold), 0, 256));
    uint3 rgb = (uint3(c, c >> 8, c >> 16) & 0xE0 | 0x1F) * light >> 8;
    colour[at(p, size)] = rgb.r | rgb.g << 8 | rgb.b << 16 | c & 0xFF000000;
}
