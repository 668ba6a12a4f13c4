"""The thread behind a worker or a connection: it reads replies, and sees to timeouts and deaths."""

import contextlib
import functools
import os
import threading
import time
from queue import Empty, SimpleQueue

from hal._exiting import Stage, at_exit
from hal._futures import Completer
from hal._threads import Latch, Race, start_thread
from hal.errors import ClosedError, HalError
from hal.ipc.calls import Call
from hal.ipc.client import REST_SECONDS, Client, Outcomes
from hal.ipc.link import PING, Link, failed

#: How often a busy supervisor looks whether it has been told to stop. An idle one sleeps.
SLICE_SECONDS = 0.05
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

    def __init__(self, client: Client) -> None:
        self.client = client
        self.pid = 0
        self._link: Link | None = None
        self._closing = False
        self._aborted = False
        self._closed = functools.partial(ClosedError, self.closed_text)
        self._completer = Completer()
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
            self.client.refusal = self._closed
        self._closing = True
        self.client.wake.put(None)

    def close(self, timeout: float | None) -> None:
        self.begin_close()
        if self._start.winner == threading.get_ident() or self.client.is_reentered():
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
        self._completer.wait(None if timeout is None else _CALLBACK_GRACE_SECONDS)

    def close_soon(self, patience: float) -> None:
        """Give calls `patience` seconds, or an idle worker the time that it needs to exit."""
        busy = self.client.is_reentered() or self.client.survey()[1]
        self.close(patience if busy else EXIT_GRACE_SECONDS)

    def _abort(self) -> None:
        self._aborted = True

    def has_ended(self) -> bool:
        """Closed, or lost for good. A fork does not count."""
        return self._closing or self.client.refusal not in (None, _inherited)

    # For subclasses, which run in the supervisor's thread

    def _open(self) -> None:
        """Make the link, and `_adopt` it."""
        raise NotImplementedError

    def _read_reply(self, link: Link) -> None:
        """Wait a little for a reply, and deal with calls that are overdue."""
        raise NotImplementedError

    def _lose(self, link: Link, error: HalError) -> None:
        raise NotImplementedError

    def _mend(self, busy: bool) -> bool:
        """With no link: try for a new one if that is wanted, and say whether it was."""
        return False

    def _part(self, link: Link) -> None:
        """Before an idle link is closed."""

    def _end(self, is_idle: bool, unanswered: list[Call]) -> None:
        """After the link has been closed."""

    # In the supervisor's thread

    def _run(self) -> None:
        if not self._start.is_won_by(threading.get_ident()):
            return
        _running.add(self)
        try:
            try:
                self._completer.start()
                self._open()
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
                self._completer.stop()
                _running.discard(self)
                self._finished.set()

    def _step(self) -> bool:
        """Do the next thing, or wait for it. Return False when there never will be one."""
        client = self.client
        closing = self._closing  # read first: no call is taken after it is set
        if client.may_rest(self._completer.is_idle()):
            with contextlib.suppress(Empty):
                client.wake.get(timeout=REST_SECONDS)
            return True
        busy, awaited = client.survey()
        if closing and not awaited:
            return False
        if self._aborted and busy:
            self._stop()
        elif self._link is None and self._mend(busy):
            pass
        elif busy and self._link is not None:
            self._settle(client.send_queued())
            self._read_reply(self._link)
        else:
            self._rest()
        return True

    def _rest(self) -> None:
        if self._link is not None and self._link.ledger.news:
            try:
                self.client.wake.get(timeout=_NEWS_SECONDS)
            except Empty:
                self.client.send_news()
            return
        bulky = self._link is not None and self._link.slot_bytes() > _IDLE_SLOT_BYTES
        start = time.monotonic()
        try:
            self.client.wake.get(timeout=_IDLE_SECONDS if bulky else None)
        except Empty:
            self.client.shed_slots(unless_since=start)

    def _adopt(self, link: Link) -> None:
        self._link = link
        self.client.connect(link)

    def _receive(self, link: Link, timeout: float) -> bool:
        """Say whether anything happened."""
        try:
            if (reply := self.client.take_stray()) is None:
                if self.client.fault is not None:
                    raise self.client.fault
                reply = link.receive(max(0.0, timeout))
        except HalError as error:
            if self._aborted:
                self._stop()
            else:
                self._lose(link, error)
            return True
        if reply is not None:
            self._settle(self.client.answered(reply))
        return reply is not None

    def _stop(self) -> None:
        link, client = self._link, self.client
        self._link, client.refusal = None, self._closed
        outcomes: Outcomes = []
        unanswered: list[Call] = []
        is_idle = False
        if link is not None:
            outcomes, unanswered = client.disconnect(link)
            if is_idle := all(call.kind == PING for call in unanswered):
                self._part(link)
            link.close()
        self._end(is_idle, unanswered)
        for call in unanswered + client.take_queued():
            outcomes.append(
                (call, failed(ClosedError(f"The client was closed before {call} ended.")))
            )
        self._settle(outcomes)
        if link is not None:
            link.ledger.close()

    def _settle(self, outcomes: Outcomes) -> None:
        for call, outcome in outcomes:
            call.settle(outcome, self._completer)

    def _disown(self) -> None:
        self.client.disown(_inherited)
        self._link = None
        self._completer, self._finished = Completer(), Latch()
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
        supervisor._disown()
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)
