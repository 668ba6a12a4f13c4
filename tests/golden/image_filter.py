"""Draw a photograph as a cartoon in five kernels, on whichever device is configured.

    python examples/image_filter.py                      # the best device that there is
    HAL_BACKEND=vulkan python examples/image_filter.py   # needs glslang, for the GLSL
    HAL_BACKEND=cuda python examples/image_filter.py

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

# Each stage has a NumPy form, which sees whole arrays, and GLSL and CUDA ones for one pixel.
GLSL_HEADER = """#version 450
layout(local_size_x = 16, local_size_y = 8) in;
layout(push_constant) uniform Scalars { int width; int height; int setting; };
int at(ivec2 p) { return clamp(p.y, 0, height - 1) * width + clamp(p.x, 0, width - 1); }
void pixel(ivec2 p);
void main() {
    ivec2 p = ivec2(gl_GlobalInvocationID.xy);
    if (p.x < width && p.y < height) pixel(p);
}
"""
CUDA_HEADER = """
#define SCALARS int width, int height, int setting
#define AT(x, y) (max(0, min(y, height - 1)) * width + max(0, min(x, width - 1)))
#define PIXEL \\
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y; \\
    if (x >= width || y >= height) return
"""


def shifted(image, right, down):
    """Each pixel's neighbour. The edges repeat."""
    rows, columns = (np.arange(size) for size in image.shape)
    return image.take(rows + down, 0, mode="clip").take(columns + right, 1, mode="clip")


def grey(colour, out, width, height, _):
    out[...] = colour[..., :3] @ np.array([77, 150, 29]) >> 8


GREY_GLSL = """
layout(binding = 0) readonly buffer Colour { uint colour[]; };
layout(binding = 1) writeonly buffer Out { int result[]; };
void pixel(ivec2 p) {
    uint c = colour[at(p)];
    result[at(p)] = int(77 * (c & 255) + 150 * (c >> 8 & 255) + 29 * (c >> 16 & 255)) >> 8;
}
"""
GREY_CUDA = """
__global__ void grey(const uchar4* colour, int* out, SCALARS) {
    PIXEL;
    uchar4 c = colour[AT(x, y)];
    out[AT(x, y)] = (77 * c.x + 150 * c.y + 29 * c.z) >> 8;
}
"""


def blur(image, out, width, height, vertical):
    taps = enumerate((1, 4, 6, 4, 1), start=-2)
    out[...] = sum(w * shifted(image, i * (1 - vertical), i * vertical) for i, w in taps) >> 4


BLUR_GLSL = """
layout(binding = 0) readonly buffer Image { int image[]; };
layout(binding = 1) writeonly buffer Out { int result[]; };
void pixel(ivec2 p) {
    const int weights[] = {1, 4, 6, 4, 1};
    int sum = 0;
    for (int i = -2; i <= 2; i++)
        sum += weights[i + 2] * image[at(p + i * ivec2(1 - setting, setting))];
    result[at(p)] = sum >> 4;
}
"""
BLUR_CUDA = """
__global__ void blur(const int* image, int* out, SCALARS) {
    PIXEL;
    const int weights[] = {1, 4, 6, 4, 1};
    int sum = 0;
    for (int i = -2; i <= 2; i++)
        sum += weights[i + 2] * image[AT(x + i * (1 - setting), y + i * setting)];
    out[AT(x, y)] = sum >> 4;
}
"""


def edges(image, out, width, height, _):
    taps = ((-1, 1), (0, 2), (1, 1))
    across = sum(w * (shifted(image, 1, i) - shifted(image, -1, i)) for i, w in taps)
    down = sum(w * (shifted(image, i, 1) - shifted(image, i, -1)) for i, w in taps)
    out[...] = abs(across) + abs(down)


