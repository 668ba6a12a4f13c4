"""The future of a submitted call."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from hal._futures import Pending
from hal.ipc.client.state import Call
from hal.ipc.client.text import failure_of
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import PART, RESULT, WITHDRAWN

#: The outcome of a call that was cancelled. The thread that did so sees to its future.
CANCELLED = Received(WITHDRAWN, 0, b"", None)


class _Dispatcher(Protocol):
    allow_pickle: bool

    def hurry(self, call: Call, seconds: float) -> None: ...

    def watch(self, call: Call) -> None: ...

    def cancel(self, call: Call, tells: bool) -> None: ...

    def iterator_of(self, call: Call) -> Any: ...

    def has_begun(self, call: Call) -> bool: ...


class CallFuture(Pending):
    #: Has `cancel` been called? If not, a reply that says that it was withdrawn is damaged.
    _is_unwanted = False
    _iterator: Any = None

    def __init__(self, dispatcher: _Dispatcher, call: Call) -> None:
        Pending.__init__(self)
        self._dispatcher, self._call = dispatcher, call

    def cancel(self) -> bool:
        self._is_unwanted = True
        try:
            if not self.done() and self._is_at_home():
                self._dispatcher.cancel(self._call, True)
        finally:
            if self._call.outcome is CANCELLED:
                self.mark_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self._dispatcher.has_begun(self._call)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """For the call of a generator."""
        async with await self as items:
            async for item in items:
                yield item

    def settle(self, outcome: Received) -> None:
        """It may be called twice: after Ctrl-C, or by two threads."""
        completer = self._call.driver.completer
        if outcome.kind == RESULT:
            self.succeed(outcome.tree, completer)
        elif outcome.kind == PART:
            with self._call.driver.lock:
                if self._iterator is None:  # a second one would close the stream as it was dropped
                    self._iterator = self._dispatcher.iterator_of(self._call)
            self.succeed(self._iterator, completer)
        elif outcome.kind == WITHDRAWN and self._is_unwanted:
            # A coroutine was cancelled, or Ctrl-C stopped `cancel` once it had the ticket.
            if outcome is not CANCELLED:
                completer.cancel(self)
        elif outcome is not CANCELLED:
            completer.complete(self, True, failure_of(outcome, self._dispatcher.allow_pickle))

    def _hurry(self, seconds: float) -> None:
        self._dispatcher.hurry(self._call, seconds)

    def _watch(self) -> None:
        self._dispatcher.watch(self._call)
