"""The suite's kernels, in each form. All but `saxpy` work on uint32, whose results are exact."""

import ctypes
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


def transpose(matrix: Array, out: Array, rows: int, columns: int) -> None:
    """Reads a matrix in Fortran order."""
    out[...] = matrix


def keep_odd(values: Array, out: Array, sizes: Array, excess: int) -> None:
    kept = values[values % 2 == 1]
    out[: len(kept)], sizes[0] = kept, len(kept) + excess


def step_all(table: Array, increment: int, depth: int) -> None:
    """`step` on each tensor of an index table, whose tensors are all `depth` tables down."""
    for address, nbytes in table.tolist():
        memory = np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)
        if depth:
            step_all(memory.view(np.uint64).reshape(-1, 2), increment, depth - 1)
        else:
            step(memory.view(np.uint32), increment)


_GLSL = {
    transpose: """
        layout(local_size_x = 8, local_size_y = 8) in;
        layout(binding = 0) readonly buffer Matrix { uint matrix[]; };
        layout(binding = 1) writeonly buffer Out { uint result[]; };
        layout(push_constant) uniform Scalars { uint rows; uint columns; };
        void main() {
            uint row = gl_GlobalInvocationID.x, column = gl_GlobalInvocationID.y;
            if (row < rows && column < columns)
                result[row * columns + column] = matrix[column * rows + row];
        }""",
    keep_odd: """
        layout(local_size_x = 1) in;
        layout(binding = 0) readonly buffer Values { uint values[]; };
        layout(binding = 1) writeonly buffer Out { uint result[]; };
        layout(binding = 2) writeonly buffer Sizes { int sizes[]; };
        layout(push_constant) uniform Scalars { int excess; };
        void main() {
            int count = 0;
            for (int i = 0; i < values.length(); i++)
                if (values[i] % 2 == 1) result[count++] = values[i];
            sizes[0] = count + excess;
        }""",
    step_all: """
        #extension GL_EXT_buffer_reference : require
        #extension GL_EXT_buffer_reference_uvec2 : require
        layout(local_size_x = 32) in;
        struct Row { uvec2 address; uvec2 nbytes; };
        layout(buffer_reference, buffer_reference_align = 4) buffer Items { uint items[]; };
        layout(buffer_reference, buffer_reference_align = 16) buffer Inner { Row rows[]; };
        layout(binding = 0) buffer Table { Row table[]; };
        layout(push_constant) uniform Scalars { uint increment; uint depth; };
        void update(uvec2 address, uint nbytes) {
            Items leaf = Items(address);
            for (uint i = gl_LocalInvocationID.x; i < nbytes / 4; i += 32)
                leaf.items[i] = leaf.items[i] * 3 + increment;
        }
        void main() {
            uvec2 address = table[gl_WorkGroupID.y].address;
            uint nbytes = table[gl_WorkGroupID.y].nbytes.x;
            if (depth == 0) update(address, nbytes);
            else for (uint i = 0; i < nbytes / 16; i++)
                update(Inner(address).rows[i].address, Inner(address).rows[i].nbytes.x);
        }""",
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
