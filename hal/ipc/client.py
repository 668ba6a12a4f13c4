"""The caller's side of a link: which calls are queued, which are sent, and who reads the replies.

A call that is alone reads its own reply, so that the usual case involves no other thread. All else
(futures, concurrent calls, timeouts, deaths, interruptions) is left to the supervisor's thread.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import get_ident
from time import monotonic
from typing import Any

from hal._futures import Pending
from hal.errors import ClosedError, HalError
from hal.ipc.calls import Call, failure_of, method_call, ping
from hal.ipc.link import RESULT, Link, Received, failed

#: The most calls in flight, each with a slot each way. The rest wait here, in private memory.
_WINDOW = 8
#: Beyond two calls, the most that their arguments may take.
_WINDOW_BYTES = 64 << 20

Outcomes = list[tuple[Call, Received]]


class Client:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        #: Never taken twice by one thread, but it knows its owner.
        self._lock: Any = threading.RLock()
        #: Tells the supervisor to look again. Safe to use in a finalizer, unlike a lock.
        self.wake: SimpleQueue[None] = SimpleQueue()
        self._link: Link | None = None
        self._queued: deque[Call] = deque()
        self._sent: dict[int, Call] = {}
        #: The call whose own thread is reading the link, and that thread.
        self._reader: Call | None = None
        self._reading_thread = 0
        #: When the worker became free to start the oldest call in flight.
        self._since = 0.0
        #: Makes the error for new calls, once none are taken.
        self.refusal: Callable[[], HalError] | None = None

    # For callers

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = method_call(method, args, kwargs)
        if self.is_reentered():
            raise _reentered()
        try:
            with self._lock:
                link = self._link
                if link is None or self._sent or self._queued or self.refusal is not None:
                    link = None
                    call.mailbox = SimpleQueue()
                    self._admit(call)
                else:
                    self._reading_thread = get_ident()
                    self._reader = call
                    self._send(link, call)
            reply = None
            if link is not None:
                try:
                    reply = link.receive(self.timeout)
                except ClosedError:
                    pass  # the supervisor will find the same
                with self._lock:
                    if reply is None:
                        call.mailbox = SimpleQueue()
                    else:
                        del self._sent[call.number]
                    self._reader = None
                    if self._sent or self._queued or self.refusal is not None:
                        if reply is not None:
                            self._since = monotonic()
                        self.wake.put(None)
            if reply is None:
                assert call.mailbox is not None
                reply = call.mailbox.get()
        except BaseException:
            self._abandon(call)
            raise
        if reply[0] == RESULT:
            return reply[3]
        try:
            raise failure_of(reply)
        finally:
            del reply  # or the traceback would hold its own exception, and so the arguments

    def submit(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pending:
        call = method_call(method, args, kwargs)
        if self._lock._is_owned():
            raise _reentered()
        call.future = future = Pending()
        try:
            with self._lock:
                self._admit(call)
                if call.slot is None:
                    call.message.detach()
                else:
                    call.message.arrays = call.slot.views  # in case it must be sent again
        except BaseException:
            self._abandon(call)
            raise
        return future

    def is_reentered(self) -> bool:
        """Is this a signal handler or finalizer, with the client held by what it interrupted?"""
        reading = self._reader is not None and self._reading_thread == get_ident()
        return reading or self._lock._is_owned()

    def _admit(self, call: Call) -> None:
        if self.refusal is not None:
            raise self.refusal()
        if not self._sent and not self._queued:
            self.wake.put(None)
        if self._link is None or self._queued or not self._has_room():
            self._queued.append(call)
        else:
            call.begin()
            self._send(self._link, call)

    def _has_room(self) -> bool:
        if len(self._sent) < 2:
            return True
        nbytes = sum([call.message.plan.nbytes for call in self._sent.values()])
        return len(self._sent) < _WINDOW and nbytes < _WINDOW_BYTES

    def _send(self, link: Link, call: Call) -> None:
        call.slot = slot = link.write(call.message)
        call.number = slot.sequence
        if not self._sent:
            self._since = monotonic()
        self._sent[call.number] = call
        try:
            link.send(call.kind, call.number, call.name, call.message, slot)
        except ClosedError:
            pass  # whoever reads the link will find the same

    def _abandon(self, call: Call) -> None:
        """Clean up after a caller that stopped at any point at all, as with Ctrl-C."""
        with self._lock:
            call.abandoned = True
            if call in self._queued:  # it refers to arrays that the caller may now change
                self._queued.remove(call)
            if self._reader is call:
                assert self._link is not None
                self._link.start_afresh()
                self._reader = None
            if self._sent.get(call.number) is call:
                # Its request may not have gone, or its reply may have been read and lost. Replies
                # come in order, so the answer to a ping settles that.
                self._queued.appendleft(ping())
            self.wake.put(None)

    # For the supervisor

    def connect(self, link: Link) -> None:
        link.on_new_slot = functools.partial(self.wake.put, None)
        with self._lock:
            self._link = link

    def shed_slots(self, unless_since: float) -> None:
        """Give back both sides' slots, if no call has been made since that time."""
        with self._lock:
            if self._link and not self._sent and not self._queued and self._since < unless_since:
                self._link.shed_slots()
                self._queued.append(ping())

    def survey(self) -> tuple[bool, bool]:
        """Say whether the supervisor has calls to see to, and whether anybody awaits one."""
        with self._lock:
            if self._reader is not None:
                return False, True
            for calls in (self._sent.values(), self._queued):
                for call in calls:
                    if not call.abandoned:
                        return True, True
            return bool(self._sent or self._queued), False

    def send_queued(self) -> Outcomes:
        """Fill the window. Return the calls that could not be sent."""
        unsent: Outcomes = []
        with self._lock:
            while self._link is not None and self._queued and self._has_room():
                call = self._queued.popleft()
                try:
                    if call.begin():
                        self._send(self._link, call)
                except Exception as error:
                    self._sent.pop(call.number, None)
                    unsent.append((call, failed(error)))
        return unsent

    def time_left(self) -> float | None:
        """How long the oldest call may yet take, or None if the supervisor must not read."""
        with self._lock:
            if self._reader is not None or not self._sent:
                return None
            return self._since + self.timeout - monotonic()

    def oldest(self) -> Call | None:
        with self._lock:
            return next(iter(self._sent.values()), None)

    def answered(self, reply: Received) -> Outcomes:
        number = reply[1]
        with self._lock:
            self._since = monotonic()
            # Any earlier ones were abandoned, and their replies lost or never to come.
            done = [self._sent.pop(sent) for sent in list(self._sent) if sent <= number]
        return [(call, reply) for call in done if call.number == number]

    def disconnect(self, link: Link) -> tuple[Outcomes, list[Call]]:
        """Give up a dead worker's link. Return what it had answered, and the rest in flight."""
        with self._lock:
            self._link = None
        outcomes: Outcomes = []
        with contextlib.suppress(HalError):
            while (reply := link.receive(0)) is not None:
                outcomes += self.answered(reply)
        with self._lock:
            unanswered = list(self._sent.values())
            self._sent.clear()
        return outcomes, unanswered

    def requeue(self, calls: list[Call]) -> None:
        with self._lock:
            for call in reversed(calls):
                call.number, call.slot = 0, None
                if not call.abandoned:
                    self._queued.appendleft(call)

    def take_queued(self) -> list[Call]:
        with self._lock:
            calls = list(self._queued)
            self._queued.clear()
        return calls

    def disown(self, refusal: Callable[[], HalError]) -> None:
        """In a forked child, which lacks the threads that held the lock and awaited the calls."""
        self.refusal = refusal
        self._lock = threading.RLock()
        self._link = self._reader = None
        self._queued.clear()
        self._sent.clear()


def _reentered() -> RuntimeError:
    return RuntimeError(
        "A signal handler or finalizer cannot call a worker in the middle of its own thread's "
        "call. Set a flag there, and make the call afterwards."
    )
