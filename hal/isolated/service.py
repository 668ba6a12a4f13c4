"""An isolated device's process: the real backend, with its handles known by number."""

import contextlib
import pickle
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from hal.config import Choice
from hal.device.selection import choose
from hal.errors import DeviceLostError, HalError
from hal.ipc.references.leaves import Exported
from hal.plugin import Binding, Bytes, DeviceInfo, Items, Kind, Limits, Memory, Reflected, Region
from hal.shared.arrays import keep_here

#: Most allocations are over in this time, and are answered at once.
_BRIEF_SECONDS = 0.005
_ATTRIBUTES = (
    "kernel_forms",
    "slang_target",
    "preprocesses",
    "conformance_kernels",
    "exports_outlive",
)


class Traits(NamedTuple):
    info: DeviceInfo
    limits: Limits
    hooks: frozenset[str]
    #: The backend's own, which say what it can do.
    attributes: dict[str, Any]
    #: Is "device" memory mapped?
    is_unified: bool


class Service:
    """Its public methods answer the proxy. The rest are what `run` and `begin` are told to do."""

    def __init__(self, choice: Choice | None) -> None:
        self._hooks, self._info = choose(choice)
        self._limits = self._hooks.open(self._info)
        self._handles: dict[int, Any] = {}
        #: The shared memory under, or beside, each allocation that the client has a view of.
        self._shared: dict[int, Bytes] = {}
        self._commands_run = 0
        self._threads = ThreadPoolExecutor(thread_name_prefix="hal-slow-hooks")
        self._begun: dict[int, Future[Any]] = {}
        #: Nobody waits for a batch, so what follows one that failed cannot be trusted.
        self._failure: BaseException | None = None

    def traits(self) -> bytes:
        hooks = self._hooks
        probe = hooks.hal_alloc(256, "device", False)
        is_unified = probe.view is not None and probe.coherent and "hal_register" in hooks.present
        hooks.hal_free(probe)
        attributes = {name: getattr(hooks.owner, name) for name in _ATTRIBUTES}
        return pickle.dumps(Traits(self._info, self._limits, hooks.present, attributes, is_unified))

    def run(self, first: int, batch: bytes) -> None:
        """`first` numbers its first command. A batch may come again, longer, after Ctrl-C."""
        if self._failure is not None:
            return
        try:
            if first > self._commands_run:
                raise HalError("an earlier batch did not arrive")
            for name, *arguments in pickle.loads(batch)[self._commands_run - first :]:
                self._commands_run += 1
                getattr(self, name)(*arguments)
        except Exception as error:
            self._failure = error

    def check(self) -> None:
        if (error := self._failure) is not None:
            raise DeviceLostError(
                f"{self._info.id} failed to queue a command ({type(error).__name__}: {error}). "
                "Open it again."
            ) from error

    def sync(self, event: int, timeout: float) -> bool:
        self.check()
        # An event that a finalizer recorded may still be waiting in the proxy's batch.
        return event in self._handles and self._hooks.hal_sync(self._handles[event], timeout)

    def elapsed(self, earlier: int, later: int) -> float:
        self.check()
        return self._hooks.hal_elapsed(self._handles[earlier], self._handles[later])

    def begin(self, hook: str, number: int, *arguments: Any) -> tuple[Any] | None:
        """Start `_alloc` or `_kernel`, on a thread if the backend allows, and `collect` it."""
        make, called = getattr(self, f"_{hook}"), {f"hal_{hook}"}
        if hook == "alloc" and arguments[-1] is not None:
            called |= {"hal_register"} & self._hooks.present
        if not called <= self._hooks.concurrent:
            return (make(number, *arguments),)
        self._begun[number] = self._threads.submit(make, number, *arguments)
        return self.collect(number, _BRIEF_SECONDS)

    def collect(self, number: int, timeout: float) -> tuple[Any] | None:
        """Return its result, in a tuple, or None if it has not finished in time."""
        if wait([self._begun[number]], timeout).not_done:
            return None
        return (self._begun.pop(number).result(),)

    def invalidate(self, number: int, offset: int, nbytes: int) -> None:
        self.check()
        memory, part = self._handles[number], slice(offset, offset + nbytes)
        if not memory.coherent:
            self._hooks.hal_invalidate(memory, offset, nbytes)
        self._shared[number][part] = memory.view[part]

    def layout(self, arguments: bytes) -> list[int] | None:
        order = self._hooks.hal_layout(*pickle.loads(arguments))
        return None if order is None else list(order)

    def capture(self, number: int, commands: bytes) -> None:
        def record(stream: Any) -> None:
            self._handles[number] = stream
            for name, *arguments in pickle.loads(commands):
                getattr(self, name)(*arguments)

        self.check()
        self._handles[number] = self._hooks.hal_capture(record)

    def export(self, number: int) -> Exported:
        return Exported(self._hooks.hal_export(self._handles[number]))

    def take(self, number: int, exported: Exported) -> tuple[int, int | None]:
        self._handles[number] = memory = self._hooks.hal_import(exported.export)
        return memory.nbytes, memory.address

    def close(self) -> None:
        self._threads.shutdown()
        with contextlib.suppress(HalError):
            if self._failure is None and not any(
                isinstance(each, Memory) for each in self._handles.values()
            ):
                self._hooks.hal_close()

    def _alloc(
        self, number: int, nbytes: int, kind: Kind, exportable: bool, shared: "Bytes | None"
    ) -> tuple[int | None, bool]:
        """Return its address, and whether it is `shared` itself. Other host memory mirrors that."""
        hooks, memory = self._hooks, None
        if shared is not None and not exportable and "hal_register" in hooks.present:
            memory = hooks.hal_register(shared)
        is_direct = memory is not None
        self._handles[number] = memory = memory or hooks.hal_alloc(nbytes, kind, exportable)
        if shared is not None and (is_direct or kind == "host"):
            self._shared[number] = shared
            keep_here(shared)
        return memory.address, is_direct

    def _kernel(self, number: int, program: bytes) -> bytes:
        self._handles[number] = kernel = self._hooks.hal_kernel(pickle.loads(program))
        return pickle.dumps(kernel.interface if isinstance(kernel, Reflected) else None)

    def _free(self, number: int) -> None:
        self._hooks.hal_free(self._handles.pop(number))
        self._shared.pop(number, None)

    def _flush(self, number: int, offset: int, nbytes: int) -> None:
        memory, part = self._handles[number], slice(offset, offset + nbytes)
        memory.view[part] = self._shared[number][part]
        if not memory.coherent:
            self._hooks.hal_flush(memory, offset, nbytes)

    def _copy(self, stream: int, source: int, target: int, regions: Sequence[Region]) -> None:
        handles = self._handles
        self._hooks.hal_copy(handles[stream], handles[source], handles[target], regions)

    def _fill(self, stream: int, target: int, offset: int, nbytes: int, word: int) -> None:
        self._hooks.hal_fill(self._handles[stream], self._handles[target], offset, nbytes, word)

    def _hand_over(self, stream: int, memory: int, offset: int, nbytes: int) -> None:
        self._hooks.hal_hand_over(self._handles[stream], self._handles[memory], offset, nbytes)

    def _take_over(self, stream: int, memory: int, offset: int, nbytes: int) -> None:
        self._hooks.hal_take_over(self._handles[stream], self._handles[memory], offset, nbytes)

    def _barrier(self, stream: int) -> None:
        self._hooks.hal_barrier(self._handles[stream])

    def _stream(self, number: int) -> None:
        self._handles[number] = self._hooks.hal_stream()

    def _drop(self, number: int) -> None:
        self._hooks.hal_drop(self._handles.pop(number))

    def _record(self, stream: int, number: int) -> None:
        self._handles[number] = self._hooks.hal_record(self._handles[stream])

    def _stamp(self, stream: int, number: int) -> None:
        self._handles[number] = self._hooks.hal_stamp(self._handles[stream])

    def _forget(self, number: int) -> None:
        self._handles.pop(number, None)

    def _wait(self, stream: int, event: int) -> None:
        self._hooks.hal_wait(self._handles[stream], self._handles[event])

    def _copy_items(self, stream: int, source: Any, target: Any) -> None:
        sides = [Items(self._handles[memory], *rest) for memory, *rest in (source, target)]
        self._hooks.hal_copy_items(self._handles[stream], *sides)

    def _launch(
        self, stream: int, kernel: int, size: Any, bindings: Any, scalars: Any, *shared_bytes: int
    ) -> None:
        handles = self._handles
        bound = [Binding(handles[memory], *rest) for memory, *rest in bindings]
        if len(size) > 3:
            size = Binding(handles[size[0]], *size[1:])
        hook: Any = self._hooks.hal_dispatch if shared_bytes else self._hooks.hal_launch
        hook(handles[stream], handles[kernel], size, bound, scalars, *shared_bytes)

    def _replay(self, stream: int, recording: int) -> None:
        self._hooks.hal_replay(self._handles[stream], self._handles[recording])
