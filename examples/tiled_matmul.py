"""Multiply matrices in tiles, and let the device's own clock pick the size of a tile.

    pip install ".[slang]" ./plugins/vulkan && HAL_BACKEND=vulkan python examples/tiled_matmul.py

The CPU has no barriers, so there the NumPy form runs.
"""

import argparse
import sys

import numpy as np

import hal

SLANG = """
[SpecializationConstant] const int TILE = 8;
groupshared float left[TILE][TILE];
groupshared float right[TILE][TILE];

[shader("compute")]
[numthreads(TILE, TILE, 1)]
void product(
    uint2 at: SV_DispatchThreadID, uint2 own: SV_GroupThreadID,
    StructuredBuffer<float> a, StructuredBuffer<float> b, RWStructuredBuffer<float> c,
    uniform uint n
) {
    float sum = 0;
    for (uint k = 0; k < n; k += TILE) {
        left[own.y][own.x] = at.y < n && k + own.x < n ? a[at.y * n + k + own.x] : 0;
        right[own.y][own.x] = at.x < n && k + own.y < n ? b[(k + own.y) * n + at.x] : 0;
        GroupMemoryBarrierWithGroupSync();
        for (int i = 0; i < TILE; i++) sum += left[own.y][i] * right[i][own.x];
        GroupMemoryBarrierWithGroupSync();
    }
    if (at.x < n && at.y < n) c[at.y * n + at.x] = sum;
}
"""


def product(a, b, c, n, *, TILE):  # noqa: N803
    for row in range(0, n, TILE):
        c[row : row + TILE] = a[row : row + TILE] @ b


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=300)
    n = parser.parse_args().size
    arrays = np.random.default_rng(0).standard_normal((2, n, n), "f4")
    with hal.open() as dev:
        (a, b), c, stream = dev.put(list(arrays)), dev.empty((n, n), "f4"), dev.stream()

        def seconds_for(kernel):
            start = stream.record(timing=True)
            stream.launch(kernel, (n, n), reads={"a": a, "b": b}, writes=c, scalars={"n": n})
            return stream.record(timing=True).elapsed_since(start)

        times = {}
        for tile in (2, 4, 8, 16, 32):
            if tile * tile <= dev.limits.max_workgroup_invocations:
                kernel = dev.kernel(
                    slang=SLANG, python=product, constants={"TILE": tile}, order="C"
                )
                c.fill(0)
                times[tile] = min(seconds_for(kernel) for _ in range(3))
                print(f"Tiles of {tile:2}, as {kernel.form}: {times[tile] * 1e3:8.2f} ms")
                if not np.allclose(c.numpy(), arrays[0] @ arrays[1], atol=1e-5 * n):
                    sys.exit("The product differs from NumPy's.")
        print(f"The best on {dev.info.id} is {min(times, key=times.get)}. All match NumPy's.")


if __name__ == "__main__":
    try:
        main()
    except hal.HalError as error:
        sys.exit(str(error))
