"""The CPU as a device. Commands run as they are queued, so there is never anything to wait for."""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from hal.plugin import Bytes, DeviceInfo, Kind, Memory, Region, hookimpl
from plughal_shm import system
from plughal_shm.exchange import allocate_shared
from plughal_shm.headroom import check_headroom

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_COMPLETE = object()


class DeviceHooks:
    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        return [DeviceInfo(backend="shm", index=0, name="Host memory", memory=memory)]

    @hookimpl
    def hal_open(self, info: DeviceInfo) -> None:
        pass

    @hookimpl
    def hal_close(self) -> None:
        pass

    @hookimpl
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        check_headroom("An allocation", nbytes)
        if exportable:
            return allocate_shared(nbytes)
        if nbytes < _HUGE_PAGE:
            # The heap is quicker, and a process may have only some 65,000 mappings.
            padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
            start = -padded.ctypes.data % _ALIGNMENT
            return Memory(nbytes, padded[start : start + nbytes])
        with system.explained("allocate memory", nbytes):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            mapping = system.Mapping(-1, nbytes, system.READ_WRITE, flags)
        system.advise(mapping.address, nbytes, _MADV_HUGEPAGE)
        return Memory(nbytes, mapping.array())

    @hookimpl
    def hal_free(self, memory: Memory) -> None:
        memory.view = None

    @hookimpl
    def hal_copy(
        self, stream: object, source: Memory, target: Memory, regions: Sequence[Region]
    ) -> None:
        for source_offset, target_offset, nbytes in regions:
            _span(target, target_offset, nbytes)[...] = _span(source, source_offset, nbytes)

    @hookimpl
    def hal_fill(
        self, stream: object, target: Memory, offset: int, nbytes: int, item: bytes
    ) -> None:
        size = len(item)
        dtype = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
        _span(target, offset, nbytes).view(dtype)[...] = np.frombuffer(item, dtype)

    @hookimpl
    def hal_barrier(self, stream: object) -> None:
        pass

    @hookimpl
    def hal_stream(self) -> object:
        return object()

    @hookimpl
    def hal_drop(self, stream: object) -> None:
        pass

    @hookimpl
    def hal_record(self, stream: object) -> object:
        return _COMPLETE

    @hookimpl
    def hal_wait(self, stream: object, event: object) -> None:
        pass

    @hookimpl
    def hal_sync(self, event: object, timeout: float) -> bool:
        return True


def _span(memory: Memory, offset: int, nbytes: int) -> Bytes:
    assert memory.view is not None
    return memory.view[offset : offset + nbytes]
