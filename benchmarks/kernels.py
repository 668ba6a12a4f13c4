"""Views with strides, Slang beside GLSL and NumPy, and the cache of compiled kernels."""

import functools
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import hal
from benchmarks.timing import Contender, check_equal, expect_faster, expect_within, race, report

_ROOT = Path(__file__).parent.parent
#: The blur of the image filter, line for line.
_BLUR_GLSL = """#version 450
layout(local_size_x = 64, local_size_y = 2) in;
layout(binding = 0) readonly buffer Image { int image[]; };
layout(binding = 1) writeonly buffer Out { int result[]; };
layout(push_constant) uniform Scalars { ivec2 size; ivec2 step; };
int at(ivec2 p) { return clamp(p.y, 0, size.y - 1) * size.x + clamp(p.x, 0, size.x - 1); }
void main() {
    ivec2 p = ivec2(gl_GlobalInvocationID.xy);
    if (p.x >= size.x || p.y >= size.y) return;
    int near = image[at(p - step)] + image[at(p + step)];
    int far = image[at(p - 2 * step)] + image[at(p + 2 * step)];
    result[at(p)] = (6 * image[at(p)] + 4 * near + far) >> 4;
}
"""
_BLUR_SLANG = _ROOT / "examples/filters/blur.slang"
_FIRST_KERNEL = """
import pathlib, sys, time, hal
backend, form, path = sys.argv[1:]
with hal.open(backend) as dev:
    start = time.perf_counter()
    dev.kernel(**{form: pathlib.Path(path)})
    print(time.perf_counter() - start)
"""


@functools.cache
def _example() -> dict[str, Any]:
    return runpy.run_path(str(_ROOT / "examples/image_filter.py"))


def _waited(name: str, device: hal.Device, command: Any, out: hal.Tensor, right: Any) -> Contender:
    def run() -> None:
        command()
        device.synchronize()

    def finish(_: None) -> None:
        check_equal(out.numpy(), right)
        out.fill(0)
        device.synchronize()

    return Contender(name, run, finish)


def strided_copies(rounds: int) -> None:
    array = np.random.default_rng(0).random((2048, 2048), "f4")
    for backend in ("shm", "vulkan"):
        with hal.open(backend) as device:
            tensor = device.put(array)

            def copying(name: str, source: Any, out: Any, right: Any) -> Contender:
                return _waited(name, out.device, lambda: out.copy_from(source), out, right)

            whole = copying("a plain copy", tensor, device.empty_like(tensor), array)
            column = copying("plughal", tensor[:, 7], device.empty(2048, "f4"), array[:, 7])
            turned = copying("plughal", tensor, tensor.copy("F"), array)
            for title, ours, factor in (("One column", column, 1), ("To F order", turned, 4)):
                times = race([ours, whole], rounds, 3)
                report(f"{title}, of 2048 x 2048 float32 on {backend}", times)
                expect_within(times, factor, "a plain copy")


def slang_blur(rounds: int) -> None:
    for height, width, repeats in ((1080, 1920, 2), (8, 8, 300)):
        image = np.random.default_rng(0).integers(0, 256, (height, width), "i4")
        _example()["blur"](image, right := np.empty_like(image), None, (1, 0))
        with hal.open("vulkan") as device:
            source, stream, contenders = device.put(image), device.stream(), []
            for name, form in {
                "plughal": {"slang": _BLUR_SLANG},
                "GLSL": {"glsl": _BLUR_GLSL},
            }.items():
                out = device.empty_like(source)
                given = {"reads": source, "writes": out, "scalars": [width, height, 1, 0]}
                launch = functools.partial(
                    stream.launch, device.kernel(**form), (width, height), **given
                )
                contenders.append(_waited(name, device, launch, out, right))
            times = race(contenders, rounds, repeats)
        report(f"A blur of {width} x {height} in Slang, on Vulkan", times)
        expect_within(times, 1.1, "GLSL")


def slang_filter(rounds: int) -> None:
    example = _example()
    cat = example["read_picture"](None)
    for picture in (cat, np.tile(cat, (4, 5, 1))[:1080, :1920].copy()):
        check = functools.partial(check_equal, expected=example["with_numpy"](picture))
        with hal.open("shm") as device:
            kernels = example["kernels_for"](device)
            assert {kernel.form for kernel in kernels.values()} == {"slang"}
            ours = functools.partial(example["on_device"], device, kernels, picture)
            theirs = functools.partial(example["with_numpy"], picture)
            times = race(
                [Contender("plughal", ours, check), Contender("NumPy", theirs, check)], rounds, None
            )
        report(f"The image filter in Slang, on shm, {picture.shape[1]} x {picture.shape[0]}", times)
        expect_faster(times, 3, "NumPy")


class _NewProcess:
    """It times its first `Device.kernel`, with a cache that is kept, or else empty."""

    def __init__(self, name: str, cache: str | None, *arguments: Any) -> None:
        self.name, self._cache, self._arguments = name, cache, arguments

    def turn(self, repeats: int) -> float:
        with tempfile.TemporaryDirectory() as empty:
            folders = dict.fromkeys(
                ("HAL_CACHE_DIR", "MESA_SHADER_CACHE_DIR"), self._cache or empty
            )
            # An installed package has its bytecode, which a clone may be kept from writing.
            folders |= {"PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, "-c", _FIRST_KERNEL, *map(str, self._arguments)]
            return float(subprocess.check_output(command, env=os.environ | folders))


def cached_kernels(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        (glsl := Path(cache, "blur.comp")).write_text(_BLUR_GLSL)
        for case in (
            ("shm", "slang", _BLUR_SLANG),
            ("vulkan", "slang", _BLUR_SLANG),
            ("vulkan", "glsl", glsl),
        ):
            times = race(
                [_NewProcess("plughal", cache, *case), _NewProcess("compiling", None, *case)],
                rounds,
            )
            report(f"A cached kernel in a new process: {case[1]} on {case[0]}", times)
            expect_faster(times, 10, "compiling")
