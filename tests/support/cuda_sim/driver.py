# ruff: noqa: N802  (the names are CuPy's)
"""The stand-in for `cupy.cuda.driver`."""

import ctypes
import math
from dataclasses import dataclass, field

from support.cuda_sim import cubin, host, launches, nvrtc
from support.cuda_sim.machine import CONTEXT, MOST_SHARED_BYTES, StandIn, StatusError, flat

_NOT_FOUND = 500
_MAX_GRID, _MAX_BLOCK = ((1 << 31) - 1, 65535, 65535), (1024, 1024, 64)


@dataclass(eq=False)
class Module:
    gpu: int
    entries: dict
    image: bytes = field(repr=False)
    functions: list = field(default_factory=list)


@dataclass(eq=False)
class Function:
    gpu: int
    module: Module
    symbol: str
    most_dynamic_bytes: int
    on_host: host.HostKernel


class CUDADriverError(StatusError):
    pass


class Driver(StandIn):
    CUDADriverError = _error = CUDADriverError
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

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
        return machine.add(Module(machine.thread.gpu, cubin.entries(image), image))

    @flat
    def moduleUnload(self, module):
        machine = self._machine
        found = machine.get(module, Module, remove=True)
        machine.check_unused(found, "a module is unloaded")
        for function in found.functions:
            del machine.handles[function]

    @flat
    def moduleGetFunction(self, module, funcname):
        machine, found = self._machine, self._machine.get(module, Module)
        if (entry := found.entries.get(funcname)) is None:
            raise StatusError(_NOT_FOUND)
        source, expressions = nvrtc.source_in(found.image)
        try:
            on_host = host.kernel(source, expressions[funcname])
        except ValueError as error:
            machine.require(False, f"the kernel uses what is not modelled:\n{error}")
        is_alike = on_host.parameter_sizes == entry.parameter_sizes
        machine.require(is_alike, "the host lays the kernel's parameters out in another way")
        room = (48 << 10) - entry.shared_bytes
        found.functions.append(machine.add(Function(found.gpu, found, funcname, room, on_host)))
        return found.functions[-1]

    @flat
    def funcGetAttribute(self, attribute, f):
        self._machine.require(attribute in (0, 1), "that attribute is not modelled")
        function = self._machine.get(f, Function)
        entry = function.module.entries[function.symbol]
        return entry.shared_bytes if attribute else entry.max_threads

    @flat
    def funcSetAttribute(self, f, attribute, value):
        self._machine.require(attribute == 8, "only dynamic shared memory is modelled")
        function = self._machine.get(f, Function)
        total = value + function.module.entries[function.symbol].shared_bytes
        self._machine.require(total <= MOST_SHARED_BYTES, "no block has so much shared memory")
        function.most_dynamic_bytes = value

    @flat
    def launchKernel(self, f, x, y, z, i, j, k, shared_mem_bytes, stream, kernel_params, extra):
        machine, grid, block = self._machine, (x, y, z), (i, j, k)
        function = machine.get(f, Function)
        entry = function.module.entries[function.symbol]
        machine.require(not extra, "only plain launches are modelled")
        machine.require(shared_mem_bytes <= function.most_dynamic_bytes, "too much shared memory")
        machine.require(
            all(0 < size <= most for size, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK))
            and math.prod(block) <= entry.max_threads,
            f"no GPU runs a grid of {grid} with blocks of {block}",
        )
        # The values are copied now, each from its own pointer, by the sizes that the image gives.
        pointers = (ctypes.c_size_t * len(entry.parameter_sizes)).from_address(kernel_params)
        values = list(map(ctypes.string_at, pointers, entry.parameter_sizes))
        work = launches.prepare(machine, function, grid, block, shared_mem_bytes, values)
        machine.submit(machine.stream(stream), work)
