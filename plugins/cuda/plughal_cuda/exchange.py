"""Memory that passes between processes, and the tokens that name it and events."""

import ctypes
import fcntl
import functools
import mmap
import os
from typing import TYPE_CHECKING

import numpy as np

from hal.errors import CorruptDataError, OutOfMemoryError
from hal.plugin import Descriptor, Export, TokenFormat
from plughal_cuda.errors import CallError
from plughal_cuda.memory import Allocation, registered

if TYPE_CHECKING:
    from plughal_cuda.api import Gpu

#: What it names, its process, its size, and CUDA's handle.
_TOKEN = TokenFormat("cuda", "<4s8sQ64s")
_GPU_MEMORY, _HOST_MEMORY, EVENT = b"cuDM", b"cuHM", b"cuEV"
#: A process id alone would not do: two containers may give out the same one.
_SALT = os.urandom(4)
# Some builds of Python leave these out.
_MFD_CLOEXEC_ALLOW_SEALING = 3
_F_ADD_SEALS, _F_GET_SEALS, _SEAL_SHRINK = 1033, 1034, 2


def _this_process() -> bytes:
    return _SALT + os.getpid().to_bytes(4)


def token_for(tag: bytes, nbytes: int, handle: bytes) -> bytes:
    return _TOKEN.pack(tag, _this_process(), nbytes, handle)


def parse(token: bytes, *tags: bytes) -> tuple[bytes, int, bytes]:
    """Return its tag, size and handle."""
    tag, process, nbytes, handle = _TOKEN.unpack(token)
    if process == _this_process() and tag != _HOST_MEMORY:
        raise CorruptDataError("CUDA cannot import what this same process exported.")
    if tag not in tags:
        raise CorruptDataError("The token that arrived is damaged, or names another kind of thing.")
    return tag, nbytes, handle


def refused(error: CallError) -> CorruptDataError:
    return CorruptDataError(
        f"{error} Its exporter must be alive, and on this GPU or on one that this GPU can reach."
    )


def shared_host_memory(gpu: "Gpu", nbytes: int) -> Allocation:
    """CUDA exports only the GPU's memory, so this is a sealed file that each side pins."""
    try:
        number = ctypes.CDLL(None, use_errno=True).memfd_create(
            b"plughal", _MFD_CLOEXEC_ALLOW_SEALING
        )
        if number < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        descriptor = Descriptor(number)
        os.posix_fallocate(number, 0, nbytes)
        fcntl.fcntl(number, _F_ADD_SEALS, _SEAL_SHRINK)
        memory = _mapped(gpu, descriptor, nbytes)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(
            f"Could not make {nbytes:,} bytes of shared memory: {error}."
        ) from None
    memory.descriptor = descriptor
    return memory


def export(memory: Allocation) -> Export:
    if memory.view is None:
        return Export(
            token_for(_GPU_MEMORY, memory.nbytes, memory.gpu.export_memory(memory.address))
        )
    descriptor, memory.descriptor = memory.descriptor, None
    return Export(token_for(_HOST_MEMORY, memory.nbytes, b""), descriptor)


def import_export(gpu: "Gpu", export: Export) -> Allocation:
    tag, nbytes, handle = parse(export.token, _GPU_MEMORY, _HOST_MEMORY)
    if tag == _GPU_MEMORY:
        try:
            address = gpu.import_memory(handle)
        except CallError as error:
            raise refused(error) from None
        return Allocation(gpu, nbytes, address, functools.partial(gpu.close_import, address))
    try:
        # Unsealed, it could be cut short under our mapping. Unreserved, we would pay for its pages.
        file = export.descriptor
        if file and fcntl.fcntl(file, _F_GET_SEALS) & _SEAL_SHRINK:
            if os.fstat(file.fileno()).st_blocks * 512 < nbytes:
                raise ValueError("its pages are not reserved")
            return _mapped(gpu, file, nbytes)
        reason: object = "it lacks a sealed descriptor"
    except (OSError, OverflowError, ValueError) as error:
        reason = error
    raise CorruptDataError(f"The shared memory that arrived cannot be mapped: {reason}.")


def _mapped(gpu: "Gpu", descriptor: Descriptor, nbytes: int) -> Allocation:
    return registered(gpu, np.frombuffer(mmap.mmap(descriptor.fileno(), nbytes), np.uint8))
