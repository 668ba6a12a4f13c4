"""The future of a submitted call."""

from typing import Protocol

from hal._futures import Completer, Pending
from hal.ipc.client.state import Call
from hal.ipc.client.text import failure_of
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import RESULT, WITHDRAWN

#: The outcome of a call that was cancelled. The thread that did so sees to its future.
CANCELLED = Received(WITHDRAWN, 0, b"", None)


class _Driver(Protocol):
    completer: Completer
    allow_pickle: bool

    def hurry(self, call: Call, seconds: float) -> None: ...

    def watch(self, call: Call) -> None: ...

    def cancel(self, call: Call) -> None: ...

    def has_begun(self, call: Call) -> bool: ...


class CallFuture(Pending):
    #: Has `cancel` been called? If not, a reply that says that it was withdrawn is damaged.
    _is_unwanted = False

    def __init__(self, driver: _Driver, call: Call) -> None:
        Pending.__init__(self)
        self._driver, self._call = driver, call

    def cancel(self) -> bool:
        self._is_unwanted = True
        try:
            if not self.done() and self._is_at_home():
                self._driver.cancel(self._call)
        finally:
            if self._call.outcome is CANCELLED:
                self.mark_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self._driver.has_begun(self._call)

    def settle(self, outcome: Received) -> None:
        """It may be called twice, after Ctrl-C."""
        completer = self._driver.completer
        if outcome.kind == RESULT:
            self.succeed(outcome.tree, completer)
        elif outcome.kind == WITHDRAWN and self._is_unwanted:
            if outcome is not CANCELLED:  # Ctrl-C stopped `cancel` once it had the ticket
                completer.cancel(self)
        elif outcome is not CANCELLED:
            completer.complete(self, True, failure_of(outcome, self._driver.allow_pickle))

    def _hurry(self, seconds: float) -> None:
        self._driver.hurry(self._call, seconds)

    def _watch(self) -> None:
        self._driver.watch(self._call)
