"""The thread behind a worker or a connection: it reads the replies that no caller does.

Its subclasses are the policies: what a timeout means, and what is done when the link is lost.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from hal._exiting import Stage, at_exit
from hal._native import Lock
from hal._threads import Latch, Race, start_daemon
from hal.errors import ClosedError, HalError
from hal.ipc.client import upkeep
from hal.ipc.client.balancing import Balancer
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.driver import Driver
from hal.ipc.client.state import Call
from hal.ipc.client.upkeep import REST_SECONDS
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.board import Board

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

    def __init__(self, dispatcher: Dispatcher, board: Board, index: int) -> None:
        """It is for the process that has this gauge of the board."""
        self.dispatcher, self.driver = dispatcher, Driver(dispatcher.lock, board, index)
        self._index, self._balancer = index, Balancer(dispatcher, self.driver)
        board.hold(self)
        self.pid: int | None = 0
        self._link: ReferenceLink | None = None
        self._closing = False
        self._aborted = False
        #: Has another taken its place? It then ends once its calls and its streams have.
        self._is_superseded = False
        self._closed = functools.partial(ClosedError, self.closed_text)
        self._finished = Latch()
        #: Won by its thread's id, or by a `start` that Ctrl-C stopped before there was one.
        self._start = Race()

    # For any thread

    def launch(self, news: SimpleQueue[BaseException | None]) -> None:
        """`news` is given None once calls can be made, or else why they cannot."""
        start_daemon("hal-supervisor", self._run, news)

    def undo_start(self) -> None:
        if self._start.is_won_by(self):
            self.driver.board.let_go(self)
            self._finished.set()
        else:
            self.close(0)

    def supersede(self) -> None:
        self._is_superseded = True
        self.driver.wake.put(None)

    def hand_calls_on(self) -> None:
        self._balancer.evacuate()

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set

    def await_end(self, timeout: float) -> None:
        self._finished.wait(timeout)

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
        busy = self.driver.is_reentered() or upkeep.survey(self.driver)[1]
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

    def _tend(self) -> None:
        """Before each step: move the calls that would do better elsewhere."""
        self._balancer.tend()

    def _mend(self, busy: bool) -> bool:
        """With no link: try for a new one if that is wanted, and say whether it was."""
        return False

    def _part(self, link: ReferenceLink) -> None:
        """Before an idle link is closed."""

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        """After the link has been closed."""

    # In the supervisor's thread

    def _run(self, news: SimpleQueue[BaseException | None]) -> None:
        if not self._start.is_won_by(threading.get_ident()):
            return
        _running.add(self)
        try:
            try:
                self.driver.completer.start()
                self._begin()
            except BaseException as error:
                news.put(error)
                return
            news.put(None)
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
        is_superseded = self._is_superseded
        self.dispatcher.close_dropped()
        self._tend()
        busy, awaited = upkeep.survey(self.driver, streams_count=is_superseded and not closing)
        if self._aborted or ((closing or is_superseded) and not awaited):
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
        if pause := upkeep.take_turn(driver, left <= 0):
            self._nap(min(pause, max(left, REST_SECONDS)))
            return
        try:
            is_quiet = driver.fault is None and not driver.read(min(max(left, 0), driver.slice))
            if not is_quiet and (driver.calls.watched or driver.calls.streams):
                driver.read_all()
            if is_quiet and link.ledger.news:  # a stream may stay open, and idle, for any time
                upkeep.nudge(driver)
            is_overdue = is_quiet and left <= 0 and self._expire() <= 0
            if (driver.fault is not None or is_overdue) and not self._aborted:
                self._link = None
                self._lose(link, driver.fault)
        finally:
            upkeep.give_turn_back(driver)

    def _rest(self) -> None:
        link, driver = self._link, self.driver
        if not upkeep.may_sleep(driver):
            self._nap(REST_SECONDS)
        elif link is not None and link.ledger.news:
            if not self._nap(_NEWS_SECONDS):
                upkeep.ping_if_idle(driver)
        elif link is not None and link.slot_bytes() > _IDLE_SLOT_BYTES:
            latest = link.sequence
            if not self._nap(_IDLE_SECONDS):
                upkeep.ping_if_idle(driver, sheds_unless_after=latest)
        else:
            self._nap(None)

    def _fail_waiting(self, make_error: Callable[[Call], BaseException]) -> None:
        upkeep.fail(self.driver, upkeep.queued(self.driver), make_error)

    def _nap(self, seconds: float | None) -> bool:
        """Say whether it was woken."""
        with contextlib.suppress(Empty):
            self.driver.wake.get(timeout=seconds)
            return True
        return False

    def _adopt(self, link: ReferenceLink) -> None:
        self._link = link
        link.resolver.make_handle = self.dispatcher.make_handle
        upkeep.connect(self.driver, link)

    def _stop(self) -> None:
        link, driver = self._link, self.driver
        self._link, driver.refusal = None, self._closed
        while pause := upkeep.take_turn(driver, True):
            self._nap(pause)
        begun: list[Call] = []
        is_idle = False
        if link is not None:
            begun = upkeep.disconnect(driver)
            # A generator, or a coroutine, gets the time to clean up that an idle worker has.
            is_idle = all(call.inflow or call.slot.envelope.is_gentle for call in begun)
            if not (begun or upkeep.queued(driver)):
                self._part(link)
            link.close()
        self._end(is_idle, begun)
        upkeep.fail(
            driver,
            begun + upkeep.queued(driver),
            lambda call: ClosedError(f"The client was closed before {call} ended."),
        )
        upkeep.give_turn_back(driver)
        if link is not None:
            link.ledger.close()
        driver.board.let_go(self)

    def disown(self) -> None:
        self.driver.lock = self.dispatcher.lock = Lock()  # which another thread may have held
        upkeep.disown(self.driver, _inherited)
        self._link, self._finished = None, Latch()
        self._finished.set()


def start_all(supervisors: Sequence[Supervisor]) -> None:
    """Return once each can take calls."""
    try:
        _launch_all(supervisors)
    except BaseException:
        _undo_all(supervisors)
        raise


def _launch_all(supervisors: Sequence[Supervisor]) -> None:
    news = SimpleQueue[BaseException | None]()
    for supervisor in supervisors:
        supervisor.launch(news)
    for _ in supervisors:
        if (error := news.get()) is not None:
            raise error


def _undo_all(supervisors: Sequence[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.undo_start()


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
