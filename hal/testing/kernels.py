"""The suite's kernels, in each form. All but `saxpy` work on uint32, whose results are exact."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.kernel import Kernel
from hal.testing import sources
from hal.tree.arrays import Array

#: A backend that takes one of these can run them.
FORMS = frozenset(("python", "spirv", "cuda"))
#: What each does. Its arguments are `reads`, then `writes`, then `scalars`, and all are uint32
#: unless it says otherwise. A launch's size may be rounded up, so each checks its bounds.
KERNELS = {
    "add": "Reads a and b, writes out, takes factor: out[i] = a[i] * factor + b[i] for all of out.",
    "step": "Writes state, takes increment: state[i] = state[i] * 3 + increment for all of state.",
    "saxpy": "Reads float32 x, writes float32 y, takes int32 count and float32 scale: "
    "y[i] += scale * x[i] for i below count.",
    "coordinates": "Writes out, takes width, height and depth, which are also the launch's size: "
    "out[(z * height + y) * width + x] = x + 100 * y + 10000 * z.",
    "lengths": "Reads a and b, writes out, in one invocation: out[0] and out[1] are their lengths.",
    "transpose": "Reads matrix, writes out, takes rows and columns, which are also the launch's "
    "size: out[row * columns + column] = matrix[column * rows + row].",
    "keep_odd": "Reads values, writes out and int32 sizes, takes int32 excess, in one invocation: "
    "out starts with the odd values, in order, and sizes[0] is their count plus excess.",
    "step_all": "Writes an index table, takes increment and depth, with a size of (32, rows): "
    "step on each tensor that is depth tables down. Only for memory that has addresses.",
}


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
    for name in KERNELS
}
_FORMS["transpose"]["order"] = {"matrix": "F"}


class UntestedError(Exception):
    """The backend runs kernels, but the suite has none that it can run."""


def forms_for(device: Device) -> Mapping[str, Mapping[str, Any]]:
    """The arguments of `Device.kernel` for each of the suite's kernels that the device can run."""
    backend = inner_of(device).hooks.owner
    return {
        **(_FORMS if FORMS.intersection(backend.kernel_forms) else {}),
        **backend.conformance_kernels,
    }


class Kernels(dict[str, Kernel]):
    """A device's kernels by name, each made when it is first asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __missing__(self, name: str) -> Kernel:
        if name not in (forms := forms_for(self._device)):
            raise UntestedError(
                f"UNTESTED: the backend of {self._device.info.id} has kernel hooks, but takes none "
                f"of the forms {sorted(FORMS)}, and its conformance_kernels lacks {name!r}. "
                f"{KERNELS[name]}"
            )
        return self.setdefault(name, self._device.kernel(**forms[name]))
