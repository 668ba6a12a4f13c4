"""A small array library on the simulated machine, which treats streams as CuPy does."""

import contextlib
import types

import numpy as np

from hal.interop import dlpack
from support.cuda_sim.machine import Stream, Work

_LEGACY = 1


class Library:
    def __init__(self, machine):
        self.machine, self.current = machine, machine.legacy[0]
        self._handles, self._allocations = {self.current: _LEGACY}, []

    @contextlib.contextmanager
    def own_stream(self):
        """One that does not block on others, and is destroyed at the end with its work pending."""
        outer, self.current = self.current, Stream(0)
        self._handles[self.current] = handle = self.machine.add(self.current)
        yield
        self.current = outer
        del self.machine.handles[handle]

    @contextlib.contextmanager
    def on_stream(self, number):
        outer, self.current = self.current, self.machine.handles[number]
        yield
        self.current = outer

    def stream(self):
        return types.SimpleNamespace(__cuda_stream__=lambda: (0, self._handles[self.current]))

    def at(self, address, values):
        return Array(self, dlpack.Described(address, values.dtype, values.shape, None))

    def array(self, values):
        with _on_gpu(self.machine):
            self._allocations.append(address := self.machine.runtime.malloc(values.nbytes))
        array = Array(self, dlpack.Described(address, values.dtype, values.shape, None))
        array.cells[...] = values
        return array

    def from_dlpack(self, tensor):
        assert tensor.__dlpack_device__() == (2, 0)
        capsule = tensor.__dlpack__(stream=self._handles[self.current], max_version=(1, 0))
        return Array(self, dlpack.describe(capsule), capsule)

    def from_interface(self, tensor):
        found = tensor.__cuda_array_interface__
        assert found["stream"] is None
        layout = np.dtype(found["typestr"]), found["shape"], found["strides"]
        return Array(self, dlpack.Described(found["data"][0], *layout), tensor)

    def interface_only(self, array):
        class Holder:
            __cuda_array_interface__ = property(lambda _: array.interface())

        return Holder()

    def fill_late(self, array, value):
        cells, region = array.cells, self.machine.memory.find(array.described.address)[0]
        with self.machine.lock:
            self.machine.submit(self.current, Work(lambda: cells.fill(value), uses=(region,)))

    def numpy(self, array):
        self.finish()
        return array.cells.copy()

    def address(self, array):
        return array.described.address

    def finish(self):
        with self.machine.lock:
            assert self.machine.advance({stream: stream.queued for stream in self._handles})

    def close(self):
        self.finish()
        with _on_gpu(self.machine):
            for address in self._allocations:
                self.machine.runtime.free(address)


class Array:
    def __init__(self, library, described, keeper=None):
        self.library, self.described, self.keeper = library, described, keeper

    @property
    def cells(self):
        address, dtype, shape, strides, _ = self.described
        region, offset = self.library.machine.memory.find(address)
        return np.ndarray(shape, dtype, region.data, offset, strides)

    def __getitem__(self, index):
        cells = self.cells[index]
        address = self.described.address + cells.ctypes.data - self.cells.ctypes.data
        return Array(
            self.library, dlpack.Described(address, cells.dtype, cells.shape, cells.strides), self
        )

    def interface(self):
        address, dtype, shape, strides, _ = self.described
        stream = self.library._handles[self.library.current]
        layout = {"typestr": dtype.str, "shape": shape, "strides": strides}
        return {"version": 3, "data": (address, False), "stream": stream, **layout}

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        library, machine = self.library, self.library.machine
        if dl_device == (1, 0):
            return library.numpy(self).__dlpack__(max_version=max_version)
        assert stream == _LEGACY
        with machine.lock:
            machine.submit(machine.legacy[0], Work(after=(library.current, library.current.queued)))
        return dlpack.capsule_for(self.described, (2, 0), self, max_version)


@contextlib.contextmanager
def _on_gpu(machine):
    outer, machine.thread.gpu = machine.thread.gpu, 0
    yield
    machine.thread.gpu = outer
