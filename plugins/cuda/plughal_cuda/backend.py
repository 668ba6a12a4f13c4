"""The hooks. Modules that need CuPy are imported only once a hook asks for it."""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.errors import BackendUnavailableError
from hal.plugin import (
    Backend,
    Binding,
    Bytes,
    DeviceInfo,
    Export,
    Items,
    Kind,
    Limits,
    Program,
    Region,
    Source,
    concurrent,
    hookimpl,
)
from plughal_cuda import errors, exchange, items, memory
from plughal_cuda.events import Event, Events, WholeGpu
from plughal_cuda.memory import Allocation

if TYPE_CHECKING:
    from plughal_cuda.kernels import Kernel

_DLPACK_CUDA = 2
#: As DLPack and CUDA both number them. The first waits for the second, and for blocking streams.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
#: The built-in kernels loop, so this many threads do for any size.
_MOST_THREADS = 1 << 20
#: CuPy has no batched copy, so a kernel does this many small regions sooner than a loop would.
_MANY_REGIONS, _SMALL_BYTES, _REGIONS_A_LAUNCH = 8, 64 << 10, 128
_PARAMETER_BYTES = 4096
#: Each feature, and the first compute capability that has it.
_FEATURES = dict.fromkeys(
    ("addresses", "atomic_float_add", "atomic_int64", "barriers", "dynamic_shared_memory"), 0
)
_FEATURES |= dict.fromkeys(("float64", "int8", "int16", "int64", "subgroups"), 0)
_FEATURES |= {"float16": 53, "integer_dot_product": 61, "cooperative_matrix": 70}


class Handle(NamedTuple):
    """A stream or a graph."""

    value: int
    destroy: Callable[[], None]
    #: Another library's object, which would destroy the stream if it were dropped.
    owner: object = None


