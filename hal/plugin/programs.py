"""A kernel's code, and what the core has read from it."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Scalar:
    """A number, a vector, a matrix or an array, which a launch gives by value."""

    name: str
    dtype: np.dtype[Any]
    #: A matrix has its rows first, however it is stored.
    shape: tuple[int, ...] = ()
    #: Where each of its numbers is packed, in C order.
    offsets: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """A tensor that a kernel takes. In SPIR-V, it is a buffer in descriptor set 0."""

    #: Its binding, or its place among the parameters.
    binding: int
    name: str
    writable: bool
    #: The size of its members that have a fixed size.
    min_bytes: int = 0
    #: The type of all of its numbers, or None if they differ.
    dtype: np.dtype[Any] | None
    #: The size of one element of its final array or, if it has none, the size of the whole buffer.
    stride: int
    #: Whether it ends in an array of no fixed length. `is_padded` says whether there are gaps
    #: between the elements of that array.
    is_open_ended: bool = True
    is_padded: bool = False
    #: What its address must be a multiple of, besides the device's own alignment.
    alignment: int = 1
    #: The other names by which a launch may give it.
    aliases: tuple[str, ...] = ()
    #: Where the source declares it, for messages, if not at `binding`.
    origin: str | None = None
    #: In SPIR-V, a uniform block reaches only a backend that has the feature "uniform_blocks".
    is_uniform: bool = False
    #: The members of a uniform block. If a launch gives them as scalars, the core packs and binds
    #: them.
    members: tuple[Scalar, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Constant:
    """A value that is fixed when the kernel is made."""

    #: A constant may lack a name or an id.
    name: str | None
    id: int | None
    dtype: np.dtype[Any]
    #: None if only the compiler knows it.
    value: bool | int | float | None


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
    #: The vectors, matrices and arrays that the numbers of `scalars` form. If this is left out,
    #: each number is a scalar of its own.
    members: tuple[Scalar, ...] = ()
    #: False if the backend shapes a workgroup for each launch, of which `workgroup` is an example.
    is_workgroup_fixed: bool = True
    #: The workgroup memory that it declares, without padding.
    shared_bytes: int = 0
    constants: tuple[Constant, ...] = ()

    # For SPIR-V only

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
class Source:
    """Source text, with all that a C-like preprocessor needs."""

    text: str
    #: What errors should call it: its file, if it came from one.
    name: str
    #: The folders of included files, in order. Its own file's comes first.
    include: tuple[str, ...] = ()
    #: Each macro's name and text.
    macros: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Program:
    """One form of a kernel."""

    #: The argument of `Device.kernel` that gave it. GLSL arrives compiled, as "spirv", and so does
    #: Slang, unless the backend has a `slang_target`.
    form: str
    #: A function for "python", checked bytes for "spirv", the target's source text for "slang",
    #: and otherwise what the user gave.
    code: Any
    #: The name of the entry point, if the user gave one.
    entry: str | None = None
    #: For "spirv" and "slang" only.
    interface: Interface | None = None
    #: Set for a backend that `preprocesses`, when the form is one of its own. Its text is `code`.
    source: Source | None = None
