"""A loaded kernel: what it takes, and how a launch lays that out."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal.plugin import Buffer, Interface, Reflected
from plughal_cuda.compiler import Compiled

if TYPE_CHECKING:
    from plughal_cuda.api import Gpu

_SCALAR, _POINTER, _SPAN = range(3)
_THREADS, _WARP, _MAX_DEPTH = 256, 32, 64
_FORMATS = {"b1": "?", "f4": "f", "f8": "d"} | {
    f"{kind}{1 << power}": letter
    for kind, letters in (("i", "bhiq"), ("u", "BHIQ"))
    for power, letter in enumerate(letters)
}


class _Parameter(NamedTuple):
    """The type that a parameter has, or points to."""

    form: int
    is_const: bool
    #: NumPy's name for it, or None if it is no plain number.
    typestr: str | None
    size: int
    alignment: int

    @classmethod
    def decode(cls, code: int) -> "_Parameter":
        kind, size = chr(code >> 8 & 0xFF), code >> 32
        typestr = None if kind == "V" else f"{kind}{size}"
        return cls(code & 0xF, bool(code & 0xF0), typestr, size, code >> 16 & 0xFFFF)

    def as_buffer(self, position: int) -> Buffer:
        dtype = None if self.typestr is None else np.dtype(self.typestr)
        items = "const " * self.is_const + (
            f"{self.size}-byte item" if dtype is None else dtype.name
        )
        return Buffer(
            binding=position,
            name=f"span<{items}>" if self.form == _SPAN else f"{items}*",
            writable=not self.is_const,
            dtype=dtype,
            stride=self.size,
            alignment=self.alignment,
        )


class Kernel(Reflected):
    def __init__(self, gpu: "Gpu", compiled: Compiled, entry: str, is_builtin: bool) -> None:
        """A built-in kernel may take a struct, as bytes."""
        parameters = list(enumerate(map(_Parameter.decode, compiled.parameters)))
        tensors = [(at, each) for at, each in parameters if each.form != _SCALAR]
        scalars = [(at, each) for at, each in parameters if each.form == _SCALAR]
        for position, scalar in scalars:
            if scalar.typestr is None and not is_builtin:
                raise ValueError(
                    f"Parameter {position} of {entry}, counting from 0, is of a type that a launch "
                    "cannot give. Use a pointer, a hal::span, a bool, an integer type other than "
                    "plain char, a float or a double."
                )
        formats = [_FORMATS.get(str(each.typestr), f"{each.size}s") for _, each in scalars]
        self._lay_out([at for at, _ in tensors + scalars], ["QQ"] * len(tensors) + formats)
        self._gpu, self._module = gpu, gpu.load(compiled.image)
        try:
            self._function = gpu.function(self._module, compiled.symbol)
            most = gpu.max_threads(self._function)
            self._block, self._threads = compiled.block, min(most, _THREADS)
            if (block := self._block) and not (
                min(block) > 0 and math.prod(block) <= most and block[2] <= _MAX_DEPTH
            ):
                raise ValueError(
                    f"HAL_BLOCK is {block}, but a block of {entry} has from 1 to {most} threads, "
                    f"and at most {_MAX_DEPTH} along z."
                )
        except BaseException:
            self.destroy()
            raise
        self.interface = Interface(
            entry=entry,
            buffers=tuple(each.as_buffer(at) for at, each in tensors),
            scalars=struct.Struct("=" + "".join(formats)),
            scalar_names=tuple(np.dtype(each.typestr or "V").name for _, each in scalars),
            workgroup=self._block or self._block_for((_THREADS, _THREADS, 1)),
        )

    def _lay_out(self, positions: list[int], formats: list[str]) -> None:
        """Point each parameter at its place in one buffer, which a launch fills in one call.

        Every tensor is an address and a length there. A plain pointer reads only the first.
        """
        self._packer = struct.Struct("".join(formats))
        self._values = (ctypes.c_uint64 * (self._packer.size // 8 + 1))()
        self._pointers = (ctypes.c_void_p * len(positions))()
        for count, position in enumerate(positions, 1):
            offset = struct.calcsize("".join(formats[:count])) - struct.calcsize(formats[count - 1])
            self._pointers[position] = ctypes.addressof(self._values) + offset
        self._parameters = ctypes.addressof(self._pointers) if positions else 0

    def _block_for(self, size: Sequence[int]) -> tuple[int, int, int]:
        x = min(size[0], self._threads, _THREADS if size[1] == size[2] == 1 else _WARP)
        y = min(size[1], self._threads // x)
        return x, y, min(size[2], self._threads // (x * y), _MAX_DEPTH)

    def launch(self, stream: int, size: Sequence[int], values: Sequence[Any]) -> None:
        """`values` has an address and a length for each tensor, and then the scalars."""
        self._packer.pack_into(self._values, 0, *values)
        block = self._block or self._block_for(size)
        grid = [-(-total // each) for total, each in zip(size, block)]
        self._gpu.launch(self._function, grid, block, stream, self._parameters)

    def destroy(self) -> None:
        self._gpu.unload(self._module)