class CudaBackend(Backend):
    api_version = 1
    priority = 20
    kernel_forms = ("cuda",)
    slang_target = "cuda"
    preprocesses = True
    has_peers = True

    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        try:
            from plughal_cuda import api
        except ImportError as error:
            missing = isinstance(error, ModuleNotFoundError) and error.name in ("cupy", "cupy.cuda")
            found = "CuPy is not installed." if missing else f"CuPy did not load: {error}\n"
            raise BackendUnavailableError(f"{found} {errors.INSTALL}") from None
        self._listed = api.list_gpus()
        return [
            DeviceInfo(backend="cuda", index=index, name=each.name, memory=each.memory)
            for index, each in enumerate(self._listed)
        ]

    @hookimpl
    def hal_open(self, info: DeviceInfo) -> Limits:
        from plughal_cuda.api import Gpu

        self._properties = self._listed[info.index]
        self._gpu = Gpu(info.index)
        self._events = Events(self._gpu)
        self._builtins: dict[str, Kernel] = {}
        self._peers = {info.index}
        gpu = self._properties
        return Limits(
            max_workgroups=gpu.max_grid,
            max_workgroup_size=gpu.max_block,
            max_workgroup_invocations=gpu.max_threads,
            max_shared_bytes=gpu.max_shared_bytes,
            max_scalar_bytes=_PARAMETER_BYTES,
            subgroup_size=gpu.warp,
            features=frozenset(
                name for name, since in _FEATURES.items() if gpu.architecture >= since
            ),
            item_types=items.ITEM_TYPES,
            dlpack_device=(_DLPACK_CUDA, info.index),
        )

    @hookimpl
    def hal_close(self) -> None:
        self._events.close()
        while self._builtins:
            self._builtins.popitem()[1].destroy()

    @hookimpl
    @concurrent
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Allocation:
        if kind != "host":
            return memory.on_gpu(self._gpu, nbytes, exportable)
        return (exchange.shared_host_memory if exportable else memory.pinned)(self._gpu, nbytes)

    @hookimpl
    def hal_free(self, memory: Allocation) -> None:
        memory.free()

    @hookimpl
    @concurrent
    def hal_register(self, array: Bytes) -> Allocation | None:
        return memory.try_to_register(self._gpu, array)

    @hookimpl
    def hal_borrow(self, address: int, nbytes: int) -> Allocation:
        return memory.borrowed(self._gpu, address, nbytes)

    @hookimpl
    def hal_outside(self, stream: int) -> Event | WholeGpu:
        if stream in (_LEGACY_STREAM, _PER_THREAD_STREAM):
            return self._events.record(_LEGACY_STREAM)
        return WholeGpu(self._gpu)  # a stream that has been destroyed must not be named

    @hookimpl
    def hal_native_memory(self, memory: Allocation, offset: int) -> int:
        return memory.address + offset

    @hookimpl
    def hal_native_stream(self, stream: Handle) -> int:
        return stream.value

    @hookimpl
    def hal_borrow_stream(self, native: Any) -> Handle:
        return Handle(_stream_number(native, self._gpu.index), lambda: None, native)

    @hookimpl
    def hal_export(self, memory: Allocation) -> Export:
        return exchange.export(memory)

    @hookimpl
    def hal_import(self, export: Export) -> Allocation:
        return exchange.import_export(self._gpu, export)

    @hookimpl
    def hal_export_event(self, stream: Handle) -> tuple[Event, bytes]:
        return self._events.export(stream.value)

    @hookimpl
    def hal_import_event(self, token: bytes) -> Event:
        return self._events.import_token(token)

    @hookimpl
    def hal_copy(
        self, stream: Handle, source: Allocation, target: Allocation, regions: Sequence[Region]
    ) -> None:
        gpu, peer = self._gpu, source.gpu.index
        on_host = (source.view is not None) + (target.view is not None)
        is_local = source.view is not None or peer == gpu.index
        are_many = len(regions) >= _MANY_REGIONS and max(r[2] for r in regions) <= _SMALL_BYTES
        # From host to host, the runtime would block until the stream had drained.
        if on_host == 2 or (are_many and is_local):
            for first in range(0, len(regions), _REGIONS_A_LAUNCH):
                batch = regions[first : first + _REGIONS_A_LAUNCH]
                table = array.array("Q", itertools.chain.from_iterable(batch)).tobytes()
                values = source.address, 0, target.address, 0, table
                threads = max(region[2] for region in batch) // 16 + 1
                self._run_builtin("hal_copy", stream, threads, len(batch), values)
        elif not (on_host or is_local):
            if peer not in self._peers:
                gpu.enable_peer(peer)
                self._peers.add(peer)
            for start, to, nbytes in regions:
                gpu.copy_from_peer(
                    target.pointer + to, source.pointer + start, peer, nbytes, stream.value
                )
        else:
            for start, to, nbytes in regions:
                gpu.copy(target.pointer + to, source.pointer + start, nbytes, stream.value)

    @hookimpl
    def hal_fill(
        self, stream: Handle, target: Allocation, offset: int, nbytes: int, word: int
    ) -> None:
        address = target.address + offset
        if word == (byte := word & 0xFF) * 0x01010101:
            self._gpu.set_bytes(address, byte, nbytes, stream.value)
        else:
            self._run_builtin("hal_fill", stream, nbytes // 4, 1, (address, 0, nbytes // 4, word))

    @hookimpl
    def hal_copy_items(self, stream: Handle, source: Items, target: Items) -> None:
        kernel = self._builtin("hal_copy_items", "items.cu")
        kernel.launch(stream.value, *items.launch_for(source, target))

    @hookimpl
    def hal_barrier(self, stream: Handle) -> None:
        """A stream runs its commands in order."""

    @hookimpl
    def hal_stream(self) -> Handle:
        stream = self._gpu.new_stream()
        return Handle(stream, functools.partial(self._gpu.destroy_stream, stream))

    @hookimpl
    def hal_drop(self, handle: Handle | Kernel) -> None:
        handle.destroy()

    @hookimpl
    def hal_record(self, stream: Handle) -> Event:
        return self._events.record(stream.value)

    @hookimpl
    def hal_wait(self, stream: Handle, event: Event) -> None:
        self._gpu.wait(stream.value, event.handle)

    @hookimpl
    def hal_sync(self, event: Event | WholeGpu, timeout: float) -> bool:
        return event.wait(timeout)

    @hookimpl
    def hal_stamp(self, stream: Handle) -> Event:
        return self._events.stamp(stream.value)

    @hookimpl
    def hal_elapsed(self, earlier: Event, later: Event) -> float:
        return self._gpu.milliseconds_between(earlier.handle, later.handle) / 1000

    @hookimpl
    @concurrent
    def hal_kernel(self, program: Program) -> Kernel:
        if program.source is not None:
            return self._build(program.source, program.entry, is_builtin=False)
        from plughal_cuda.compiler import compile_kernel
        from plughal_cuda.kernels import SlangKernel

        assert program.interface is not None
        source = Source(text=program.code, name="slang.cu")
        compiled = compile_kernel(source, "hal_main", self._properties.architecture)
        return SlangKernel(self._gpu, compiled, program.interface)

    @hookimpl
    def hal_launch(
        self,
        stream: Handle,
        kernel: Kernel,
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
    ) -> None:
        kernel.launch(stream.value, size, kernel.values_for(bindings, scalars))

    @hookimpl
    def hal_dispatch(
        self,
        stream: Handle,
        kernel: Kernel,
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
        shared_bytes: int,
    ) -> None:
        kernel.launch(stream.value, size, kernel.values_for(bindings, scalars), shared_bytes)

    @hookimpl
    def hal_capture(self, record: Callable[[Handle], None]) -> Handle:
        graph = self._gpu.capture(lambda stream: record(Handle(stream, lambda: None)))
        return Handle(graph, functools.partial(self._gpu.destroy_graph, graph))

    @hookimpl
    def hal_replay(self, stream: Handle, recording: Handle) -> None:
        self._gpu.replay(recording.value, stream.value)

    def _build(self, source: Source, entry: str | None, is_builtin: bool) -> Kernel:
        from plughal_cuda.compiler import compile_kernel, only_kernel
        from plughal_cuda.kernels import CudaKernel

        entry = entry or only_kernel(source.text)
        compiled = compile_kernel(source, entry, self._properties.architecture)
        return CudaKernel(self._gpu, compiled, entry, is_builtin)

    def _run_builtin(
        self, name: str, stream: Handle, threads: int, rows: int, values: Sequence[Any]
    ) -> None:
        self._builtin(name).launch(stream.value, (min(threads, _MOST_THREADS), rows, 1), values)

    def _builtin(self, name: str, file: str = "builtin.cu") -> Kernel:
        if name not in self._builtins:
            from plughal_cuda.compiler import packaged

            self._builtins[name] = self._build(Source(text=packaged(file), name=file), name, True)
        return self._builtins[name]


def _stream_number(native: Any, gpu: int) -> int:
    """From CUDA's stream protocol, from torch's or CuPy's stream, or from the number itself."""
    if (protocol := getattr(native, "__cuda_stream__", None)) is not None:
        number = (protocol() if callable(protocol) else protocol)[1]
    else:
        number = getattr(native, "cuda_stream", getattr(native, "ptr", native))
    if type(number) is not int or not 0 <= number < 1 << 63:
        raise TypeError(
            f"native must be a CUDA stream, such as torch's, or its address, not {native!r}."
        )
    if number == _PER_THREAD_STREAM:
        raise ValueError(
            "CUDA's per-thread stream cannot be used, since commands may be queued by any thread. "
            "Pass another stream."
        )
    index = getattr(native, "device_index", getattr(native, "device_id", gpu))
    if index not in (gpu, -1):  # CuPy's default stream is every GPU's
        raise ValueError(f"{native!r} is a stream of GPU {index}, not of cuda:{gpu}.")
    return number or _LEGACY_STREAM