EDGES_GLSL = """
layout(binding = 0) readonly buffer Image { int image[]; };
layout(binding = 1) writeonly buffer Out { int result[]; };
void pixel(ivec2 p) {
    ivec2 slope = ivec2(0);
    for (int i = -1; i <= 1; i++) {
        slope.x += (2 - abs(i)) * (image[at(p + ivec2(1, i))] - image[at(p + ivec2(-1, i))]);
        slope.y += (2 - abs(i)) * (image[at(p + ivec2(i, 1))] - image[at(p + ivec2(i, -1))]);
    }
    result[at(p)] = abs(slope.x) + abs(slope.y);
}
"""
EDGES_CUDA = """
__global__ void edges(const int* image, int* out, SCALARS) {
    PIXEL;
    int across = 0, down = 0;
    for (int i = -1; i <= 1; i++) {
        across += (2 - abs(i)) * (image[AT(x + 1, y + i)] - image[AT(x - 1, y + i)]);
        down += (2 - abs(i)) * (image[AT(x + i, y + 1)] - image[AT(x + i, y - 1)]);
    }
    out[AT(x, y)] = abs(across) + abs(down);
}
"""


def ink(edge, colour, width, height, threshold):
    light = np.clip(256 - 6 * (edge - threshold), 0, 256)
    colour[..., :3] = (colour[..., :3] & 0xE0 | 0x1F) * light[..., None] >> 8


INK_GLSL = """
layout(binding = 0) readonly buffer Edge { int edge[]; };
layout(binding = 1) buffer Colour { uint colour[]; };
void pixel(ivec2 p) {
    uint c = colour[at(p)], light = clamp(256 - 6 * (edge[at(p)] - setting), 0, 256);
    uvec3 rgb = (uvec3(c, c >> 8, c >> 16) & 0xE0 | 0x1F) * light >> 8;
    colour[at(p)] = rgb.r | rgb.g << 8 | rgb.b << 16 | c & 0xFF000000;
}
"""
INK_CUDA = """
__global__ void ink(const int* edge, uchar4* colour, SCALARS) {
    PIXEL;
    int light = max(0, min(256 - 6 * (edge[AT(x, y)] - setting), 256));
    auto shade = [=](unsigned char value) { return (value & 0xE0 | 0x1F) * light >> 8; };
    uchar4& c = colour[AT(x, y)];
    c.x = shade(c.x), c.y = shade(c.y), c.z = shade(c.z);
}
"""

#: The forms of each stage, the plane that it reads, the one that it writes, and its setting.
STAGES = [
    (grey, GREY_GLSL, GREY_CUDA, "colour", "a", 0),
    (blur, BLUR_GLSL, BLUR_CUDA, "a", "b", 0),
    (blur, BLUR_GLSL, BLUR_CUDA, "b", "a", 1),
    (edges, EDGES_GLSL, EDGES_CUDA, "a", "b", 0),
    (ink, INK_GLSL, INK_CUDA, "b", "colour", 50),
]


def on_device(dev, picture):
    height, width, _ = picture.shape
    planes = {name: dev.empty((height, width), "i4", kind="storage") for name in "ab"}
    planes["colour"] = dev.put(picture)
    stream = dev.stream()
    for python, glsl, cuda, source, target, setting in STAGES:
        stream.launch(
            dev.kernel(python=python, glsl=GLSL_HEADER + glsl, cuda=CUDA_HEADER + cuda),
            (width, height),
            reads=planes[source],
            writes=planes[target],
            scalars=[width, height, setting],
        )
    return planes["colour"].numpy()  # no barrier above, and no wait here


def with_numpy(picture):
    height, width, _ = picture.shape
    planes = {name: np.empty((height, width), "i4") for name in "ab"} | {"colour": picture.copy()}
    for python, _, _, source, target, setting in STAGES:
        python(planes[source], planes[target], width, height, setting)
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
        result = on_device(dev, picture)
    write_png(options.out, result)
    print(f"Wrote {options.out}: {len(STAGES)} stages on {dev.info.id} ({dev.info.name}).")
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
