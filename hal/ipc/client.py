"""The caller's side of a link: which calls are queued, which are sent, and who reads the replies.

A call that is alone reads its own reply, so that the usual case involves no other thread. All else
(futures, concurrent calls, timeouts, deaths, interruptions) is left to the supervisor's thread.
"""

import contextlib
import functools
import itertools
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Container
from concurrent.futures import CancelledError
from queue import SimpleQueue
from threading import get_ident
from time import monotonic
from typing import Any

from hal._futures import Pending
from hal.errors import ClosedError, HalError
from hal.ipc.calls import Call, failure_of, ping
from hal.ipc.link import PING, RESULT, Link, Received, failed
from hal.ipc.remote import RemoteObject

#: The most calls in flight, each with a slot each way. The rest wait here, in private memory.
_WINDOW = 8
#: Beyond two calls, the most that their arguments may take.
_WINDOW_BYTES = 64 << 20

#: How long the supervisor stands back for threads that read their futures' replies.
REST_SECONDS = 0.001

Outcomes = list[tuple[Call, Received]]
_size_of = operator.attrgetter("message.shaped.nbytes")
_is_abandoned = operator.attrgetter("abandoned")


class Client:
    def __init__(self, timeout: float, is_shared: bool) -> None:
        """`is_shared` is for a named server, whose other clients' calls are not seen from here."""
        self.timeout = timeout
        self._is_shared = is_shared
        #: A reference to the public object, which handles keep alive.
        self.owner: Callable[[], object] = lambda: None
        self._known: Container[int] = ()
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
        #: A reply to another call, which that thread read in place of its own.
        self._stray: Received | None = None
        #: When a thread last waited for a future, and whether the supervisor is leaving it to read.
        self._wanted_at, self._is_resting = -math.inf, False
        #: When the worker became free to start the oldest call in flight.
        self._since = 0.0
        #: Makes the error for new calls, once none are taken.
        self.refusal: Callable[[], HalError] | None = None
        #: What ended the link, if a caller's own read came upon it.
        self.fault: HalError | None = None

    # For callers

    def call(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], handle: object = None
    ) -> Any:
        call = Call(method, args, kwargs, handle, self._known)
        if (self._reader is not None or self._lock._is_owned()) and self.is_reentered():
            raise _reentered()
        try:
            if (references := call.message.references) is not None or self._is_shared:
                self._prepare(call)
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
                except HalError as error:
                    self.fault = error.with_traceback(None)  # for the supervisor to act on
                with self._lock:
                    if reply is not None and reply[1] != call.number:
                        self._stray, reply = reply, None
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
            elif references is not None:
                references.take_back(is_returned=True)
        except BaseException:
            self._abandon(call)
            raise
        if reply[0] == RESULT:
            return reply[3]
        try:
            raise failure_of(reply)
        finally:
            del reply  # or the traceback would hold its own exception, and so the arguments

    def submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], handle: object = None
    ) -> Pending:
        call = Call(method, args, kwargs, handle, self._known)
        call.future = future = Pending()
        self._start(call)
        if call.slot is not None and call.message.references is None:
            future.hurry = functools.partial(self._fetch, call.number, id(future))
        return future

    def post(self, method: str, *args: Any) -> SimpleQueue[Received]:
        """Like `submit`, with a mailbox, for which a wait is safe from Ctrl-C."""
        call = Call(method, args, {}, None, self._known)
        call.mailbox = mailbox = SimpleQueue[Received]()
        self._start(call)
        return mailbox

    def _start(self, call: Call) -> None:
        if self._lock._is_owned():
            raise _reentered()
        try:
            self._prepare(call)
            with self._lock:
                self._admit(call)
                if call.slot is None:
                    call.message.detach()
                else:
                    call.message.arrays = call.slot.views  # in case it must be sent again
        except BaseException:
            self._abandon(call)
            raise

    def _prepare(self, call: Call) -> None:
        if self._is_shared:
            call.deadline = monotonic() + self.timeout
        if (references := call.message.references) is not None and references.tensors:
            # A named server must not wait for the event of a client that may die.
            references.hand_over(True, by_event=not self._is_shared, deadline=call.deadline)

    def is_reentered(self) -> bool:
        """Is this a signal handler or finalizer, with the client held by what it interrupted?"""
        reading = self._reader is not None and self._reading_thread == get_ident()
        return reading or self._lock._is_owned()

    def _admit(self, call: Call) -> None:
        if self.refusal is not None:
            raise self.refusal()
        is_held = self._link is None or self._queued or not self._has_room()
        if self._is_resting:
            if is_held or call.future is None:
                self._rouse()
        elif not self._sent and not self._queued:
            self.wake.put(None)
        if is_held:
            self._queued.append(call)
        else:
            assert self._link is not None
            call.begin()
            self._send(self._link, call)

    def _fetch(self, number: int, future_id: int) -> None:
        """For a thread that waits for a future: read the reply itself, if that is next and quick.

        Having two more threads hand it on takes twice as long as a small call does.
        """
        if self._lock._is_owned():  # by what this signal handler or finalizer has interrupted
            return
        call = reply = None
        try:
            with self._lock:
                self._wanted_at, link, call = monotonic(), self._link, self._sent.get(number)
                if call is None or (future := call.future) is None:
                    return
                call.is_awaited = True
                if not self._is_resting:
                    return
                # A restarted worker's calls are numbered afresh, so the number may be another's.
                is_next = id(future) == future_id and number == next(iter(self._sent))
                if link is None or self._reader or self._stray or not is_next:
                    self._rouse()
                    return
                self._reading_thread, self._reader = get_ident(), call
            try:
                reply = link.receive(REST_SECONDS)
            except HalError as error:
                self.fault = error.with_traceback(None)
            with self._lock:
                if reply and reply[:2] == (RESULT, number) and future.finish_if_unwatched(reply[3]):
                    call.future = call.slot = reply = None
                    del self._sent[number]
                    self._since = monotonic()
                self._reader, self._stray = None, reply
                if call.future or self._queued or not self._is_resting:
                    self._rouse()
        except BaseException:
            with self._lock:
                if call is not None and self._reader is call:
                    self._leave_to_supervisor(call, reply)
                self._rouse()
            raise

    def _leave_to_supervisor(self, call: Call, reply: Received | None) -> None:
        """After Ctrl-C in `_fetch`."""
        assert self._link is not None
        self._reader, self._stray = None, reply
        if call.future is not None and call.future.done():
            call.future.wake()
            call.future = None
        if reply is None:  # it may have been read and lost, which a ping settles
            self._link.start_afresh()
            self._queued.appendleft(ping())

    def _rouse(self) -> None:
        self._wanted_at, self._is_resting = -math.inf, False
        self.wake.put(None)

    def _has_room(self) -> bool:
        if len(self._sent) < 2:
            return True
        return len(self._sent) < _WINDOW and sum(map(_size_of, self._sent.values())) < _WINDOW_BYTES

    def _send(self, link: Link, call: Call) -> None:
        call.slot = slot = link.write(call.message)
        call.number = number = slot.sequence
        if not self._sent:
            self._since = monotonic()
        self._sent[number] = call
        try:
            link.send(call.kind, number, call.name, call.message, slot)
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
            if is_out := self._sent.get(call.number) is call:
                # Its request may not have gone, or a reply may have been read and lost. A ping is
                # answered after all that came before it, which settles that.
                self._queued.appendleft(ping())
            self.wake.put(None)
        if not is_out:
            call.take_back(is_returned=call.number != 0)

    # For the supervisor

    def may_rest(self, is_all_delivered: bool) -> bool:
        """Are futures being waited for so often that their threads had better read the replies?"""
        with self._lock:
            is_wanted = monotonic() - self._wanted_at < REST_SECONDS and self.refusal is None
            self._is_resting = is_wanted and is_all_delivered and not self._needs_supervisor()
            return self._is_resting

    def _needs_supervisor(self) -> bool:
        others = (call for call in self._sent.values() if call is not self._reader)
        has_sleepers = any(call.future is None or call.is_awaited for call in others)
        return has_sleepers or bool(self._queued or self._stray or self.fault)

    def connect(self, link: Link) -> None:
        link.on_new_slot = link.ledger.on_news = functools.partial(self.wake.put, None)
        link.resolver.make_handle = lambda token, name: RemoteObject(
            token, name, self, self.owner()
        )
        with self._lock:
            self._link, self._known, self.fault = link, link.ledger.known, None

    def send_news(self) -> None:
        """Have a ping carry the ledger's news, unless a call will."""
        with self._lock:
            if self._link and self._link.ledger.news and not self._sent and not self._queued:
                self._queued.append(ping())

    def take_stray(self) -> Received | None:
        with self._lock:
            reply, self._stray = self._stray, None
        return reply

    def expire(self) -> tuple[list[Call], float]:
        """Abandon the overdue calls. Return those, and the time until the next is."""
        overdue, now, left = [], monotonic(), math.inf
        with self._lock:
            for call in itertools.chain(self._sent.values(), self._queued):
                if not call.abandoned:
                    if call.deadline > now:
                        left = call.deadline - now
                        break
                    call.abandoned = True
                    overdue.append(call)
            unsent = [call for call in overdue if call.slot is None]
            for call in unsent:
                self._queued.remove(call)
        for call in unsent:
            call.take_back(is_returned=False)
        return overdue, left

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
            calls = itertools.chain(self._sent.values(), self._queued)
            return bool(self._sent or self._queued), not all(map(_is_abandoned, calls))

    def send_queued(self) -> Outcomes:
        """Fill the window. Return the calls that could not be sent."""
        unsent: Outcomes = []
        with self._lock:
            while self._link is not None and self._queued and self._has_room():
                call = self._queued.popleft()
                try:
                    if call.begin():
                        self._send(self._link, call)
                    else:
                        call.future = None
                        unsent.append((call, failed(CancelledError())))  # to end its loan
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
            if (call := self._sent.pop(number, None)) is None:
                return []
            # Before a ping, any others were never sent, or their replies were lost.
            lost = [self._sent.pop(n) for n in list(self._sent) if call.kind == PING and n < number]
        for each in (call, *lost):
            each.take_back(is_returned=True)
        return [(call, reply), *((each, failed(_lost(each))) for each in lost)]

    def disconnect(self, link: Link) -> tuple[Outcomes, list[Call]]:
        """Give up a dead worker's link. Return what it had answered, and the rest in flight."""
        with self._lock:
            self._link, self._known = None, ()
        outcomes = self.answered(stray) if (stray := self.take_stray()) else []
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
        for call in calls:
            if call.abandoned:
                call.take_back(is_returned=False)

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


def _lost(call: Call) -> HalError:
    return HalError(f"The reply to {call} was lost when the thread that read it was interrupted.")
