// What the stages share.

// Where a pixel is in a plane of that size. Beyond the edges, they repeat.
public int at(int2 p, int2 size) {
    return clamp(p.y, 0, size.y - 1) * size.x + clamp(p.x, 0, size.x - 1);
}
