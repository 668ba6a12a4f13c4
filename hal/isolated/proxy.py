"""A backend whose hooks are those of another, in a worker."""

import dataclasses
import itertools
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.config import Choice
from hal.errors import BackendUnavailableError, RemoteError, WorkerDiedError
from hal.ipc.client.recipe import pickled
from hal.ipc.client.worker import Worker, spawn
from hal.ipc.references.leaves import Exported
from hal.ipc.wire.exceptions import as_own
from hal.isolated.courier import Courier
from hal.isolated.service import Service, Traits
from hal.plugin import (
    API_VERSION,
    Backend,
    Binding,
    DeviceInfo,
    Export,
    Interface,
    Items,
    Kind,
    Limits,
    Memory,
    Program,
    Reflected,
    Region,
    concurrent,
    hookimpl,
)
from hal.plugin.discovery import UnknownBackendError, hooks_of
from hal.plugin.dispatch import Hooks
from hal.shared.arrays import keep_here, shared_array

#: The worker does one thing at a time, so a wait there keeps other threads' commands out.
_SLICE_SECONDS = 0.005
#: For the worker to answer a question that needs no waiting.
_ANSWER_SECONDS, _CHECK_SECONDS = 0.05, 0.25
#: A copy of this size is worth starting while the host prepares the next.
_EAGER_BYTES = 1 << 20
#: The hooks that the proxy has only if the real backend does.
_IF_PRESENT = (
    *("kernel", "launch", "dispatch", "copy_items", "capture", "replay", "stamp", "elapsed"),
    *("layout", "export", "import", "hand_over", "take_over"),
)


class _Memory(Memory):
    number: int


class _Kernel(Reflected):
    def __init__(self, number: int, interface: Interface) -> None:
        self.number, self.interface = number, interface

    def __index__(self) -> int:
        return self.number


class _Event:
    def __init__(self, number: int, dropped: deque[int]) -> None:
        self.number, self._dropped = number, dropped
        #: Each thread's question that has yet to be answered.
        self.asked: dict[int, Any] = {}

    def __del__(self) -> None:
        self._dropped.append(self.number)


