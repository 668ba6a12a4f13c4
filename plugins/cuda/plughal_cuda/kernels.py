"""A loaded kernel: what it takes, and how a launch lays that out."""

import ctypes
import dataclasses
import itertools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal.plugin import Binding, Buffer, Interface, Reflected, Scalar
from plughal_cuda.compiler import Compiled

if TYPE_CHECKING:
    from plughal_cuda.api import Gpu

_SCALAR, _POINTER, _SPAN = range(3)
_THREADS, _WARP, _MAX_DEPTH = 256, 32, 64
#: A block may share more than this only once the driver has been told.
_UNASKED_SHARED_BYTES = 48 << 10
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
    #: A vector's, or else ().
    shape: tuple[int, ...]

    @classmethod
    def decode(cls, code: int) -> "_Parameter":
        kind, size = chr(code >> 8 & 0xFF), code >> 32
        typestr = None if kind == "V" else f"{kind}{size}"
        shape = (count,) if (count := code >> 5 & 7) else ()
        return cls(code & 0xF, bool(code & 0x10), typestr, size, code >> 16 & 0xFFFF, shape)

    def as_buffer(self, position: int, name: str | None) -> Buffer:
        dtype = None if self.typestr is None else np.dtype(self.typestr)
        items = "const " * self.is_const + (
            f"{self.size}-byte item" if dtype is None else dtype.name
        )
        return Buffer(
            binding=position,
            name=name or (f"span<{items}>" if self.form == _SPAN else f"{items}*"),
            writable=not self.is_const,
            dtype=dtype,
            stride=self.size,
            alignment=self.alignment,
        )


class Kernel(Reflected):
    #: For each tensor, the bytes by which the kernel counts its length.
    _units: list[int]

    def __init__(self, gpu: "Gpu", compiled: Compiled, entry: str) -> None:
        self._gpu, self._module = gpu, gpu.load(compiled.image)
        try:
            self._function = gpu.function(self._module, compiled.symbol)
            most, self._shared_bytes = gpu.needs_of(self._function)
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
        self._allowed_bytes = _UNASKED_SHARED_BYTES - self._shared_bytes

    def _lay_out(self, positions: list[int], formats: list[str]) -> None:
        """Point each parameter at its place in one buffer, which a launch fills in one call."""
        self._packer = struct.Struct("=" + "".join(formats))
        self._values = (ctypes.c_uint64 * (self._packer.size // 8 + 1))()
        self._pointers = (ctypes.c_void_p * len(positions))()
        offsets = itertools.accumulate((struct.calcsize(f"={each}") for each in formats), initial=0)
        for position, offset in zip(positions, offsets):
            self._pointers[position] = ctypes.addressof(self._values) + offset
        self._parameters = ctypes.addressof(self._pointers) if positions else 0

    def _block_for(self, size: Sequence[int]) -> tuple[int, int, int]:
        x = min(size[0], self._threads, _THREADS if size[1] == size[2] == 1 else _WARP)
        y = min(size[1], self._threads // x)
        return x, y, min(size[2], self._threads // (x * y), _MAX_DEPTH)

    def launch(self, stream: int, size: Sequence[int], values: Any, shared_bytes: int = 0) -> None:
        """`values` has an address and a length for each tensor, and then the scalars."""
        self._packer.pack_into(self._values, 0, *values)
        block = self._block or self._block_for(size)
        grid = [-(-total // each) for total, each in zip(size, block)]
        if shared_bytes > self._allowed_bytes:
            self._gpu.allow_shared_bytes(self._function, shared_bytes)
            self._allowed_bytes = shared_bytes
        self._gpu.launch(self._function, grid, block, shared_bytes, stream, self._parameters)

    def values_for(self, bindings: Sequence[Binding], scalars: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for binding, unit in zip(bindings, self._units):
            values += (binding[0].address or 0) + binding[1], binding[2] // unit
        return [*values, *scalars]

    def destroy(self) -> None:
        self._gpu.unload(self._module)


class CudaKernel(Kernel):
    """Every tensor is an address and a length. A plain pointer reads only the first."""

    def __init__(self, gpu: "Gpu", compiled: Compiled, entry: str, is_builtin: bool) -> None:
        """A built-in kernel may take a struct, as bytes."""
        parameters = list(enumerate(map(_Parameter.decode, compiled.parameters)))
        tensors = [(at, each) for at, each in parameters if each.form != _SCALAR]
        scalars = [(at, each) for at, each in parameters if each.form == _SCALAR]
        members: list[Scalar] = []
        formats, end = [], 0
        for position, scalar in scalars:
            if scalar.typestr is None and not is_builtin:
                raise ValueError(
                    f"Parameter {position} of {entry}, counting from 0, is of a type that a launch "
                    "cannot give. Use a pointer, a hal::span, a bool, an integer type other than "
                    "plain char, a float, a double or a vector such as float4."
                )
            count, dtype = math.prod(scalar.shape), np.dtype(scalar.typestr or "V")
            formats.append(_FORMATS.get(str(scalar.typestr), f"{scalar.size}s") * count)
            offsets = tuple(range(end, end := end + count * scalar.size, scalar.size))
            name = compiled.names[position] or f"#{position}"
            members.append(Scalar(name=name, dtype=dtype, shape=scalar.shape, offsets=offsets))
        self._lay_out([at for at, _ in tensors + scalars], ["QQ"] * len(tensors) + formats)
        self._units = [each.size for _, each in tensors]
        super().__init__(gpu, compiled, entry)
        self.interface = Interface(
            entry=entry,
            buffers=tuple(each.as_buffer(at, compiled.names[at]) for at, each in tensors),
            scalars=struct.Struct("=" + "".join(formats)),
            scalar_names=tuple(f"{m.dtype.name} {m.name}" for m in members for _ in m.offsets),
            members=tuple(members),
            workgroup=self._block or self._block_for((_THREADS, _THREADS, 1)),
            is_workgroup_fixed=self._block is not None,
            shared_bytes=self._shared_bytes,
        )


class SlangKernel(Kernel):
    """Its one parameter is all of a launch's bytes."""

    def __init__(self, gpu: "Gpu", compiled: Compiled, interface: Interface) -> None:
        self._units = [1] * len(interface.buffers)
        self._lay_out([0], ["QQ" * len(self._units) + interface.scalars.format.lstrip("=")])
        super().__init__(gpu, compiled._replace(block=interface.workgroup), interface.entry)
        self.interface = dataclasses.replace(interface, shared_bytes=self._shared_bytes)
