"""The suite's kernels, in each form. All but `saxpy` work on uint32, whose results are exact."""

import ctypes
from typing import Any

import numpy as np

from hal.device.device import Device
from hal.device.kernel import Kernel
from hal.testing import sources
from hal.tree.arrays import Array

#: A backend that takes one of these can run them.
FORMS = frozenset(("python", "spirv", "cuda"))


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


_FORMS: dict[str, dict[str, Any]] = {
    name: {
        "python": globals()[name],
        "glsl": sources.GLSL_HEADER + sources.GLSL[name],
        "cuda": sources.CUDA_HEADER + sources.CUDA[name],
    }
    for name in sources.GLSL
}


class Kernels(dict[str, Kernel]):
    """A device's kernels by name, each made when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __missing__(self, name: str) -> Kernel:
        return self.setdefault(name, self._device.kernel(**_FORMS[name]))
