"""The thread behind a worker or a connection: it reads the replies that no caller does.

Its subclasses are the policies: what a timeout means, and what is done when the link is lost.
"""

import contextlib
import functools
import os
import threading
import time
from queue import Empty, SimpleQueue

from hal._exiting import Stage, at_exit
from hal._threads import Latch, Race, start_thread
from hal.errors import ClosedError, HalError
from hal.ipc.client.driver import REST_SECONDS, SLICE_SECONDS, Driver
from hal.ipc.client.state import Call
from hal.ipc.references.carrier import ReferenceLink

#: For a worker that has been hung up on to run its exit handlers.
EXIT_GRACE_SECONDS = 5.0
#: For calls still running when the interpreter exits.
_SHUTDOWN_GRACE_SECONDS = 1.0
#: For done callbacks, when `close` has a timeout.
_CALLBACK_GRACE_SECONDS = 1.0
#: After so long with no call, slots of more than this size in all are given back.
_IDLE_SECONDS = 10.0
_IDLE_SLOT_BYTES = 16 << 20
#: News for the peer waits this long for a call to carry it.
_NEWS_SECONDS = 0.02

_running: set["Supervisor"] = set()


class Supervisor:
    closed_text: str
    serves_a_device = False

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.pid = 0
        self._link: ReferenceLink | None = None
        self._closing = False
        self._aborted = False
        self._closed = functools.partial(ClosedError, self.closed_text)
        self._ready: SimpleQueue[BaseException | None] = SimpleQueue()
        self._finished = Latch()
        #: Won by its thread's id, or by a `start` that Ctrl-C stopped before there was one.
        self._start = Race()

    # For any thread

    def start(self) -> None:
        """Return once calls can be made."""
        try:
            start_thread("hal-supervisor", self._run)
            if (error := self._ready.get()) is not None:
                raise error
        except BaseException:
            if not self._start.is_won_by(self):
                self.close(0)
            raise

    def begin_close(self) -> None:
        """Take no more calls, and stop once those taken are done. Takes no lock."""
        if self in _running:
            self.driver.refusal = self._closed
        self._closing = True
        self.driver.wake.put(None)

    def close(self, timeout: float | None) -> None:
        self.begin_close()
        if self._start.winner == threading.get_ident() or self.driver.is_reentered():
            # Waiting would be waiting for this very thread.
            if timeout is not None:
                self._abort()
            return
        try:
            self._finished.wait(timeout)
        finally:
            if not self._finished.is_set:
                self._abort()
                self._finished.wait()
        self.driver.completer.wait(None if timeout is None else _CALLBACK_GRACE_SECONDS)

    def close_soon(self, patience: float) -> None:
        """Give calls `patience` seconds, or an idle worker the time that it needs to exit."""
        busy = self.driver.is_reentered() or self.driver.survey()[1]
        self.close(patience if busy else EXIT_GRACE_SECONDS)

    def _abort(self) -> None:
        self._aborted = True
        self.driver.wake.put(None)

    def has_ended(self) -> bool:
        """Closed, or lost for good. A fork does not count."""
        return self._closing or self.driver.refusal not in (None, _inherited)

    # The policy, which runs in the supervisor's thread

    def _begin(self) -> None:
        """What `start` waits for."""
        self._open()

    def _open(self) -> None:
        """Make the link, and `_adopt` it."""
        raise NotImplementedError

    def _expire(self) -> float:
        """Give up the calls that are overdue, and return the time until the next one is.

        If that is 0 or less and no reply has come, `_lose` is called with no error.
        """
        raise NotImplementedError

    def _lose(self, link: ReferenceLink, error: HalError | None) -> None:
        """With the turn: close the link, and fail or keep its calls."""
        raise NotImplementedError

    def _mend(self, busy: bool) -> bool:
        """With no link: try for a new one if that is wanted, and say whether it was."""
        return False

    def _part(self, link: ReferenceLink) -> None:
        """Before an idle link is closed."""

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        """After the link has been closed."""

    # In the supervisor's thread

    def _run(self) -> None:
        if not self._start.is_won_by(threading.get_ident()):
            return
        _running.add(self)
        try:
            try:
                self.driver.completer.start()
                self._begin()
            except BaseException as error:
                self._ready.put(error)
                return
            self._ready.put(None)
            while self._step():
                pass
        finally:
            try:
                self._stop()
            finally:
                self.driver.completer.stop()
                _running.discard(self)
                self._finished.set()

    def _step(self) -> bool:
        """Do the next thing, or wait for it. Return False when there never will be one."""
        closing = self._closing  # read first: no call is taken after it is set
        busy, awaited = self.driver.survey()
        if self._aborted or (closing and not awaited):
            return False
        if self._link is None and self._mend(busy):
            pass
        elif self._link is not None and (busy or self.driver.fault is not None):
            self._attend(self._link)
        else:
            self._rest()
        return True

    def _attend(self, link: ReferenceLink) -> None:
        driver, left = self.driver, self._expire()
        if pause := driver.take_turn(left <= 0):
            self._nap(min(pause, max(left, REST_SECONDS)))
            return
        try:
            is_quiet = driver.fault is None and not driver.read(min(max(left, 0), SLICE_SECONDS))
            is_overdue = is_quiet and left <= 0 and self._expire() <= 0
            if (driver.fault is not None or is_overdue) and not self._aborted:
                self._link = None
                self._lose(link, driver.fault)
        finally:
            driver.give_turn_back()

    def _rest(self) -> None:
        link, driver = self._link, self.driver
        if not driver.may_sleep():
            self._nap(REST_SECONDS)
        elif link is not None and link.ledger.news:
            if not self._nap(_NEWS_SECONDS):
                driver.ping_if_idle()
        elif link is not None and link.slot_bytes() > _IDLE_SLOT_BYTES:
            latest = link.sequence
            if not self._nap(_IDLE_SECONDS):
                driver.ping_if_idle(sheds_unless_after=latest)
        else:
            self._nap(None)

    def _nap(self, seconds: float | None) -> bool:
        """Say whether it was woken."""
        with contextlib.suppress(Empty):
            self.driver.wake.get(timeout=seconds)
            return True
        return False

    def _adopt(self, link: ReferenceLink) -> None:
        self._link = link
        self.driver.connect(link)

    def _stop(self) -> None:
        link, driver = self._link, self.driver
        self._link, driver.refusal = None, self._closed
        while pause := driver.take_turn(True):
            self._nap(pause)
        begun: list[Call] = []
        is_idle = False
        if link is not None:
            begun = driver.disconnect()
            if is_idle := not (begun or driver.queued()):
                self._part(link)
            link.close()
        self._end(is_idle, begun)
        driver.fail(
            begun + driver.queued(),
            lambda call: ClosedError(f"The client was closed before {call} ended."),
        )
        driver.give_turn_back()
        if link is not None:
            link.ledger.close()

    def disown(self) -> None:
        self.driver.disown(_inherited)
        self._link, self._finished = None, Latch()
        self._finished.set()


def _inherited() -> ClosedError:
    return ClosedError(
        "A worker or a handle serves only the process that got it, and this is a fork of that "
        "process. Spawn a worker here, or connect to a named server."
    )


@at_exit(Stage.CALLS)
def _close_clients() -> None:
    _close_all([each for each in list(_running) if not each.serves_a_device])


@at_exit(Stage.ISOLATED_PROCESSES)
def _close_the_rest() -> None:
    _close_all(list(_running))


def _close_all(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.begin_close()
    deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
    for supervisor in supervisors:
        supervisor.close_soon(max(0.0, deadline - time.monotonic()))


def _disown_all() -> None:
    for supervisor in _running:
        supervisor.disown()
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)
