"""The objects that pass between the core and a backend."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

#: A flat, contiguous array of bytes.
Bytes: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.uint8]]"
#: "host" memory is mapped, "device" memory may be, and "storage" is never touched by the host.
Kind: TypeAlias = Literal["device", "host", "storage"]
#: One stretch of a copy: (source offset, target offset, size), in bytes.
Region: TypeAlias = tuple[int, int, int]
#: Identifies one version of a bundle. The first number is when it got its name, as `time.time_ns`
#: counts. The second is any number that tells it from another version with the same time.
Mark: TypeAlias = tuple[int, int]


class Backend:
    """The base of a backend. Its entry point in the group `plughal.backends` names the subclass.

    The core makes one instance for each open device, with no arguments. Making one must be cheap:
    reach for the driver in `hal_devices` and `hal_open`.
    """

    #: The hook API version that the backend was written for. Write the number itself.
    api_version: ClassVar[int]
    #: When the user names no backend, the highest one that has a real device wins.
    priority: ClassVar[int] = 0
    #: True if it has all that bundles and workers need: exportable memory, channels and a store.
    is_host: ClassVar[bool] = False
    #: The arguments of `Device.kernel` that it can run, best first. "spirv" implies "glsl" and
    #: "slang".
    kernel_forms: ClassVar[tuple[str, ...]] = ()
    #: "cpp" or "cuda", if it can build and run what Slang compiles to that language.
    slang_target: ClassVar[str | None] = None
    #: True if its own kernel forms are text for a C-like preprocessor. It then gets
    #: `Program.source`, and users may give it files, `include`, `defines` and `constants`.
    preprocesses: ClassVar[bool] = False
    #: For the conformance suite, if it runs none of the suite's own forms: the arguments of
    #: `Device.kernel` for each kernel that `hal.testing.KERNELS` describes.
    conformance_kernels: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: May `hal_copy` read the memory, and `hal_wait` take the events, of its other open devices?
    has_peers: ClassVar[bool] = False
    #: True if an `Export` alone keeps its memory alive, after `hal_free` and after the exporter has
    #: died, and if the exporter can import it too. Otherwise a bundle on the device needs an extra
    #: process to hold its memory.
    exports_outlive: ClassVar[bool] = False
    #: The id of the process that has the device, if that is not this one. DLPack is then refused.
    pid: int | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A device that can be opened."""

    #: The backend's entry point name.
    backend: str
    #: The device's number within its backend.
    index: int
    name: str
    #: Total memory, in bytes.
    memory: int
    #: A driver that imitates a device on the CPU. It is opened only when asked for by name.
    software: bool = False

    @property
    def id(self) -> str:
        """What `hal.open` takes: "backend:index"."""
        return f"{self.backend}:{self.index}"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an open device asks of a launch, and what it offers. 2**63 stands for no limit."""

    #: A binding's offset is a multiple of this power of two, which is at most 256.
    alignment: int = 1
    #: A kernel may write past the end of a binding, up to the next multiple of this.
    size_step: int = 1
    max_binding_bytes: int = 1 << 63
    #: The most workgroups along each axis, for a kernel whose workgroup size is known.
    max_workgroups: tuple[int, int, int] = (1 << 63,) * 3
    #: The most invocations in a workgroup: along each axis, and in all.
    max_workgroup_size: tuple[int, int, int] = (1 << 63,) * 3
    max_workgroup_invocations: int = 1 << 63
    #: The most memory that a workgroup's invocations share.
    max_shared_bytes: int = 1 << 63
    #: The most bytes that a launch's scalars may take, not counting those in uniform blocks.
    max_scalar_bytes: int = 1 << 63
    #: Like `alignment`, for a uniform block.
    uniform_alignment: int = 1
    #: How many invocations make a subgroup, or warp.
    subgroup_size: int = 1
    #: What its kernels and launches may use, by the names that `Device.features` lists.
    features: frozenset[str] = frozenset()
    #: The names of the dtypes that `hal_copy_items` takes, and converts between.
    item_types: frozenset[str] = frozenset()
    #: DLPack's type and number for the device, if other libraries can use its memory by `address`.
    dlpack_device: tuple[int, int] | None = None


@dataclass(frozen=True)
class BundleInfo:
    """A live bundle or, from `hal_list`, a named server. Equality ignores its age and its use."""

    name: str
    #: The shared memory that a bundle takes, metadata included, or a server's resident memory.
    nbytes: int
    kind: Literal["bundle", "server"] = "bundle"
    #: When it was published or started, as `time.time` counts.
    created: float = field(default=0.0, compare=False)
    #: Whether a bundle has a publisher or a reader, or a server has a client. None if unknown.
    in_use: bool | None = field(default=None, compare=False)
    persists: bool = field(default=False, compare=False)
    #: A server's process, or the one that holds a bundle's memory on a device.
    pid: int | None = field(default=None, compare=False)
    #: The id of the device that has a bundle's arrays, which `nbytes` then counts too.
    device: str | None = field(default=None, compare=False)


class Memory:
    """One allocation. A backend subclasses this to add its own handles."""

    #: If False, the core brackets each use of `view` with `hal_flush` or `hal_invalidate`.
    coherent = True
    #: Where a kernel finds its first byte, if kernels can follow addresses. Index tables need it.
    address: int | None = None

    def __init__(self, nbytes: int, view: "Bytes | None" = None) -> None:
        self.nbytes = nbytes
        #: The bytes, if the host can read and write them directly; otherwise the core stages.
        self.view = view

    def __repr__(self) -> str:
        state = "" if self.view is None else ", mapped"
        return f"<{type(self).__name__} of {self.nbytes:,} bytes{state}>"


class Binding(NamedTuple):
    """A tensor in a launch."""

    memory: Memory
    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: In bytes, or None for C order.
    strides: tuple[int, ...] | None
    written: bool


class Items(NamedTuple):
    """One side of `hal_copy_items`."""

    memory: Memory
    #: The byte offset of its first item. This and the strides are multiples of an item's size.
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def reach_of(
    offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int]:
    """Return the offsets at which the bytes of a strided array start and stop.

    The arguments are the fields of `Items` after `memory`.
    """
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    below = sum([step for step in steps if step < 0])
    return offset + below, offset + sum(steps) - below + dtype.itemsize


class Descriptor:
    """Owns a file descriptor, and closes it when dropped, so that no error path leaks one."""

    __slots__ = ("_number",)

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    # `os` may be gone by the time that this runs at interpreter exit.
    def close(self, _close: Callable[[int], None] = os.close) -> None:
        number, self._number = self._number, -1
        if number >= 0:
            _close(number)

    __del__ = close

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<hal.plugin.Descriptor {self._number if self._number >= 0 else 'closed'}>"


class Export(NamedTuple):
    """What another process needs in order to import some memory."""

    #: At most 128 bytes, whose meaning is the backend's own.
    token: bytes
    descriptor: Descriptor | None = None
