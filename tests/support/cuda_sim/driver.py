# ruff: noqa: N802  (the names are CuPy's)
"""The stand-in for `cupy.cuda.driver`."""

import ctypes
import math
from dataclasses import dataclass, field

from support.cuda_sim import cubin, launches
from support.cuda_sim.machine import CONTEXT, StandIn, StatusError, Stream, flat

_NOT_FOUND = 500
_MAX_GRID, _MAX_BLOCK = ((1 << 31) - 1, 65535, 65535), (1024, 1024, 64)


@dataclass(eq=False)
class Module:
    gpu: int
    entries: dict
    functions: list = field(default_factory=list)


@dataclass(eq=False)
class Function:
    gpu: int
    module: Module
    symbol: str


class CUDADriverError(StatusError):
    pass


class Driver(StandIn):
    CUDADriverError = _error = CUDADriverError
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0

    def get_build_version(self):
        return self._machine.build_version

    @flat(needs_context=False)
    def ctxGetCurrent(self):
        self._machine.start()
        return 0 if self._machine.thread.gpu is None else CONTEXT + self._machine.thread.gpu

    @flat(needs_context=False)
    def ctxSetCurrent(self, ctx):
        machine = self._machine
        machine.require(not ctx or ctx - CONTEXT in machine.contexts, "no such context")
        machine.thread.gpu = ctx - CONTEXT if ctx else None

    @flat
    def moduleLoadData(self, image):
        machine = self._machine
        machine.unsafe_call()
        machine.require(image.startswith(b"\x7fELF"), "only a cubin is modelled")
        return machine.add(Module(machine.thread.gpu, cubin.entries(image)))

    @flat
    def moduleUnload(self, module):
        machine = self._machine
        found = machine.get(module, Module, remove=True)
        machine.check_unused(found, "a module is unloaded")
        for function in found.functions:
            del machine.handles[function]

    @flat
    def moduleGetFunction(self, module, funcname):
        found = self._machine.get(module, Module)
        if funcname not in found.entries:
            raise StatusError(_NOT_FOUND)
        found.functions.append(self._machine.add(Function(found.gpu, found, funcname)))
        return found.functions[-1]

    @flat
    def funcGetAttribute(self, attribute, f):
        self._machine.require(attribute == 0, "only the most threads in a block is modelled")
        function = self._machine.get(f, Function)
        return function.module.entries[function.symbol].max_threads

    @flat
    def launchKernel(self, f, x, y, z, i, j, k, shared_mem_bytes, stream, kernel_params, extra):
        machine, grid, block = self._machine, (x, y, z), (i, j, k)
        function = machine.get(f, Function)
        entry = function.module.entries[function.symbol]
        machine.require(not (shared_mem_bytes or extra), "only plain launches are modelled")
        machine.require(
            all(0 < size <= most for size, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK))
            and math.prod(block) <= entry.max_threads,
            f"no GPU runs a grid of {grid} with blocks of {block}",
        )
        # The values are copied now, each from its own pointer, by the sizes that the image gives.
        pointers = (ctypes.c_size_t * len(entry.parameter_sizes)).from_address(kernel_params)
        values = list(map(ctypes.string_at, pointers, entry.parameter_sizes))
        work = launches.prepare(machine, function, grid, block, values)
        machine.submit(machine.get(stream, Stream), work)
