"""A simulated device that is as awkward as the hook specs allow.

The host cannot map its device memory. Nothing runs until it is waited for, and then the commands
between two barriers run last to first. So a missing barrier, wait or late free gives wrong data.
"""

import numpy as np

from hal.errors import OutOfMemoryError
from hal.plugin import Backend, DeviceInfo, Memory, hookimpl


class _Memory(Memory):
    def __init__(self, nbytes, kind):
        self.data = np.full(nbytes, 0xAB, np.uint8)
        super().__init__(nbytes, self.data if kind == "host" else None)


class _Stream:
    def __init__(self):
        self.groups = [[]]
        self.done = 0

    def cut(self):
        self.groups.append([])
        return len(self.groups) - 1

    def run(self, count):
        while self.done < count:
            group, self.groups[self.done] = self.groups[self.done], None
            self.done += 1
            for command in reversed(group):
                command()


class LazyBackend(Backend):
    api_version = 1
    priority = 10
    capacity = 1 << 30

    def __init__(self):
        self.memory = set()
        self.streams = set()
        self.stalled = False
        self.closed = False

    @hookimpl
    def hal_devices(self):
        return [DeviceInfo(backend="lazy", index=i, name="Lazy", memory=1 << 30) for i in (0, 1)]

    @hookimpl
    def hal_close(self):
        assert not self.memory
        assert not self.streams
        self.closed = True

    @hookimpl
    def hal_alloc(self, nbytes, kind, exportable):
        assert nbytes > 0
        if nbytes + sum(memory.nbytes for memory in self.memory) > self.capacity:
            raise OutOfMemoryError("The lazy device is full.")
        self.memory.add(memory := _Memory(nbytes, kind))
        return memory

    @hookimpl
    def hal_free(self, memory):
        self.memory.remove(memory)
        memory.data[...] = 0xEE

    @hookimpl
    def hal_copy(self, stream, source, target, regions):
        def copy():
            for start, to, nbytes in regions:
                assert source is not target or abs(start - to) >= nbytes
                target.data[to : to + nbytes] = source.data[start : start + nbytes]

        stream.groups[-1].append(copy)

    @hookimpl
    def hal_fill(self, stream, target, offset, nbytes, item):
        def fill():
            target.data[offset : offset + nbytes].reshape(-1, len(item))[...] = list(item)

        stream.groups[-1].append(fill)

    @hookimpl
    def hal_barrier(self, stream):
        stream.cut()

    @hookimpl
    def hal_stream(self):
        self.streams.add(stream := _Stream())
        return stream

    @hookimpl
    def hal_drop(self, stream):
        assert not any(stream.groups)
        self.streams.remove(stream)

    @hookimpl
    def hal_record(self, stream):
        return stream, stream.cut()

    @hookimpl
    def hal_wait(self, stream, event):
        stream.groups[-1].append(lambda: event[0].run(event[1]))
        stream.cut()

    @hookimpl
    def hal_sync(self, event, timeout):
        stream, count = event
        if timeout and not self.stalled:
            stream.run(count)
        return stream.done >= count
