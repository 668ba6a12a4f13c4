"""The caller's side of a link: it sends the calls, reads the replies, and tells `state` of each.

One thread at a time has the *turn* to read, and deals with whatever comes. A caller that waits
takes the turn if it is free, so that the usual call involves no other thread. Otherwise it sleeps
until it is given its outcome. The supervisor takes the turn when no caller does.
"""

import contextlib
import functools
from collections.abc import Callable, Container
from math import inf
from queue import SimpleQueue
from threading import get_ident, main_thread
from time import monotonic
from typing import Any

from hal._futures import Completer
from hal._native import Lock
from hal.errors import ClosedError, HalError
from hal.ipc.client.futures import CANCELLED, CallFuture
from hal.ipc.client.state import (
    ABANDONED,
    ANSWERED,
    DOUBTFUL,
    QUEUED,
    SENT,
    STAND_IN,
    STREAMING,
    SURE,
    Call,
    Calls,
)
from hal.ipc.client.text import encode_name, failure_of
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import packers
from hal.ipc.references.remote import RemoteObject
from hal.ipc.wire.link import Link, Received, failed
from hal.ipc.wire.signals import (
    CALL,
    CALL_ON,
    CALLS_AHEAD,
    MOST_CALLS,
    PING,
    PONG,
    RESULT,
    WELCOME,
)
from hal.tree.messages import frozen, pack

#: How often a thread that has the turn looks whether it should give it up.
SLICE_SECONDS = 0.05
#: How long the supervisor stands back for a thread that may read its futures' replies itself.
#: Having other threads hand a reply on takes ten times as long as a small call does.
REST_SECONDS = 0.001
#: How long such a thread reads. After that it sleeps, and its signal handlers may make calls.
HURRY_SECONDS = 0.002


