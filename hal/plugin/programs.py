"""A kernel's code, and what the core has read from it."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """A tensor that a kernel takes. In SPIR-V, it is a storage buffer in descriptor set 0."""

    #: Its binding, or its place among the parameters.
    binding: int
    name: str
    writable: bool
    #: The size of its members that have a fixed size.
    min_bytes: int = 0
    #: The type of all of its numbers, or None if they differ.
    dtype: np.dtype[Any] | None
    #: The size of an element of the array that it ends in, or else its own.
    stride: int
    #: Does it end in an array of no fixed length, and do gaps lie between that one's elements?
    is_open_ended: bool = True
    is_padded: bool = False
    #: What its address must be a multiple of, besides the device's own alignment.
    alignment: int = 1


@dataclass(frozen=True, kw_only=True)
class Interface:
    """What a kernel takes, and what it needs of a device."""

    entry: str
    #: In order of binding.
    buffers: tuple[Buffer, ...]
    #: Packs a launch's scalars. For SPIR-V, the result is the push constants.
    scalars: struct.Struct
    #: Each scalar's type and name, such as "uint32 width".
    scalar_names: tuple[str, ...]
    workgroup: tuple[int, int, int]

    # For SPIR-V only

    #: The workgroup memory that it declares, without padding.
    shared_bytes: int = 0
    version: tuple[int, int] = (0, 0)
    #: The operands of its OpCapability and OpExtension instructions.
    capabilities: frozenset[int] = frozenset()
    extensions: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "scalars": self.scalars.format}  # a Struct does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, scalars=struct.Struct(state["scalars"]))


class Reflected:
    """The base of a backend's kernel that knows what it takes. The core checks launches by that."""

    interface: Interface


@dataclass(frozen=True, kw_only=True)
class Program:
    """One form of a kernel."""

    #: The argument of `Device.kernel` that gave it. GLSL arrives compiled, as "spirv".
    form: str
    #: A function for "python", checked bytes for "spirv", and otherwise what the user gave.
    code: Any
    #: The name of the entry point, if the user gave one.
    entry: str | None = None
    #: For "spirv" only.
    interface: Interface | None = None
