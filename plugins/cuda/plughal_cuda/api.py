"""Every call to CUDA, through CuPy's flat functions. Importing this imports CuPy.

CuPy's classes are not used: they follow its own current stream, and hide errors from queries.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from cupy.cuda import driver, nvrtc, runtime

from hal.errors import BackendUnavailableError, DeviceLostError
from hal.plugin import new_lock, start_thread
from plughal_cuda import errors

_T = TypeVar("_T")

# Flags of cudaHostRegister, which CuPy does not name.
_REGISTER_PORTABLE, _REGISTER_MAPPED, _REGISTER_READ_ONLY = 0x01, 0x02, 0x08
#: Waiting for a whole GPU is an error while one of its streams is being captured.
_capturing: dict[int, Any] = {}
_started_in: int | None = None
#: NVRTC looks for a header beside the file first, which for a bare name is the working directory.
_PROGRAM = "/dev/null/kernel.cu"


class Properties(NamedTuple):
    name: str
    memory: int
    #: The compute capability, such as 90.
    architecture: int
    max_grid: tuple[int, int, int]
    max_block: tuple[int, int, int]
    max_threads: int
    max_shared_bytes: int
    warp: int


#: Kept, since asking again fails once any GPU has.
_listed: list[Properties] = []


def in_background(function: Callable[[], _T]) -> Future[_T]:
    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future = Future[_T]()
    try:
        start_thread(threading.Thread(target=run, name="hal-cuda", daemon=True))
    except RuntimeError:  # as the interpreter exits
        run()
    return future


def list_gpus() -> list[Properties]:
    global _started_in, _listed
    if _started_in not in (None, os.getpid()):
        raise BackendUnavailableError(errors.FORKED)
    if _listed:
        return _listed
    if runtime.is_hip:
        raise BackendUnavailableError(f"This CuPy is built for ROCm. {errors.INSTALL}")
    try:
        errors.check_versions(runtime.driverGetVersion(), driver.get_build_version())
        _started_in = os.getpid()
        found = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise errors.cannot_start(error.status, str(error)) from None
    _listed = [
        Properties(
            each["name"].decode(errors="replace"),
            each["totalGlobalMem"],
            10 * each["major"] + each["minor"],
            each["maxGridSize"],
            each["maxThreadsDim"],
            each["maxThreadsPerBlock"],
            each["sharedMemPerBlockOptin"],
            each["warpSize"],
        )
        for each in found
    ]
    return _listed


class Gpu:
    """A GPU's primary context, which CuPy and torch use too.

    Each call makes it current, and then puts back the thread's own, which other libraries read.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._capturing = _capturing.setdefault(index, new_lock())
        # On a thread of its own, since the runtime remembers which device each thread has set.
        self._context = in_background(self._primary_context).result()

    def _primary_context(self) -> int:
        try:
            runtime.setDevice(self.index)
            return driver.ctxGetCurrent()
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise errors.explain(error.status, str(error), "start", self.index) from None
        except RuntimeError as error:  # CuPy loads the driver's library at the first such call
            raise BackendUnavailableError(f"{error}. Reinstall the NVIDIA driver.") from None

    def _call(self, action: str, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            previous = driver.ctxGetCurrent()
            if previous == self._context:
                return function(*arguments)
            try:
                driver.ctxSetCurrent(self._context)
                return function(*arguments)
            finally:
                driver.ctxSetCurrent(previous)
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise errors.explain(error.status, str(error), action, self.index) from None

    def _release(self, function: Callable[[int], object], handle: int) -> None:
        with contextlib.suppress(DeviceLostError):  # a lost device must still close
            self._call("free a resource", function, handle)

    # Memory. A size is capped, since CuPy raises OverflowError for one that C cannot hold.

    def allocate(self, nbytes: int) -> int:
        return self._call(f"allocate {nbytes:,} bytes", runtime.malloc, min(nbytes, sys.maxsize))

    def free(self, address: int) -> None:
        self._release(runtime.free, address)

    def allocate_pinned(self, nbytes: int) -> int:
        flags = runtime.hostAllocPortable | runtime.hostAllocMapped
        action = f"pin {nbytes:,} bytes of the host's"
        return self._call(action, runtime.hostAlloc, min(nbytes, sys.maxsize), flags)

    def free_pinned(self, address: int) -> None:
        self._release(runtime.freeHost, address)

    def register(self, address: int, nbytes: int, is_writable: bool) -> None:
        flags = _REGISTER_PORTABLE | _REGISTER_MAPPED | (0 if is_writable else _REGISTER_READ_ONLY)
        action = f"pin {nbytes:,} bytes of the host's"
        self._call(action, runtime.hostRegister, address, nbytes, flags)

    def unregister(self, address: int) -> None:
        self._release(runtime.hostUnregister, address)

    def device_address(self, address: int) -> int:
        """Where a kernel finds the byte, or 0 if it cannot reach it."""
        found = self._call("look up an address", runtime.pointerGetAttributes, address)
        return int(found.devicePointer)

    def holds(self, address: int) -> bool:
        found = self._call("look up an address", runtime.pointerGetAttributes, address)
        is_here = found.type == runtime.memoryTypeDevice and found.device == self.index
        return bool(is_here or found.type == runtime.memoryTypeManaged)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(
            "copy", runtime.memcpyAsync, target, source, nbytes, runtime.memcpyDefault, stream
        )

    def copy_from_peer(self, target: int, source: int, peer: int, nbytes: int, stream: int) -> None:
        self._call(
            "copy", runtime.memcpyPeerAsync, target, self.index, source, peer, nbytes, stream
        )

    def enable_peer(self, peer: int) -> None:
        """Without this, copies from that GPU still work, through the host."""
        with contextlib.suppress(errors.CallError):  # such as if it is enabled already
            if self._call("reach a peer", runtime.deviceCanAccessPeer, self.index, peer):
                self._call("reach a peer", runtime.deviceEnablePeerAccess, peer)

    def set_bytes(self, target: int, value: int, nbytes: int, stream: int) -> None:
        self._call("fill", runtime.memsetAsync, target, value, nbytes, stream)

    # Streams and events

    def new_stream(self) -> int:
        return self._call("make a stream", runtime.streamCreateWithFlags, runtime.streamNonBlocking)

    def destroy_stream(self, stream: int) -> None:
        self._release(runtime.streamDestroy, stream)

    def new_event(self, is_shared: bool) -> int:
        flags = runtime.eventDisableTiming | (runtime.eventInterprocess if is_shared else 0)
        return self._call("make an event", runtime.eventCreateWithFlags, flags)

    def new_timed_event(self) -> int:
        return self._call("make an event", runtime.eventCreateWithFlags, runtime.eventDefault)

    def milliseconds_between(self, earlier: int, later: int) -> float:
        return self._call("time two events", runtime.eventElapsedTime, earlier, later)

    def destroy_event(self, event: int) -> None:
        self._release(runtime.eventDestroy, event)

    def record(self, event: int, stream: int) -> None:
        self._call("record an event", runtime.eventRecord, event, stream)

    def wait(self, stream: int, event: int) -> None:
        self._call("wait for an event", runtime.streamWaitEvent, stream, event)

    def is_done(self, event: int) -> bool:
        status: int = self._call("ask about an event", runtime.eventQuery, event)
        if status and status != errors.NOT_READY:
            self._call("ask about an event", runtime.check_status, status)
        return not status

    def synchronize(self) -> Future[None]:
        """Wait for every stream of every library. That blocks signals, so a thread does it."""
        return in_background(self._synchronize)

    def _synchronize(self) -> None:
        with self._capturing:
            self._call("wait for other libraries", runtime.deviceSynchronize)

    # Kernels and graphs

    def load(self, image: bytes) -> int:
        return self._call("load a kernel", driver.moduleLoadData, image)

    def unload(self, module: int) -> None:
        self._release(driver.moduleUnload, module)

    def function(self, module: int, name: str) -> int:
        return self._call("load a kernel", driver.moduleGetFunction, module, name)

    def needs_of(self, function: int) -> tuple[int, int]:
        """The most threads in a block of it, and the shared memory that it declares."""
        threads, shared_bytes = (
            self._call("load a kernel", driver.funcGetAttribute, attribute, function)
            for attribute in (
                driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )
        )
        return threads, shared_bytes

    def allow_shared_bytes(self, function: int, nbytes: int) -> None:
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("launch", driver.funcSetAttribute, function, attribute, nbytes)

    def launch(
        self,
        function: int,
        grid: list[int],
        block: tuple[int, ...],
        shared: int,
        stream: int,
        parameters: int,
    ) -> None:
        (x, y, z), (i, j, k) = grid, block
        self._call(
            "launch", driver.launchKernel, function, x, y, z, i, j, k, shared, stream, parameters, 0
        )

    def capture(self, record: Callable[[int], None]) -> int:
        """Return an executable graph of what `record` queues on the stream that it is given."""
        executable, stream = 0, self.new_stream()
        try:
            try:
                graph = self._record_graph(stream, record)
                try:
                    executable = self._call("make a graph", runtime.graphInstantiate, graph)
                finally:
                    self._release(runtime.graphDestroy, graph)
            finally:
                self.destroy_stream(stream)
        except BaseException:
            if executable:  # Ctrl-C came while one of the other two was being freed
                self.destroy_graph(executable)
            raise
        return executable

    def _record_graph(self, stream: int, record: Callable[[int], None]) -> int:
        with self._capturing:
            try:
                # Relaxed, so that this thread and others may go on allocating and loading kernels.
                mode = runtime.streamCaptureModeRelaxed
                self._call("capture", runtime.streamBeginCapture, stream, mode)
                record(stream)
                graph = self._end_capture(stream)
            except BaseException:
                # Wherever Ctrl-C came: an open capture would fail every wait for the whole GPU.
                with contextlib.suppress(errors.CallError):
                    if self._is_capturing(stream):
                        self._release(runtime.graphDestroy, self._end_capture(stream))
                raise
        return graph

    def _is_capturing(self, stream: int) -> bool:
        try:
            return self._call("capture", runtime.streamIsCapturing, stream)
        except RuntimeError:  # CuPy's answer for a capture that is invalidated, and must be ended
            return True

    def _end_capture(self, stream: int) -> int:
        return self._call("capture", runtime.streamEndCapture, stream)

    def replay(self, graph: int, stream: int) -> None:
        self._call("launch a graph", runtime.graphLaunch, graph, stream)

    def destroy_graph(self, graph: int) -> None:
        self._release(runtime.graphExecDestroy, graph)

    # Other processes

    def export_memory(self, address: int) -> bytes:
        return self._call("export memory", runtime.ipcGetMemHandle, address)

    def import_memory(self, handle: bytes) -> int:
        return self._call("import memory", runtime.ipcOpenMemHandle, handle)

    def close_import(self, address: int) -> None:
        self._release(runtime.ipcCloseMemHandle, address)

    def export_event(self, event: int) -> bytes:
        return self._call("export an event", runtime.ipcGetEventHandle, event)

    def import_event(self, handle: bytes) -> int:
        return self._call("import an event", runtime.ipcOpenEventHandle, handle)


def compiler_version() -> tuple[tuple[int, int], tuple[int, ...]]:
    """NVRTC's version, and the architectures that it compiles for."""
    try:
        return nvrtc.getVersion(), nvrtc.getSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"NVRTC did not load, so no kernel can be compiled: {error}\n{errors.INSTALL}"
        ) from None


def compile_program(
    source: str, options: list[str], expressions: list[str], as_ptx: bool
) -> tuple[bytes, list[str]]:
    """Return the image, and the mangled name of each expression."""
    try:
        program = nvrtc.createProgram(source, _PROGRAM, (), ())
    except nvrtc.NVRTCError as error:
        raise errors.explain_compiler(error.status, str(error)) from None
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        nvrtc.compileProgram(program, options)
        image = nvrtc.getPTX(program) if as_ptx else nvrtc.getCUBIN(program)
        return image, [nvrtc.getLoweredName(program, expression) for expression in expressions]
    except nvrtc.NVRTCError as error:
        raise errors.explain_compiler(error.status, _log_of(program) or str(error)) from None
    finally:
        nvrtc.destroyProgram(program)


def _log_of(program: int) -> str:
    try:
        log: str = nvrtc.getProgramLog(program)
    except UnicodeDecodeError as error:  # it quotes a header that is in another encoding
        log = error.object.decode(errors="replace")
    return log.replace(_PROGRAM, "the kernel").strip()
