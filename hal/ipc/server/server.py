"""Named servers: one object, many clients."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, Self

from hal._checks import check_count, check_name
from hal._threads import Latch, Race, start_thread
from hal.errors import ClosedError, HalError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.server.reserve import Reserve
from hal.ipc.server.session import Session
from hal.ipc.wire.link import Received
from hal.ipc.wire.pool import SlotPool
from hal.ipc.wire.signals import (
    CALLS_AHEAD,
    FULL,
    GOODBYE,
    MOST_CALLS,
    OUT_OF_DESCRIPTORS,
    PING,
    SPARE_SIGNALS,
    STOPPED,
    WELCOME,
)
from hal.ipc.wire.signposts import Signpost
from hal.plugin.discovery import host_hooks

_log = logging.getLogger("hal")
#: The unread messages that every backend's channels hold.
_LEAST_CAPACITY = 16
#: For a client to copy the tensors of its last reply, whose memory goes with the server.
_COPY_GRACE_SECONDS = 2.0
#: After a failure to accept, such as for want of descriptors.
_ACCEPT_PAUSE_SECONDS = 0.01
#: How often `close` wakes the loop again.
_WAKE_SECONDS = 0.5


class Server:
    """Serves an object's public methods, under a name, to any process of this user.

    It has the name from the start, and answers once `run` or `start` is called.
    """

    def __init__(
        self,
        target: object,
        name: str,
        *,
        threads: int = 1,
        max_clients: int = 128,
        pool_bytes: int | None = None,
        allow_pickle: bool = False,
    ) -> None:
        check_name("server", name)
        if isinstance(target, type):
            raise TypeError(f"A server takes an object, not a class. Write {target.__name__}(...).")
        self._threads = _at_least_one("threads", threads)
        self._window = min(self._threads + CALLS_AHEAD, MOST_CALLS)
        self._max_clients = _at_least_one("max_clients", max_clients)
        self._hooks = hooks = host_hooks()
        if pool_bytes is None:
            pool_bytes = hooks.hal_devices()[0].memory // 4
        self._pool = SlotPool(name, check_count("pool_bytes", pool_bytes), self._shed_slots)
        self._target, self._name, self._allow_pickle = target, name, allow_pickle
        self._visits: dict[Any, Session] = {}
        self._queue: SimpleQueue[tuple[Session, Received] | None] = SimpleQueue()
        self._is_stopping = self._cannot_accept = False
        self._exit: BaseException | None = None
        #: Between `run` and `close`.
        self._claim = Race()
        self._finished, self._pid = Latch(), os.getpid()
        self._own_threads: list[threading.Thread] = []
        self._reserve = Reserve()
        self._listener, self._address = hooks.hal_listen(name)
        self._signpost = Signpost(name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def clients(self) -> int:
        """How many are connected."""
        return len(self._visits)

    def run(self) -> None:
        """Answer calls on this thread, until `stop`."""
        self._run(lambda: None)

    def start(self) -> Self:
        """Answer calls on a background thread."""
        news, ready = SimpleQueue[Exception | None](), Latch()

        def say_ready() -> None:
            ready.set()
            news.put(None)

        def run() -> None:
            try:
                self._run(say_ready)
            except Exception as error:
                if ready.is_set:
                    raise
                news.put(error)

        start_thread("hal-server", run)
        if (error := news.get()) is not None:
            raise error
        return self

    def stop(self) -> None:
        """Ask it to finish the calls in flight, and end. Safe in a method or a signal handler."""
        self._is_stopping = True
        if not self._finished.is_set:
            self._reserve.spend()
            with contextlib.suppress(HalError):  # a connection wakes the loop
                self._hooks.hal_hang_up(self._hooks.hal_connect(self._address))

    def close(self) -> None:
        """Stop, and wait until it has."""
        self.stop()
        if self._claim.is_won_by(self):
            self._stop_listening()
            self._finished.set()
        elif os.getpid() == self._pid and threading.current_thread() not in self._own_threads:
            while not self._finished.wait(_WAKE_SECONDS):
                self.stop()  # which may have lacked the descriptors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "stopped" if self._finished.is_set else f"{self.clients} clients"
        return f"<hal.Server {self._name!r}, {state}>"

    def _run(self, on_ready: Callable[[], object]) -> None:
        ticket = object()
        try:
            if not self._claim.is_won_by(ticket):
                raise ClosedError(f"Server {self._name!r} has been run or closed. Make another.")
            self._own_threads.append(threading.current_thread())
            for _ in range(self._threads if self._threads > 1 else 0):
                self._own_threads.append(start_thread("hal-server", self._work))
            self._reserve.fill()
            on_ready()
            self._loop()
            if self._exit is None:
                self._drain()
        finally:
            if self._claim.winner is ticket:
                self._shut()
        if self._exit is not None:
            raise self._exit

    def _stop_listening(self) -> None:
        self._signpost.take_down()
        self._hooks.hal_hang_up(self._listener)

    def _shut(self) -> None:
        self._stop_listening()
        for _ in self._own_threads[1:]:
            self._queue.put(None)
        for channel in list(self._visits):
            self._dismiss(channel)
        self._reserve.spend()
        self._finished.set()

    def _loop(self) -> None:
        listener = self._listener
        while not self._is_stopping:
            ready = self._hooks.hal_ready(listener, math.inf)
            for each in ready:  # one request from each, in turn
                self._serve(each)
            if listener in ready and not self._admit() and self._cannot_accept and len(ready) == 1:
                time.sleep(_ACCEPT_PAUSE_SECONDS)

    def _admit(self) -> bool:
        """Take one client, or turn it away, and say whether there was one."""
        self._reserve.spend()
        try:
            channel = self._hooks.hal_accept(self._listener, None, 0)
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
        if len(self._visits) >= self._max_clients or not has_room:
            for each in self._hooks.hal_ready(self._listener, 0):  # one may just have left
                self._serve(each)
        share = self._pool.share()
        link = ReferenceLink(self._hooks, channel, "a client", True, self._allow_pickle, share)
        self._visits[channel] = Session(link, self._target, True, bool(self._allow_pickle))
        if len(self._visits) > self._max_clients:
            self._dismiss(channel, FULL, self._max_clients)
        elif not (has_room or self._reserve.fill()):
            limit = self._reserve.limit()
            _log.warning("Server %r turns a client away: `ulimit -n` is %d.", self._name, limit)
            self._dismiss(channel, OUT_OF_DESCRIPTORS, limit)
            self._reserve.fill()
        elif self._threads > 1:
            self._welcome(link)
        return True

    def _welcome(self, link: ReferenceLink) -> None:
        """Let a client have enough calls in flight to keep every thread busy."""
        link.begins_at_once = False
        with contextlib.suppress(HalError):  # it has gone already, as the loop will find
            capacity = _LEAST_CAPACITY
            if "hal_capacity" in self._hooks.present:
                capacity = self._hooks.hal_capacity(link.channel)
            link.send_bare(WELCOME, min(self._window, capacity - SPARE_SIGNALS), "")

    def _serve(self, channel: object) -> bool:
        """Take one request, and say whether there was one."""
        if (visit := self._visits.get(channel)) is None:
            return False
        try:
            if self._threads == 1:
                return visit.serve(0)
            if (request := visit.receive(0)) is None:
                return False
            self._enqueue(visit, request)
        except Exception as error:  # whatever one client causes, the others are served
            if not isinstance(error, ClosedError):
                # Its text alone, or a handler that keeps records would keep the client's slots.
                _log.warning("Server %r drops a client: %s", self._name, str(error))
            self._dismiss(channel)
        return True

    def _enqueue(self, visit: Session, request: Received) -> None:
        if request.kind == PING:
            visit.answer(request)
            return
        with visit.lock:
            if len(visit.unanswered) >= self._window + SPARE_SIGNALS:
                raise HalError("It sends requests without waiting for their replies.")
            visit.unanswered.add(request.number)
        self._queue.put((visit, request))

    def _work(self) -> None:
        while self._answer_next():
            pass

    def _answer_next(self) -> bool:
        if (item := self._queue.get()) is None:
            return False
        visit, request = item
        try:
            with contextlib.suppress(Exception):  # the loop will find that the client has gone
                if not visit.is_closed:
                    visit.answer(request)
        except BaseException as error:  # such as from sys.exit() in a method
            self._exit = error
            self.stop()
        return True

    def _drain(self) -> None:
        while self._admit():
            pass
        self._stop_listening()
        for _ in range(self._window + SPARE_SIGNALS):
            if not any([self._serve(channel) for channel in list(self._visits)]):  # noqa: C419
                break
        for _ in self._own_threads[1:]:
            self._queue.put(None)
        for helper in self._own_threads[1:]:
            helper.join()
        deadline = time.monotonic() + _COPY_GRACE_SECONDS
        for visit in self._visits.values():
            with contextlib.suppress(Exception):
                while visit.link.ledger.leaving and (left := deadline - time.monotonic()) > 0:
                    visit.serve(left)

    def _dismiss(self, channel: object, reason: int = STOPPED, limit: int = 0) -> None:
        visit = self._visits.pop(channel)
        with visit.lock, contextlib.suppress(Exception):
            visit.link.send_bare(GOODBYE, reason, str(limit))
        visit.close()

    def _shed_slots(self) -> None:
        for visit in list(self._visits.values()):
            if visit.lock.acquire(blocking=False):
                try:
                    visit.link.drop_read_slots()
                finally:
                    visit.lock.release()


def serve(target: object, name: str, **options: Any) -> None:
    """Serve an object's public methods under a name, until SIGINT or SIGTERM.

    Calls in flight are then finished, unless a second signal comes. The options are `Server`'s.
    """
    with Server(target, name, **options) as server, _stopped_by_signals(server):
        server.run()


@contextlib.contextmanager
def _stopped_by_signals(server: Server) -> Iterator[None]:
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main = threading.current_thread() is threading.main_thread()
    taken = {n: old for n, old in defaults.items() if is_main and signal.getsignal(n) == old}

    pid = os.getpid()

    def restore() -> None:
        for number, handler in taken.items():
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        restore()
        if os.getpid() == pid:
            server.stop()
        else:  # a child that a method forked
            signal.raise_signal(number)

    try:
        for number in taken:
            signal.signal(number, stop)
        yield
    finally:
        restore()


def _at_least_one(name: str, count: int) -> int:
    if (number := check_count(name, count)) < 1:
        raise ValueError(f"{name} must be 1 or more, not {count}.")
    return number
