"""A whole backend, to copy from: its device memory is temporary files, and its kernels are Python.

The host cannot map that memory, so the core stages transfers as it does for a GPU. Each command
runs before its hook returns, which leaves barriers and waits nothing to do.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hal.errors import KernelError, OutOfMemoryError
from hal.plugin import Backend, Binding, Bytes, DeviceInfo, Kind, Memory, Program, Region, hookimpl

_PIECE_BYTES = 1 << 20


class HostMemory(Memory):
    def __init__(self, nbytes: int) -> None:
        padded = np.empty(nbytes + 64, np.uint8)
        self._data = padded[-padded.ctypes.data % 64 :][:nbytes]
        super().__init__(nbytes, view=self._data)

    def read(self, offset: int, nbytes: int) -> Bytes:
        return self._data[offset : offset + nbytes].copy()

    def write(self, offset: int, data: Bytes) -> None:
        self._data[offset : offset + len(data)] = data


class FileMemory(Memory):
    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        with tempfile.TemporaryFile() as file:  # which has no name, so a crash leaves nothing
            # Reserve now, so that a full disk fails the allocation and not some later copy.
            os.posix_fallocate(file.fileno(), 0, nbytes)
            self.descriptor = os.dup(file.fileno())

    def read(self, offset: int, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        for start, size in _pieces(nbytes):
            os.preadv(self.descriptor, [data[start : start + size].data], offset + start)
        return data

    def write(self, offset: int, data: Bytes) -> None:
        for start, size in _pieces(len(data)):
            os.pwrite(self.descriptor, data[start : start + size].data, offset + start)


class Stream:
    #: The first kernel's failure. It is for `hal_sync` to raise, as on a device that runs late.
    failure: KernelError | None = None


class DiskBackend(Backend):
    api_version = 1
    kernel_forms = ("python",)

    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        folder = tempfile.gettempdir()
        size = shutil.disk_usage(folder).total
        # A software device is opened only by name, so installing this changes no program's default.
        return [DeviceInfo(backend="disk", index=0, name=folder, memory=size, software=True)]

    @hookimpl
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        try:
            # Reserving more than there is would fill the disk, for a moment, before it failed.
            if kind != "host" and nbytes > shutil.disk_usage(tempfile.gettempdir()).free:
                raise MemoryError("the disk has less than that free")
            return HostMemory(nbytes) if kind == "host" else FileMemory(nbytes)
        except (MemoryError, OSError) as error:
            raise OutOfMemoryError(
                f"disk:0 cannot allocate {nbytes:,} bytes of {kind} memory: {error}. "
                "Free some tensors, or set TMPDIR to a larger disk."
            ) from None

    @hookimpl
    def hal_free(self, memory: Memory) -> None:
        if isinstance(memory, FileMemory):
            os.close(memory.descriptor)

    @hookimpl
    def hal_copy(self, stream: Stream, source: Any, target: Any, regions: Sequence[Region]) -> None:
        for source_offset, target_offset, nbytes in regions:
            for start, size in _pieces(nbytes):
                target.write(target_offset + start, source.read(source_offset + start, size))

    @hookimpl
    def hal_fill(self, stream: Stream, target: Any, offset: int, nbytes: int, word: int) -> None:
        for start, size in _pieces(nbytes):
            target.write(offset + start, np.full(size // 4, word, np.uint32).view(np.uint8))

    @hookimpl
    def hal_barrier(self, stream: Stream) -> None:
        pass

    @hookimpl
    def hal_stream(self) -> Stream:
        return Stream()

    @hookimpl
    def hal_drop(self, handle: object) -> None:
        pass

    @hookimpl
    def hal_record(self, stream: Stream) -> tuple[KernelError | None]:
        return (stream.failure,)  # in a tuple, since a handle may not be None

    @hookimpl
    def hal_wait(self, stream: Stream, event: object) -> None:
        pass

    @hookimpl
    def hal_sync(self, event: tuple[KernelError | None], timeout: float) -> bool:
        if event[0] is not None:
            raise event[0]
        return True

    @hookimpl
    def hal_kernel(self, program: Program) -> Any:
        return program.code

    @hookimpl
    def hal_launch(
        self,
        stream: Stream,
        kernel: Callable[..., object],
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
    ) -> None:
        arrays, results = [], []
        for memory, offset, nbytes, dtype, shape, strides, is_written in bindings:
            assert isinstance(memory, HostMemory | FileMemory)
            data = memory.read(offset, nbytes)
            data.flags.writeable = is_written
            arrays.append(np.ndarray(shape, dtype, data, 0, strides))
            if is_written:
                results.append((memory, offset, data))
        try:
            kernel(*arrays, *scalars)
        except Exception as error:
            if stream.failure is None:
                stream.failure = KernelError(f"A kernel raised {error!r}. Use a new stream.")
                stream.failure.__cause__ = error
        for memory, offset, data in results:
            memory.write(offset, data)


def _pieces(nbytes: int) -> Iterator[tuple[int, int]]:
    return ((start, min(_PIECE_BYTES, nbytes - start)) for start in range(0, nbytes, _PIECE_BYTES))