class Driver:
    def __init__(self, timeout: float, is_shared: bool, allow_pickle: bool) -> None:
        """`is_shared` is for a named server, whose other clients' calls are not seen from here."""
        self.timeout = timeout
        self._is_shared = is_shared
        self.allow_pickle, self._packer = allow_pickle, packers[allow_pickle]
        self.calls = Calls(CALLS_AHEAD)
        self.completer = Completer()
        #: A reference to the public object, which handles keep alive.
        self.owner: Callable[[], object] = lambda: None
        #: Guards `calls`, the turn, and sending. Never taken twice by one thread, but it knows its
        #: owner.
        self._lock: Any = Lock()
        self._link: Link | None = None
        self._known: Container[int] = ()
        #: The thread that has the turn, or 0.
        self._reader = 0
        #: When the peer became free to start the oldest call in flight, if there is a timeout.
        self._since = 0.0
        #: Makes the error for new calls, once none are taken.
        self.refusal: Callable[[], HalError] | None = None
        #: What ended the link, for the supervisor to act on.
        self.fault: HalError | None = None
        #: Tells the supervisor to look again. Safe to use in a finalizer, unlike a lock.
        self.wake: SimpleQueue[None] = SimpleQueue()
        #: Will the supervisor look again only if it is told to? Must it have the next turn?
        self._is_asleep = self._insists = False
        #: Since it last looked, has a caller done something after which it may take the turn?
        self._is_lively = False

    # Making calls

    def call(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], handle: object = None
    ) -> Any:
        call = self._request(method, args, kwargs, handle)
        if self.is_reentered():
            raise _reentered()
        try:
            self._start(call)
            self._read_for(call, call.deadline - monotonic() if self._is_shared else self.timeout)
            if call.outcome is None:
                self._sleep_for(call)
        except BaseException:
            self._abandon(call)
            raise
        reply = call.outcome
        if reply.kind == RESULT:
            return reply.tree
        try:
            raise failure_of(reply, self.allow_pickle)
        finally:
            reply.tree = None  # or the traceback would hold its own exception, and so the arguments

    def submit(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], handle: object = None
    ) -> CallFuture:
        call = self._request(method, args, kwargs, handle)
        future = CallFuture(self, call)
        call.notify = future.settle
        # Any use of a lent tensor waits for the reply, and does not know to read it.
        self._leave(call, call.references is not None)
        return future

    def post(
        self, method: str, args: tuple[Any, ...], notify: Callable[[Any], None], is_watched: bool
    ) -> Call:
        """Start a call whose outcome goes to `notify`, perhaps twice, on whichever thread reads."""
        call = self._request(method, args, {}, None)
        call.notify = notify
        self._leave(call, is_watched)
        return call

    def is_reentered(self) -> bool:
        """Is this a signal handler or finalizer, with the driver held by what it interrupted?"""
        return (self._reader != 0 and self._reader == get_ident()) or self._lock._is_owned()

    def _request(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], handle: object
    ) -> Call:
        if not isinstance(method, str):
            raise TypeError(f"The first argument must be the method's name, not {method!r}.")
        name = encode_name(method)
        if handle is not None:
            args = (handle, *args)
        tree: Any = args
        if kwargs:
            tree = {index: args[index] for index in range(len(args))}
            tree.update(kwargs)
        packed = self._packer.pack(tree, "arguments", self._known)
        return Call(
            CALL if handle is None else CALL_ON, name, packed, packed.nbytes, packed.references
        )

    def _leave(self, call: Call, is_watched: bool) -> None:
        """Start a call whose caller goes on."""
        if self._lock._is_owned():
            raise _reentered()
        try:
            if not is_watched and not self.calls.may_send_new():
                self._read_for(None, 0)
            self._start(call)
            self._is_lively = True
            if is_watched:
                self.watch(call)
            elif self._is_asleep:
                self._rouse()
        except BaseException:
            self._abandon(call)
            raise

    def _start(self, call: Call) -> None:
        if self._is_shared:
            call.deadline = monotonic() + self.timeout
        if call.references is not None and call.references.tensors:
            # A named server must not wait for the event of a client that may die.
            call.references.hand_over(True, by_event=not self._is_shared, deadline=call.deadline)
        with self._lock:
            if self.refusal is not None:
                raise self.refusal()
            if self._link is not None and self.calls.may_send_new():
                self._send(self._link, call)
            else:
                if call.notify is not None:  # its caller may now change the arrays
                    call.packed = frozen(call.packed)
                self.calls.queue(call)

    def _send(self, link: Link, call: Call) -> None:
        slot = link.write(call.packed, call.references, self.calls.in_flight)
        if self.timeout != inf and not self.calls.in_flight:
            self._since = monotonic()
        try:
            if call.kind == PING:
                self.calls.send_ping(call, slot.sequence, slot)
            else:
                self.calls.send(call, slot.sequence, slot)
            link.send(call.kind, slot.sequence, call.name, slot)
        except ClosedError:
            pass  # whoever reads the link will find the same
        except BaseException:
            if call.kind != PING:
                self.calls.doubt()
            raise

    # Waiting

    def hurry(self, call: Call, seconds: float) -> None:
        """For a thread that waits for a future: read the replies itself, if it may."""
        self._is_lively = True
        if not self.is_reentered():
            self._read_for(call, min(seconds, HURRY_SECONDS))
        elif seconds == inf and call.outcome is None:
            raise _reentered()

    def watch(self, call: Call) -> None:
        """See that its reply is read as soon as it comes."""
        with self._lock:
            self.calls.watch(call)
            if call.outcome is None and (self._reader == 0 or self._is_asleep):
                self._rouse()

    def _sleep_for(self, call: Call) -> None:
        mailbox = SimpleQueue[Received]()
        with self._lock:
            if call.outcome is not None:
                return
            call.notify = mailbox.put
        self._is_lively = True
        self.watch(call)
        mailbox.get()

    def _read_for(self, call: Call | None, seconds: float) -> None:
        """Take the turn if it is free, until the call has its outcome or, for None, has room."""
        thread = get_ident()
        if self._reader != 0:
            return
        try:
            with self._lock:
                if self._reader != 0 or not self._callers_may_read():
                    return
                self._reader = thread
            self._read_until(call, seconds)
            self._end_turn()
        except BaseException:
            with self._lock:
                if self._reader == thread:  # a reply may have been read and lost
                    assert self._link is not None
                    self._link.start_afresh()
                    self.calls.doubt()
                    self._reader = 0
                self._rouse()
            raise

    def _read_until(self, call: Call | None, seconds: float) -> None:
        deadline = seconds if seconds == inf else monotonic() + seconds
        while not self.calls.may_send_new() if call is None else call.outcome is None:
            is_idle = not self.read(min(max(seconds, 0.0), SLICE_SECONDS))
            if deadline != inf:
                seconds = deadline - monotonic()
            if (seconds <= 0 and (is_idle or call is not None)) or not self._callers_may_read():
                break

    def _callers_may_read(self) -> bool:
        is_sound = self._link is not None and self.fault is None and self.calls.certainty is SURE
        return is_sound and not self._insists

    def _end_turn(self) -> None:
        self._reader = 0
        if (
            (self._is_asleep and (self.calls.is_busy() or self.refusal is not None))
            or self.calls.watched
            or self._insists
            or self.fault is not None
        ):
            self._rouse()

    def _rouse(self) -> None:
        if self.wake.empty():
            self.wake.put(None)
        self._is_asleep = False

    # With the turn

    def read(self, seconds: float) -> bool:
        """Fill the window, and deal with one message. Say whether one came in time."""
        link = self._link
        assert link is not None
        if self.calls.queued or self.calls.certainty is DOUBTFUL:
            self._send_queued(link)
        if not self.calls.in_flight:
            return False
        try:
            reply = link.receive(seconds)
        except HalError as error:
            self.fault = error.with_traceback(None)
            return False
        if reply is None:
            return False
        self._take_reply(reply)
        if self.calls.queued:
            self._send_queued(link)
        return True

    def _take_reply(self, reply: Received) -> None:
        with self._lock:
            if reply.kind == WELCOME:
                self.calls.threads = max(min(reply.number, MOST_CALLS) - CALLS_AHEAD, 1)
                return
            call = self.calls.answer(reply.number, reply)
            if self.timeout != inf:
                self._since = monotonic()
            if call is not None and call.kind == PING and reply.kind == PONG:
                self._find_missing(reply)
        self._deliver()

    def _find_missing(self, pong: Received) -> None:
        unanswered = pong.tree if type(pong.tree) is list else []
        unanswered = [number for number in unanswered if type(number) is int]
        for call in self._recall_unstarted(self.calls.missing(pong.number, unanswered)):
            lost = f"The reply to {call} was lost when the thread that read it was interrupted."
            self.calls.answer(call.number, failed(HalError(lost)))

    def _recall_unstarted(self, calls: list[Call]) -> list[Call]:
        """For calls to which no reply will come. Return those that had begun."""
        begun = []
        for call in reversed(calls):
            if call.state is STAND_IN or call.kind == PING:
                self.calls.fail(call, CANCELLED)
            elif call.state is STREAMING or not call.slot.envelope.take_ticket():
                begun.append(call)
            else:
                try:
                    call.packed = call.slot.copy_out(call.nbytes)
                    self.calls.recall(call, False)
                except MemoryError as error:
                    self.calls.fail(call, failed(error))
        return begun[::-1]

    def _send_queued(self, link: Link) -> None:
        with self._lock:
            if self.calls.certainty is DOUBTFUL:
                self._ping(link)
            self._fill_window(link)
        self._deliver()

    def _fill_window(self, link: Link) -> None:
        call = self.calls.next_to_send()
        while call is not None:
            try:
                self._send(link, call)
            except Exception as error:
                if _may_be_a_handlers(error):
                    raise  # and the supervisor tries again
                self.calls.fail(call, failed(error))
            call = self.calls.next_to_send()

    def _ping(self, link: Link) -> None:
        ping = Call(PING, b"", pack((), "ping"), 0, None)
        try:
            self._send(link, ping)
        except Exception as error:  # for want of memory, say. The calls had better go on.
            self.calls.fail(ping, failed(error))
            self.calls.certainty = SURE

    def _deliver(self) -> None:
        """With no lock, since ending a loan takes its device's. Doing it twice does no harm."""
        if self.calls.undelivered:
            for call in list(self.calls.undelivered):
                self._deliver_one(call)

    def _deliver_one(self, call: Call) -> None:
        state, notify = call.state, call.notify
        if call.references is not None and state is not ABANDONED:
            call.references.take_back(is_returned=state is ANSWERED)
        if notify is not None:
            notify(call.outcome)
        call.notify = None
        self.calls.undelivered.pop(call, None)
        if call.state is not state:  # an abandoned call has been answered meanwhile
            self._deliver_one(call)

    # Giving up

    def cancel(self, call: Call) -> None:
        """Give it the outcome CANCELLED, unless it has begun."""
        if self._lock._is_owned():  # by what this signal handler or finalizer has interrupted
            return
        try:
            with self._lock:
                if call.state is QUEUED or self._withdraw(call):
                    self.calls.give_up(call, CANCELLED)
            self._finish_giving_up(call)
        except BaseException:
            if call.state is QUEUED:
                self._abandon(call)
            raise

    def has_begun(self, call: Call) -> bool:
        slot = call.slot
        return call.state is not QUEUED and (slot is None or not slot.envelope.has_ticket())

    def give_up(self, call: Call, outcome: Received) -> None:
        """It never runs, unless it has begun."""
        with self._lock:
            self._withdraw(call)
            self.calls.give_up(call, outcome)
        self._finish_giving_up(call)

    def _withdraw(self, call: Call) -> bool:
        if call.state is not SENT or not call.slot.envelope.take_ticket():
            return False
        self.calls.recall(call, True)
        return True

    def _abandon(self, call: Call) -> None:
        """Clean up after a caller that stopped at any point at all, as with Ctrl-C."""
        self.give_up(call, CANCELLED)
        self._rouse()

    def _finish_giving_up(self, call: Call) -> None:
        if call in self.calls.undelivered:
            self._deliver_one(call)
        if self.refusal is not None:  # `close` may have been waiting for this call alone
            self._rouse()

    # For the supervisor

    def connect(self, link: ReferenceLink) -> None:
        link.on_new_slot = link.ledger.on_news = functools.partial(self.wake.put, None)
        link.resolver.make_handle = self._make_handle
        with self._lock:
            self._link, self._known, self.fault = link, link.ledger.known, None

    def _make_handle(self, token: Any, type_name: str) -> RemoteObject:
        return RemoteObject(token, type_name, self, self.owner())

    def survey(self) -> tuple[bool, bool]:
        """Say whether there are calls to see to, and whether anybody awaits one."""
        with self._lock:
            return self.calls.is_busy(), self.calls.is_awaited()

    def may_sleep(self) -> bool:
        """Say whether there is nothing to see to, or soon to be. If so, a call will wake it."""
        with self._lock:
            is_lively, self._is_lively = self._is_lively, False
            self._is_asleep = not (is_lively or self.calls.is_busy())
            return self._is_asleep

    def take_turn(self, insists: bool) -> float:
        """Return 0 if it has the turn now, and otherwise how long to wait before it asks again."""
        with self._lock:
            is_lively, self._is_lively = self._is_lively, False
            is_needed = insists or bool(self.calls.watched) or not self._callers_may_read()
            self._is_asleep = self._insists = False
            if is_lively and not is_needed and self.refusal is None:
                return REST_SECONDS
            self._is_asleep, self._insists = True, insists
            if self._reader != 0:
                return SLICE_SECONDS
            self._reader, self._is_asleep, self._insists = get_ident(), False, False
        self._deliver()  # what an interrupted thread left
        return 0

    def give_turn_back(self) -> None:
        self._reader = 0

    def time_left(self) -> float:
        """How long the oldest call may yet take, if the peer runs one at a time."""
        return self._since + self.timeout - monotonic() if self.calls.in_flight else inf

    def oldest(self) -> Call | None:
        with self._lock:
            return next(iter(self.calls.in_flight.values()), None)

    def overdue(self) -> tuple[list[Call], float]:
        """Return the calls that are past their deadlines, and the time until the next is."""
        now = monotonic()
        with self._lock:
            late, soonest = self.calls.overdue(now)
        return late, soonest - now

    def ping_if_idle(self, sheds_unless_after: int | None = None) -> None:
        """Carry the ledger's news, or give back both sides' slots if none was used since then."""
        with self._lock:
            link = self._link
            if link is None or self.calls.is_busy():
                return
            if sheds_unless_after == link.sequence:
                link.shed_slots()
            elif sheds_unless_after is not None:
                return
            self._ping(link)

    def disconnect(self) -> list[Call]:
        """With the turn, give up the link. Return the calls that had begun and have no reply.

        What the peer had answered is delivered, and what it had not begun is queued again.
        """
        with self._lock:
            link, self._link, self._known = self._link, None, ()
        assert link is not None
        with contextlib.suppress(HalError):
            while self.calls.in_flight and (reply := link.receive(0)) is not None:
                self._take_reply(reply)
        with self._lock:
            self.calls.forget_peer()
            begun = self._recall_unstarted(list(self.calls.in_flight.values()))
        self._deliver()
        return begun

    def fail(self, calls: list[Call], make_error: Callable[[Call], BaseException]) -> None:
        with self._lock:
            for call in calls:
                self.calls.fail(call, failed(make_error(call)))
        self._deliver()

    def queued(self) -> list[Call]:
        with self._lock:
            return list(self.calls.queued)

    def disown(self, refusal: Callable[[], HalError]) -> None:
        """In a forked child, which lacks the threads that held the lock and awaited the calls."""
        self.refusal = refusal
        self._lock, self._link, self._reader = Lock(), None, 0
        self.calls, self.completer = Calls(CALLS_AHEAD), Completer()


def _may_be_a_handlers(error: Exception) -> bool:
    """Signal handlers run on the main thread alone, and may raise anything."""
    return get_ident() == main_thread().ident and not isinstance(error, HalError | MemoryError)


def _reentered() -> RuntimeError:
    return RuntimeError(
        "A signal handler or finalizer cannot call a worker in the middle of its own thread's "
        "call. Set a flag there, and make the call afterwards."
    )
