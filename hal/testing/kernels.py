"""The suite's kernels, in each form. All but `saxpy` work on uint32, whose results are exact."""

from typing import Any

import numpy as np

from hal.device.device import Device
from hal.device.kernel import Kernel
from hal.tree.arrays import Array

#: A backend that takes one of these can run them.
FORMS = frozenset(("python", "spirv"))


def add(a: Array, b: Array, out: Array, factor: int) -> None:
    out[...] = a * np.uint32(factor) + b


def step(state: Array, increment: int) -> None:
    state[...] = state * np.uint32(3) + np.uint32(increment)


def saxpy(x: Array, y: Array, count: int, scale: float) -> None:
    y[:count] += np.float32(scale) * x[:count]


def coordinates(out: Array, width: int, height: int, depth: int) -> None:
    z, y, x = np.indices((depth, height, width))
    out[...] = x + 100 * y + 10_000 * z


def lengths(a: Array, b: Array, out: Array) -> None:
    out[...] = a.size, b.size


_GLSL = {
    add: """
        layout(local_size_x = 64) in;
        layout(binding = 0) writeonly buffer Out { uint result[]; };
        layout(binding = 2) readonly buffer A { uint a[]; };
        layout(binding = 5) readonly buffer B { uint b[]; };
        layout(push_constant) uniform Scalars { uint factor; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < result.length()) result[i] = a[i] * factor + b[i];
        }""",
    step: """
        layout(local_size_x = 64) in;
        layout(binding = 0) buffer State { uint state[]; };
        layout(push_constant) uniform Scalars { uint increment; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < state.length()) state[i] = state[i] * 3 + increment;
        }""",
    saxpy: """
        layout(local_size_x = 32) in;
        layout(binding = 0) readonly buffer X { float x[]; };
        layout(binding = 1) buffer Y { float y[]; };
        layout(push_constant) uniform Scalars { int count; float scale; };
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < count) y[i] += scale * x[i];
        }""",
    coordinates: """
        layout(local_size_x = 4, local_size_y = 2, local_size_z = 2) in;
        layout(binding = 0) writeonly buffer Out { uint result[]; };
        layout(push_constant) uniform Scalars { uvec3 size; };
        void main() {
            uvec3 at = gl_GlobalInvocationID;
            if (all(lessThan(at, size)))
                result[(at.z * size.y + at.y) * size.x + at.x] = at.x + 100 * at.y + 10000 * at.z;
        }""",
    lengths: """
        layout(local_size_x = 1) in;
        layout(binding = 0) readonly buffer A { uint a[]; };
        layout(binding = 1) readonly buffer B { uint b[]; };
        layout(binding = 2) writeonly buffer Out { uint result[2]; };
        void main() { result[0] = a.length(); result[1] = b.length(); }""",
}
_FORMS: dict[str, dict[str, Any]] = {
    function.__name__: {"python": function, "glsl": f"#version 450\n{glsl}"}
    for function, glsl in _GLSL.items()
}


class Kernels(dict[str, Kernel]):
    """A device's kernels by name, each made when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __missing__(self, name: str) -> Kernel:
        return self.setdefault(name, self._device.kernel(**_FORMS[name]))
