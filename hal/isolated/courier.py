"""Carrying an isolated device's commands to its process, in batches, and its answers back."""

import contextlib
import math
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hal._facade import inner_of
from hal._waiting import poll
from hal.errors import ClosedError, DeviceLostError, HalError, RemoteError, WorkerDiedError
from hal.ipc.client.worker import Worker
from hal.ipc.wire.exceptions import as_own

_BATCH_COMMANDS = 64
_BURST_SECONDS = 0.001
_CLOSE_SECONDS = 5.0


class Courier:
    """`ask_later`, `ask_slowly` and `answer` are for any thread. The rest needs the lock."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker, self._dispatcher, self._name = worker, inner_of(worker).dispatcher, name
        inner_of(worker).members[0].serves_a_device = True
        #: The commands that are not known to have been sent, with the number of the first.
        self._batch: tuple[int, list[tuple[Any, ...]]] = 0, []
        self._last_flush = 0.0
        #: The events that have been dropped. Finalizers add to it.
        self.dropped: deque[int] = deque()
        #: While a capture is being recorded, its commands.
        self.captured: list[tuple[Any, ...]] | None = None

    def queue(self, *command: Any) -> None:
        if self.captured is not None:
            self.captured.append(command)
            return
        self._batch[1].append(command)
        if len(self._batch[1]) >= _BATCH_COMMANDS:
            self.flush()

    def flush(self) -> None:
        first, commands = self._batch
        # A finalizer may have come in the middle of this very thread's use of the client.
        if commands and not self._dispatcher.is_reentered():
            while self.dropped:
                commands.append(("_forget", self.dropped.pop()))
            self.ask_later("run", first, pickle.dumps(commands))
            self._batch, self._last_flush = (first + len(commands), []), time.monotonic()

    def flush_if_idle(self) -> None:
        """Start work at once after a pause, but keep a burst of it together."""
        if self.captured is None and time.monotonic() - self._last_flush > _BURST_SECONDS:
            self.flush()

    def abort(self) -> None:
        self._worker.close(0)

    def release(self, *command: Any) -> None:
        with contextlib.suppress(DeviceLostError):  # a lost device must still close
            self._batch[1].append(command)
            self.flush()

    def ask(self, method: str, *arguments: Any) -> Any:
        self.flush()
        return self._explained(self._dispatcher.call, method, arguments, {})

    def ask_later(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = self._explained(self._dispatcher.submit, method, arguments, {})
        return future

    def answer(self, future: Future[Any], timeout: float) -> tuple[Any] | None:
        """Return the result, in a tuple, or None if it did not come in time."""
        deadline = time.monotonic() + timeout
        try:
            return (self._explained(future.result, timeout),)
        except TimeoutError:
            if time.monotonic() < deadline:  # a signal handler's own
                raise
            return None

    def ask_slowly(self, hook: str, number: int, *arguments: Any) -> Any:
        """Have the process make a handle. It may answer other threads meanwhile."""
        call = self._dispatcher.call
        made: Any = self._explained(call, "begin", (hook, number, *arguments), {})
        made = made or poll(lambda: self._explained(call, "collect", (number, 0), {}), math.inf)
        return made[0]

    def close(self) -> None:
        with contextlib.suppress(HalError, RuntimeError):
            self.flush()
            self.ask_later("close")
        self._worker.close(_CLOSE_SECONDS)

    def _explained(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (ClosedError, WorkerDiedError) as error:
            cause = str(error).partition(" before")[0].partition(" during")[0].partition(".")[0]
            raise DeviceLostError(
                f"The process of {self._name} has ended ({cause}), and its tensors are lost. "
                "Open the device again."
            ) from None
        except RemoteError as error:
            raise as_own(error) from None
