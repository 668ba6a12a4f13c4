"""The loop of a process that serves one object to many clients."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from hal._waiting import poll
from hal.errors import ClosedError, HalError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.server.agenda import Agenda
from hal.ipc.server.cancelling import current
from hal.ipc.server.door import Door, knock
from hal.ipc.server.replies import Replier
from hal.ipc.server.reserve import Reserve
from hal.ipc.server.service import Service
from hal.ipc.server.session import Session
from hal.ipc.server.targets import check_target
from hal.ipc.wire import dials
from hal.ipc.wire.board import STOPPING
from hal.ipc.wire.pool import SlotPool
from hal.ipc.wire.signals import FULL, GOODBYE, OUT_OF_DESCRIPTORS, SPARE_SIGNALS, STOPPED
from hal.plugin.discovery import host_hooks

_log = logging.getLogger("hal")
#: For a client to copy the tensors of its last reply, whose memory goes with the server, and again
#: for generators to clean up.
_LAST_SECONDS = 2.0
#: For the streams that are open when it is stopped, which may have no end or no reader.
_STREAM_GRACE_SECONDS = 5.0
#: After a failure to accept, such as for want of descriptors.
_ACCEPT_PAUSE_SECONDS = 0.01
#: With its listener closed it polls its clients, and pauses for between these when none calls.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01


class Options(NamedTuple):
    threads: int
    max_clients: int
    pool_bytes: int
    allow_pickle: bool


class Reception(Service):
    def __init__(self, target: object, door: Door, options: Options, index: int = 0) -> None:
        """`index` says which of the board's gauges is this process's."""
        super().__init__(door)
        self._target, self._name, self._options = target, door.name, options
        self._hooks = host_hooks()
        self._pool = SlotPool(door.name, options.pool_bytes, self._shed_slots)
        self._agenda = Agenda(options.threads, self._note_exit)
        self._batched_names = check_target(target)
        self._visits: dict[Any, Session] = {}
        self._is_leaving = self._cannot_accept = False
        self._exit: BaseException | None = None
        self._reserve = Reserve()
        self._pause, self._rounds = _SHORTEST_PAUSE, 0
        self._gauge = gauge = door.board.gauges[index]
        gauge.put_text(dials.ADDRESS, dials.ADDRESS_WORDS, door.address.encode())
        gauge.put(dials.PID, os.getpid())
        gauge.put(dials.BADGE, door.board.badge)
        gauge.put(dials.IS_READY, True)

    def count_clients(self) -> int:
        return len(self._visits)

    def _stop(self) -> None:
        self._reserve.spend()
        super()._stop()

    def _is_own(self, thread: threading.Thread) -> bool:
        return super()._is_own(thread) or self._agenda.has_thread(thread)

    def _note_exit(self, error: BaseException) -> None:
        self._exit, self._is_stopping = error, True
        self._reserve.spend()
        knock(self.door.address)  # and not `stop`: one replica's exit is not the server's

    def _serve(self, on_ready: Callable[[], object]) -> None:
        token = current.set(None)
        try:
            self._agenda.start()
            self._reserve.fill()
            on_ready()
            self._loop()
            if self._exit is None:
                self._drain()
        finally:
            current.reset(token)
        if self._exit is not None:
            raise self._exit

    def _clean_up(self) -> None:
        try:
            self._dismiss_all()
            if self._exit is None:  # generators may be running their `finally` on other threads
                poll(lambda: not self._gauge.get(dials.STREAMS) or None, _LAST_SECONDS)
        finally:
            self._agenda.stop()
            self._reserve.spend()

    def _dismiss_all(self) -> None:
        for channel in list(self._visits):
            self._dismiss(channel)

    def _loop(self) -> None:
        turn, take = self._agenda.turn, self._take
        self._is_leaving = self._is_ending()
        while not (self._is_leaving or self._is_stopping):
            turn(take)

    def _take(self, timeout: float) -> bool:
        listener = self.door.listener
        ready = self._hooks.hal_ready(listener, timeout)
        if len(ready) > 1:
            ready = self._in_turn(ready)
        for each in ready:  # one request from each
            self._serve_one(each)
        if listener in ready:
            self._is_leaving = self._is_ending()
            if not self._admit() and self._cannot_accept and len(ready) == 1:
                time.sleep(_ACCEPT_PAUSE_SECONDS)
        return bool(ready)

    def _in_turn(self, ready: list[Any]) -> list[Any]:
        """Whoever is served last in a round is too late for the next, so that must rotate."""
        self._rounds += 1
        first = self._rounds % len(ready)
        return [*ready[first:], *ready[:first]]

    def _admit(self) -> bool:
        """Take one client, or turn it away, and say whether there was one."""
        listener, most = self.door.listener, self._options.max_clients
        self._reserve.spend()
        try:
            channel = self._hooks.hal_accept(listener, None, 0)
        except HalError as error:
            if not self._cannot_accept:
                _log.warning("Server %r cannot take a client: %s", self._name, str(error))
            self._cannot_accept = True
            return False
        finally:
            has_room = self._reserve.fill()
        self._cannot_accept = False
        if channel is None:
            return False
        if len(self._visits) >= most or not has_room:
            for each in self._hooks.hal_ready(listener, 0):  # one may just have left
                self._serve_one(each)
        self._visits[channel] = visit = self._session_on(channel)
        if len(self._visits) > most:
            self._dismiss(channel, FULL, most)
        elif not (has_room or self._reserve.fill()):
            limit = self._reserve.limit()
            _log.warning("Server %r turns a client away: `ulimit -n` is %d.", self._name, limit)
            self._dismiss(channel, OUT_OF_DESCRIPTORS, limit)
            self._reserve.fill()
        else:
            visit.widen(self._options.threads)
        return True

    def _session_on(self, channel: object) -> Session:
        allow_pickle, share = self._options.allow_pickle, self._pool.share()
        link = ReferenceLink(self._hooks, channel, "a client", True, allow_pickle, share)
        link.later_names = self._batched_names
        replier = Replier(link, stops_on_ctrl_c=True, allow_pickle=allow_pickle)
        replier.board, replier.gauge = self.door.board, self._gauge
        return Session(link, self._target, self._agenda, replier, self._pool.nbytes)

    def _serve_one(self, channel: object) -> bool:
        """Take one request, and say whether there was one."""
        if (visit := self._visits.get(channel)) is None:
            return False
        try:
            return visit.serve(0)
        except Exception as error:  # whatever one client causes, the others are served
            if not isinstance(error, ClosedError):
                # Its text alone, or a handler that keeps records would keep the client's slots.
                _log.warning("Server %r drops a client: %s", self._name, str(error))
            self._dismiss(channel)
        return True

    # Ending

    def _drain(self) -> None:
        while self._admit():
            pass
        self.door.shut()
        window = max([visit.window for visit in self._visits.values()], default=0)
        for _ in range(window + SPARE_SIGNALS):
            if not self._take_from_each(0):
                break
        # A server that has been replaced is in no hurry, unless it is stopped as well.
        while self._is_working(streams_count=True) and not self._is_stopped():
            self._agenda.turn(self._take_from_each)
        for visit in self._visits.values():
            visit.refuse_calls()
        self._agenda.hurry()
        deadline = time.monotonic() + _STREAM_GRACE_SECONDS
        while self._is_working(streams_count=time.monotonic() < deadline):
            self._agenda.turn(self._take_from_each)
        self._await_copies()

    def _is_stopped(self) -> bool:
        return self._is_stopping or self.door.board.state == STOPPING

    def _is_working(self, streams_count: bool) -> bool:
        # A call whose client has gone is in no session, but may be on another thread.
        return self._exit is None and (
            self._gauge.get(dials.RUNNING) > 0
            or any(
                len(visit.replier.unanswered) > (0 if streams_count else len(visit.outlet.streams))
                for visit in self._visits.values()
            )
        )

    def _take_from_each(self, timeout: float) -> bool:
        if any([self._serve_one(channel) for channel in list(self._visits)]):  # noqa: C419
            self._pause = _SHORTEST_PAUSE
            return True
        time.sleep(min(timeout, self._pause))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return False

    def _await_copies(self) -> None:
        deadline = time.monotonic() + _LAST_SECONDS
        for visit in self._visits.values():
            with contextlib.suppress(Exception):
                while visit.link.ledger.leaving and (left := deadline - time.monotonic()) > 0:
                    visit.serve(left)

    def _dismiss(self, channel: object, reason: int = STOPPED, limit: int = 0) -> None:
        visit = self._visits.pop(channel)
        with visit.replier.lock, contextlib.suppress(Exception):
            visit.link.send_bare(GOODBYE, reason, str(limit))
        visit.close()
        self.door.board.sweep()

    def _shed_slots(self) -> None:
        for visit in list(self._visits.values()):
            if visit.replier.lock.acquire(blocking=False):
                try:
                    visit.link.drop_read_slots()
                finally:
                    visit.replier.lock.release()
