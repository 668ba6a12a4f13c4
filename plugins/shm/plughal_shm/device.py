"""The CPU as a device. A stream runs its commands in order, so it needs no barriers."""

import ctypes
import functools
import math
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hal.plugin import (
    Binding,
    Bytes,
    DeviceInfo,
    Items,
    Kind,
    Limits,
    Memory,
    Region,
    concurrent,
    hookimpl,
)
from plughal_shm import system
from plughal_shm.exchange import allocate_shared, copy_at_fork
from plughal_shm.functions import Function
from plughal_shm.headroom import check_headroom, untouched
from plughal_shm.items import FEW_ITEMS, ITEM_TYPES, copy_items
from plughal_shm.streams import Recording, Stream

if TYPE_CHECKING:
    from hal.plugin import Program
    from plughal_shm.built import Built

_ALIGNMENT = 64
_DLPACK_CPU = 1, 0
_FEATURES = frozenset(
    ("addresses", "float16", "float64", "indirect_launch", "int8", "int16", "int64")
)
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
#: A smaller copy or fill on an idle stream runs in the caller's thread.
_BRIEF_BYTES = 1 << 20

_Event: TypeAlias = tuple[Stream, int]


class DeviceHooks:
    _is_open = False

    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        return [DeviceInfo(backend="shm", index=0, name="Host memory", memory=memory)]

    @hookimpl
    def hal_open(self, info: DeviceInfo) -> Limits:
        self._is_open = True
        return Limits(features=_FEATURES, item_types=ITEM_TYPES, dlpack_device=_DLPACK_CPU)

    @hookimpl
    def hal_close(self) -> None:
        pass

    @hookimpl
    @concurrent
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        check_headroom("An allocation", nbytes)
        if exportable:
            # A forked child gets its own copy of an open device's memory. Slots and shared arrays
            # come from the host hooks, which are never opened, and stay shared.
            return (
                copy_at_fork(allocate_shared(nbytes)) if self._is_open else allocate_shared(nbytes)
            )
        if nbytes < _HUGE_PAGE:
            # The heap is quicker, and a process may have only some 65,000 mappings.
            padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
            padded[:: mmap.PAGESIZE] = 0  # so that it counts against a limit from now on
            start = -padded.ctypes.data % _ALIGNMENT
            return system.HostMemory(padded[start : start + nbytes])
        with system.explained("allocate memory", nbytes):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            mapping = system.Mapping(-1, nbytes, system.READ_WRITE, flags)
        system.advise(mapping.address, nbytes, _MADV_HUGEPAGE)
        untouched[mapping] = nbytes
        return system.HostMemory(mapping.array())

    @hookimpl
    def hal_free(self, memory: Memory) -> None:
        memory.view = None

    @hookimpl
    @concurrent
    def hal_register(self, array: Bytes) -> Memory:
        return system.HostMemory(array)

    @hookimpl
    def hal_borrow(self, address: int, nbytes: int) -> Memory:
        buffer = (ctypes.c_uint8 * nbytes).from_address(address)
        return system.HostMemory(np.ctypeslib.as_array(buffer))

    @hookimpl
    def hal_native_memory(self, memory: system.HostMemory, offset: int) -> int:
        return (memory.address or 0) + offset

    @hookimpl
    def hal_copy(
        self, stream: Stream, source: Memory, target: Memory, regions: Sequence[Region]
    ) -> None:
        def copy() -> None:
            for start, to, nbytes in regions:
                _span(target, to, nbytes)[...] = _span(source, start, nbytes)

        stream.run(copy, sum(region[2] for region in regions) < _BRIEF_BYTES)

    @hookimpl
    def hal_fill(self, stream: Stream, target: Memory, offset: int, nbytes: int, word: int) -> None:
        words = _span(target, offset, nbytes).view(np.uint32)
        stream.run(functools.partial(words.fill, word), nbytes < _BRIEF_BYTES)

    @hookimpl
    def hal_copy_items(self, stream: Stream, source: Items, target: Items) -> None:
        work = functools.partial(copy_items, source, target)
        stream.run(work, math.prod(target.shape) < FEW_ITEMS)

    @hookimpl
    def hal_barrier(self, stream: Stream) -> None:
        pass

    @hookimpl
    def hal_stream(self) -> Stream:
        return Stream()

    @hookimpl
    def hal_drop(self, handle: object) -> None:
        if isinstance(handle, Stream):
            handle.drop()

    @hookimpl
    def hal_record(self, stream: Stream) -> _Event:
        return stream, stream.last_command()

    @hookimpl
    def hal_wait(self, stream: Stream, event: _Event) -> None:
        other, command = event
        if not other.wait(command, 0):
            stream.run(functools.partial(other.wait, command, None), is_brief=False)

    @hookimpl
    def hal_sync(self, event: _Event, timeout: float) -> bool:
        stream, command = event
        if not stream.wait(command, None if timeout == math.inf else timeout):
            return False
        stream.check(command)
        return True

    @hookimpl
    def hal_stamp(self, stream: Stream) -> list[int]:
        stamp: list[int] = []
        stream.run(lambda: stamp.append(time.monotonic_ns()), is_brief=True)
        return stamp

    @hookimpl
    def hal_elapsed(self, earlier: list[int], later: list[int]) -> float:
        return (later[0] - earlier[0]) / 1e9

    @hookimpl
    @concurrent
    def hal_kernel(self, program: "Program") -> "Function | Built":
        if program.interface is None:
            return Function(program.code)
        from plughal_shm.built import Built

        return Built(program.code, program.interface)

    @hookimpl
    def hal_launch(
        self, stream: Stream, kernel: Any, size: Any, bindings: Sequence[Binding], scalars: Any
    ) -> None:
        # However small its tensors are, there is no telling how long a kernel takes.
        work = functools.partial(kernel.run, size, kernel.pack(bindings, scalars), bindings)
        stream.run(work, is_brief=False, is_repeatable=False)

    @hookimpl
    def hal_dispatch(
        self,
        stream: Stream,
        kernel: Any,
        size: Any,
        bindings: Sequence[Binding],
        scalars: Any,
        shared_bytes: int,
    ) -> None:
        self.hal_launch(stream, kernel, size, bindings, scalars)

    @hookimpl
    def hal_capture(self, record: Callable[[Recording], None]) -> Recording:
        record(recording := Recording())
        return recording

    @hookimpl
    def hal_replay(self, stream: Stream, recording: Recording) -> None:
        stream.run(recording, is_brief=False, is_repeatable=False)


def _span(memory: Memory, offset: int, nbytes: int) -> Bytes:
    assert memory.view is not None
    return memory.view[offset : offset + nbytes]
