"""Memory on the GPU, and memory of the host's that is pinned for it."""

import functools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from hal.errors import OutOfMemoryError
from hal.plugin import Bytes, Descriptor, Memory, new_lock
from plughal_cuda.errors import CallError

if TYPE_CHECKING:
    from plughal_cuda.api import Gpu

#: CUDA may cut other sizes from a larger block, and an IPC handle shares the whole block.
_EXPORT_BYTES = 2 << 20
#: A range can be registered only once in a process, so its devices share it: by address and size,
#: how many hold it. Reentrant, since collecting garbage may close a device.
_holders: dict[tuple[int, int], int] = {}
_holders_lock = new_lock()


class Allocation(Memory):
    address: int
    #: The file behind exportable host memory, until it is exported.
    descriptor: Descriptor | None = None

    def __init__(
        self,
        gpu: "Gpu",
        nbytes: int,
        address: int,
        release: Callable[[], None],
        view: "Bytes | None" = None,
    ) -> None:
        super().__init__(nbytes, view)
        self.gpu = gpu
        self.address = address
        #: What copies take. It differs from `address` for registered memory, on some systems.
        self.pointer = address if view is None else view.ctypes.data
        self._release = release

    def free(self) -> None:
        self._release()
        self.view = self.descriptor = None


def on_gpu(gpu: "Gpu", nbytes: int, is_exportable: bool) -> Allocation:
    address = gpu.allocate(nbytes + (-nbytes % _EXPORT_BYTES if is_exportable else 0))
    return Allocation(gpu, nbytes, address, functools.partial(gpu.free, address))


def pinned(gpu: "Gpu", nbytes: int) -> Allocation:
    address = gpu.allocate_pinned(nbytes)
    interface = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}
    view = np.asarray(SimpleNamespace(__array_interface__=interface))
    return Allocation(gpu, nbytes, address, functools.partial(gpu.free_pinned, address), view)


def borrowed(gpu: "Gpu", address: int, nbytes: int) -> Allocation:
    # An array interface does not say which GPU it means.
    if not gpu.holds(address + nbytes - 1):
        raise BufferError(f"The array is not in the memory of cuda:{gpu.index}. Use put().")
    return Allocation(gpu, nbytes, address, lambda: None)


def registered(gpu: "Gpu", array: Bytes) -> Allocation:
    """Pin mapped memory where it lies. It stays mapped for as long as the allocation's view."""
    address, nbytes = key = array.ctypes.data, array.nbytes

    def release() -> None:
        with _holders_lock:
            _holders[key] -= 1
            if not _holders[key]:
                del _holders[key]
                gpu.unregister(address)

    with _holders_lock:
        if key in _holders:
            _holders[key] += 1
        else:
            gpu.register(address, nbytes, array.flags.writeable)
            _holders[key] = 1
    try:
        return Allocation(gpu, nbytes, gpu.device_address(address), release, array)
    except BaseException:
        release()
        raise


def try_to_register(gpu: "Gpu", array: Bytes) -> Allocation | None:
    """Not every system pins read-only pages, and another library may have pinned these."""
    try:
        return registered(gpu, array)
    except (CallError, OutOfMemoryError) as error:
        logging.getLogger("hal.cuda").info("Shared memory will be staged: %s", error)
        return None
