"""A simulated device that is as awkward as the hook specs allow.

The host cannot map its device memory. Nothing runs until it is waited for, and then in a random
order that only barriers and waits constrain. So a missing barrier, wait or late free gives wrong
data. Its second device has host memory that is not coherent, and the `Plain` variant no replay.
"""

import random
import threading

import numpy as np

from hal.errors import DeviceLostError, KernelError, OutOfMemoryError
from hal.plugin import Backend, DeviceInfo, Limits, Memory, hookimpl

ALIGNMENT = 16


class _Memory(Memory):
    def __init__(self, data, view=None):
        super().__init__(data.nbytes, view)
        self.data = data
        self.address = data.ctypes.data
        self.coherent = view is None or view is data


class _Stream:
    def __init__(self):
        #: By number: each command that has not run, and the events that it must come after.
        self.pending = {}
        self.count = 0
        self.after = {}
        #: An item for each wait on one of its events that has not run.
        self.waits = []
        self.failure = None

    def add(self, command):
        self.pending[self.count] = command, dict(self.after)
        self.count += 1

    def has_run(self, count):
        return next(iter(self.pending), self.count) >= count

    def ready(self):
        for number, (_, after) in self.pending.items():
            if not all(stream.has_run(count) for stream, count in after.items()):
                return
            yield self, number


class PlainBackend(Backend):
    api_version = 1
    priority = 10
    kernel_forms = ("python",)
    name = "plain"
    capacity = 1 << 30

    def __init__(self):
        self.memory = set()
        self.streams = []
        self.kernels = set()
        self.stalled = self.closed = self.lost = False
        self._chance = random.Random(0)
        self._lock = threading.RLock()

    @hookimpl
    def hal_devices(self):
        return [DeviceInfo(backend=self.name, index=i, name="Lazy", memory=1 << 30) for i in (0, 1)]

    @hookimpl
    def hal_open(self, info):
        self._coherent = info.index == 0
        return Limits(alignment=ALIGNMENT, max_binding_bytes=32 << 20)

    @hookimpl
    def hal_close(self):
        assert (self.memory, self.streams, self.kernels) == (set(), [], set())
        self.closed = True

    @hookimpl
    def hal_alloc(self, nbytes, kind, exportable):
        assert nbytes > 0
        if nbytes + sum(memory.nbytes for memory in self.memory) > self.capacity:
            raise OutOfMemoryError("The lazy device is full.")
        data = np.full(nbytes, 0xAB, np.uint8)
        view = None if kind != "host" else data if self._coherent else data.copy()
        self.memory.add(memory := _Memory(data, view))
        return memory

    @hookimpl
    def hal_free(self, memory):
        if memory in self.memory:
            self.memory.remove(memory)
            memory.data[...] = 0xEE
        memory.data = None

    @hookimpl
    def hal_register(self, array):
        return _Memory(array)

    @hookimpl
    def hal_flush(self, memory, offset, nbytes):
        assert not offset % 256
        lines = slice(offset, offset + nbytes + -nbytes % 256)
        memory.data[lines] = memory.view[lines]

    @hookimpl
    def hal_invalidate(self, memory, offset, nbytes):
        assert not offset % 256
        lines = slice(offset, offset + nbytes + -nbytes % 256)
        memory.view[lines] = memory.data[lines]

    def _add(self, stream, command):
        with self._lock:
            stream.add(command)

    @hookimpl
    def hal_copy(self, stream, source, target, regions):
        def copy():
            for start, to, nbytes in reversed(regions):
                assert nbytes > 0
                assert source is not target or abs(start - to) >= nbytes
                target.data[to : to + nbytes] = source.data[start : start + nbytes]

        self._add(stream, copy)

    @hookimpl
    def hal_fill(self, stream, target, offset, nbytes, word):
        assert nbytes > 0
        assert offset % 4 == nbytes % 4 == 0
        self._add(stream, lambda: target.data[offset : offset + nbytes].view("u4").fill(word))

    @hookimpl
    def hal_kernel(self, program):
        self.kernels.add(kernel := lambda *arguments: program.code(*arguments))
        return kernel

    @hookimpl
    def hal_launch(self, stream, kernel, size, bindings, scalars):
        assert not any(binding[1] % ALIGNMENT for binding in bindings)

        def launch():
            assert kernel in self.kernels
            arrays = [np.ndarray(b[4], b[3], b[0].data, b[1], b[5]) for b in bindings]
            try:
                kernel(*arrays, *scalars)
            except Exception as error:
                raise KernelError(f"A kernel raised {error!r}") from error

        self._add(stream, launch)

    @hookimpl
    def hal_barrier(self, stream):
        stream.after[stream] = stream.count

    @hookimpl
    def hal_stream(self):
        with self._lock:
            self.streams.append(stream := _Stream())
        return stream

    @hookimpl
    def hal_drop(self, handle):
        with self._lock:
            if handle in self.streams:
                assert self.lost or not (handle.pending or handle.waits)
                self.streams.remove(handle)
                for stream in self.streams:
                    stream.after.pop(handle, None)
            else:
                self.kernels.remove(handle)

    @hookimpl
    def hal_record(self, stream):
        assert stream in self.streams
        return stream, stream.count

    @hookimpl
    def hal_wait(self, stream, event):
        other, count = event
        assert other in self.streams
        stream.after[other] = count
        other.waits.append(stream)
        self._add(stream, other.waits.pop)

    @hookimpl
    def hal_sync(self, event, timeout):
        stream, count = event
        if self.lost:
            raise DeviceLostError("The lazy device is lost.")
        with self._lock:
            assert stream in self.streams
            while timeout and not self.stalled and not stream.has_run(count):
                self._run_some([stream] if self._chance.random() < 0.7 else [], self.streams)
            if not stream.has_run(count):
                return False
        if stream.failure is not None and stream.failure[0] < count:
            raise stream.failure[1]
        return True

    def _run_some(self, favoured, streams):
        ready = [each for stream in favoured for each in stream.ready()]
        ready = ready or [each for stream in streams for each in stream.ready()]
        for stream, number in self._chance.sample(ready, self._chance.randint(1, len(ready))):
            try:
                stream.pending.pop(number)[0]()
            except KernelError as error:
                stream.failure = min(stream.failure or (number, error), (number, error))


class LazyBackend(PlainBackend):
    name = "lazy"

    @hookimpl
    def hal_capture(self, record):
        record(recorded := _Stream())

        def replay():
            assert replay in self.kernels
            stream = _Stream()
            for number, (command, after) in recorded.pending.items():
                stream.pending[number] = command, {stream: after.get(recorded, 0)}
            stream.count = recorded.count
            while stream.pending:
                self._run_some([], [stream])
            if stream.failure is not None:
                raise stream.failure[1]

        self.kernels.add(replay)
        return replay

    @hookimpl
    def hal_replay(self, stream, recording):
        self._add(stream, recording)
