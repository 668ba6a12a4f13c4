"""Draw a photograph as a cartoon in five kernels, on whichever device is configured.

    pip install ".[slang]"
    python examples/image_filter.py                      # the best device that there is
    HAL_BACKEND=vulkan python examples/image_filter.py

Each stage is one Slang file in filters/, for the CPU, Vulkan and CUDA alike. Its NumPy form here
checks the result, and serves on the CPU where there is no Slang or no C++ compiler.

The default picture is "Chelsea the cat" by Stefan van der Walt (CC0), from scikit-image. Naming
another one needs Pillow. The arithmetic is all in integers, so every device gives the same pixels.
"""

import argparse
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

import hal


def shifted(image, right, down):
    """Each pixel's neighbour. The edges repeat."""
    rows, columns = (np.arange(size) for size in image.shape)
    return image.take(rows + down, 0, mode="clip").take(columns + right, 1, mode="clip")


def grey(colour, result, size):
    result[...] = colour[..., :3] @ np.array([77, 150, 29]) >> 8


def blur(image, result, size, step):
    taps = enumerate((1, 4, 6, 4, 1), start=-2)
    result[...] = sum(w * shifted(image, i * step[0], i * step[1]) for i, w in taps) >> 4


def edges(image, result, size):
    taps = ((-1, 1), (0, 2), (1, 1))
    across = sum(w * (shifted(image, 1, i) - shifted(image, -1, i)) for i, w in taps)
    down = sum(w * (shifted(image, i, 1) - shifted(image, i, -1)) for i, w in taps)
    result[...] = abs(across) + abs(down)


def ink(edge, colour, size, threshold):
    light = np.clip(256 - 6 * (edge - threshold), 0, 256)
    colour[..., :3] = (colour[..., :3] & 0xE0 | 0x1F) * light[..., None] >> 8


#: Each stage, the plane that it reads, the one that it writes, and its own scalars.
STAGES = [
    (grey, "colour", "a", {}),
    (blur, "a", "b", {"step": (1, 0)}),
    (blur, "b", "a", {"step": (0, 1)}),
    (edges, "a", "b", {}),
    (ink, "b", "colour", {"threshold": 50}),
]


def kernels_for(dev):
    folder = Path(__file__).with_name("filters")
    return {
        stage: dev.kernel(slang=folder / f"{stage.__name__}.slang", python=stage)
        for stage in (grey, blur, edges, ink)
    }


def on_device(dev, kernels, picture):
    height, width, _ = picture.shape
    planes = {name: dev.empty((height, width), "i4", kind="storage") for name in "ab"}
    planes["colour"] = dev.put(picture)
    stream, size = dev.stream(), (width, height)
    for stage, source, target, scalars in STAGES:
        stream.launch(
            kernels[stage],
            size,
            reads=planes[source],
            writes=planes[target],
            scalars={"size": size, **scalars},
        )
    return planes["colour"].numpy()  # no barrier above, and no wait here


def with_numpy(picture):
    height, width, _ = picture.shape
    planes = {name: np.empty((height, width), "i4") for name in "ab"} | {"colour": picture.copy()}
    for stage, source, target, scalars in STAGES:
        stage(planes[source], planes[target], (width, height), **scalars)
    return planes["colour"]


def read_picture(path):
    if path is None:
        with np.load(Path(__file__).with_name("chelsea.npz")) as file:
            return np.pad(file["rgb"], [(0, 0), (0, 0), (0, 1)], constant_values=255)
    from PIL import Image

    with Image.open(path) as image:
        return np.asarray(image.convert("RGBA"))


def write_png(path, picture):
    height, width, _ = picture.shape
    rows = np.pad(picture.reshape(height, -1), [(0, 0), (1, 0)])  # a 0 means no filter
    header = struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("cartoon.png"))
    options = parser.parse_args()
    picture = read_picture(options.picture)
    with hal.open() as dev:
        kernels = kernels_for(dev)
        result = on_device(dev, kernels, picture)
    write_png(options.out, result)
    where = f"{dev.info.id} ({dev.info.name}), as {kernels[grey].form}"
    print(f"Wrote {options.out}: {len(STAGES)} stages on {where}.")
    if wrong := np.count_nonzero((result != with_numpy(picture)).any(axis=2)):
        sys.exit(f"{wrong} pixels differ from NumPy's.")
    print("Every pixel matches NumPy's.")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. Install it with: pip install ".[examples]"')
    except (hal.HalError, OSError) as error:
        sys.exit(str(error))