class Proxy(Backend):
    api_version = API_VERSION

    def __init__(self, worker: Worker, traits: Traits) -> None:
        self.pid, self._traits = worker.pid, traits
        self._courier = Courier(worker, traits.info.id)
        self._next = itertools.count().__next__

    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        return [self._traits.info]

    @hookimpl
    def hal_open(self, info: DeviceInfo) -> Limits:
        return dataclasses.replace(self._traits.limits, dlpack_device=None)

    @hookimpl
    def hal_close(self) -> None:
        self._courier.close()

    @hookimpl
    def hal_check(self) -> None:
        self._courier.answer(self._courier.ask_later("check"), _CHECK_SECONDS)

    @hookimpl
    @concurrent
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        is_mapped = kind == "host" or (
            kind == "device" and self._traits.is_unified and not exportable
        )
        view = shared_array(nbytes, np.uint8) if is_mapped else None
        memory = _Memory(nbytes)
        memory.number = self._next()
        arguments = memory.number, nbytes, kind, exportable, view
        memory.address, is_direct = self._courier.ask_slowly("alloc", *arguments)
        if view is not None:
            keep_here(view)
        if is_direct or kind == "host":
            memory.view, memory.coherent = view, is_direct
        return memory

    @hookimpl
    def hal_free(self, memory: _Memory) -> None:
        memory.view = None
        self._courier.release("_free", memory.number)

    @hookimpl
    def hal_flush(self, memory: _Memory, offset: int, nbytes: int) -> None:
        self._courier.queue("_flush", memory.number, offset, nbytes)

    @hookimpl
    def hal_invalidate(self, memory: _Memory, offset: int, nbytes: int) -> None:
        self._courier.ask("invalidate", memory.number, offset, nbytes)

    @hookimpl
    def hal_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._courier.ask("layout", pickle.dumps((shape, dtype)))

    @hookimpl
    def hal_export(self, memory: _Memory) -> Any:
        return self._courier.ask("export", memory.number).export

    @hookimpl
    def hal_import(self, export: Export) -> Memory:
        nbytes, address = self._courier.ask("take", number := self._next(), Exported(export))
        memory = _Memory(nbytes)
        memory.number, memory.address = number, address
        return memory

    @hookimpl
    def hal_hand_over(self, stream: int, memory: _Memory, offset: int, nbytes: int) -> None:
        self._courier.queue("_hand_over", stream, memory.number, offset, nbytes)

    @hookimpl
    def hal_take_over(self, stream: int, memory: _Memory, offset: int, nbytes: int) -> None:
        self._courier.queue("_take_over", stream, memory.number, offset, nbytes)

    @hookimpl
    def hal_copy(
        self, stream: int, source: _Memory, target: _Memory, regions: Sequence[Region]
    ) -> None:
        self._courier.queue("_copy", stream, source.number, target.number, regions)
        if regions[0][2] >= _EAGER_BYTES and self._courier.captured is None:
            self._courier.flush()

    @hookimpl
    def hal_fill(self, stream: int, target: _Memory, offset: int, nbytes: int, word: int) -> None:
        self._courier.queue("_fill", stream, target.number, offset, nbytes, word)

    @hookimpl
    def hal_copy_items(self, stream: int, source: Items, target: Items) -> None:
        self._courier.queue("_copy_items", stream, _numbered(source), _numbered(target))

    @hookimpl
    def hal_barrier(self, stream: int) -> None:
        self._courier.queue("_barrier", stream)

    @hookimpl
    def hal_stream(self) -> int:
        self._courier.queue("_stream", number := self._next())
        return number

    @hookimpl
    def hal_drop(self, handle: int | _Kernel) -> None:
        self._courier.release("_drop", int(handle))

    @hookimpl
    def hal_record(self, stream: int) -> _Event:
        event = _Event(self._next(), self._courier.dropped)
        self._courier.queue("_record", stream, event.number)
        self._courier.flush()
        return event

    @hookimpl
    def hal_wait(self, stream: int, event: _Event) -> None:
        self._courier.queue("_wait", stream, event.number)

    @hookimpl
    def hal_sync(self, event: _Event, timeout: float) -> bool:
        courier, thread = self._courier, threading.get_ident()
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            question = event.asked.pop(thread, None)
            question = question or courier.ask_later(
                "sync", event.number, min(left, _SLICE_SECONDS)
            )
            if (answer := courier.answer(question, _ANSWER_SECONDS)) is None:
                event.asked[thread] = question
            elif answer[0]:
                return True
            if time.monotonic() >= deadline:
                return False

    @hookimpl
    def hal_stamp(self, stream: int) -> _Event:
        stamp = _Event(self._next(), self._courier.dropped)
        self._courier.queue("_stamp", stream, stamp.number)
        return stamp

    @hookimpl
    def hal_elapsed(self, earlier: _Event, later: _Event) -> float:
        question = self._courier.ask_later("elapsed", earlier.number, later.number)
        answer: Any = self._courier.answer(question, math.inf)
        return float(answer[0])

    @hookimpl
    @concurrent
    def hal_kernel(self, program: Program) -> int | _Kernel:
        code = pickled(program, "The kernel", "An isolated device runs it in another process.").data
        interface = pickle.loads(self._courier.ask_slowly("kernel", number := self._next(), code))
        return number if interface is None else _Kernel(number, interface)

    @hookimpl
    def hal_launch(
        self,
        stream: int,
        kernel: int | _Kernel,
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
    ) -> None:
        self._launch(stream, kernel, size, bindings, scalars)

    @hookimpl
    def hal_dispatch(
        self,
        stream: int,
        kernel: int | _Kernel,
        size: tuple[int, int, int] | Binding,
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
        shared_bytes: int,
    ) -> None:
        sent = _numbered(size) if isinstance(size, Binding) else size
        self._launch(stream, kernel, sent, bindings, scalars, shared_bytes)

    def _launch(
        self, stream: int, kernel: Any, size: Any, bindings: Any, scalars: Any, *shared_bytes: int
    ) -> None:
        given = size, list(map(_numbered, bindings)), list(map(_plain, scalars))
        self._courier.queue("_launch", stream, int(kernel), *given, *shared_bytes)
        self._courier.flush_if_idle()

    @hookimpl
    def hal_capture(self, record: Callable[[int], None]) -> int:
        courier, number = self._courier, self._next()
        commands: list[tuple[Any, ...]] = []
        try:
            courier.captured = commands
            record(number)
        finally:
            courier.captured = None
        courier.ask("capture", number, pickle.dumps(commands))
        return number

    @hookimpl
    def hal_replay(self, stream: int, recording: int) -> None:
        self._courier.queue("_replay", stream, recording)
        self._courier.flush_if_idle()

    def abort(self) -> None:
        """Kill the process. Safe from any thread."""
        self._courier.abort()


def _numbered(fields: Any) -> tuple[Any, ...]:
    """A `Binding` or `Items`, with its memory's number."""
    return fields[0].number, *fields[1:]


def _plain(scalar: Any) -> Any:
    """The worker may lack the class of an enum."""
    if isinstance(scalar, bool | np.generic | np.ndarray):
        return scalar
    return int(scalar) if isinstance(scalar, int) else float(scalar)


def start(choice: Choice | None) -> tuple[Hooks, DeviceInfo]:
    """Have a worker choose a device and open it, so that no driver is loaded here."""
    try:
        worker = spawn(Service, (choice,))
        traits: Traits = pickle.loads(worker.call("traits"))
    except WorkerDiedError as error:
        raise BackendUnavailableError(f"The device could not be opened: {error}") from None
    except RemoteError as error:
        if error.remote_type.endswith(UnknownBackendError.__name__):
            raise UnknownBackendError(str(error).partition(": ")[2]) from None
        raise as_own(error) from None
    absent = {name: None for hook in _IF_PRESENT if (name := f"hal_{hook}") not in traits.hooks}
    fitted = type("Proxy", (Proxy,), {**traits.attributes, **absent})
    return hooks_of(fitted(worker, traits)), traits.info
