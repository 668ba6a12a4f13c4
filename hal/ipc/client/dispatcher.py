"""What an endpoint's callers do: make a call, give it to a driver, and wait for it or give it up.

There is a driver for each replica. They share a lock, under which calls move between them.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any

from hal._native import Lock
from hal.errors import OverloadedError
from hal.ipc.client.driver import Driver
from hal.ipc.client.futures import CANCELLED, CallFuture
from hal.ipc.client.iterators import RemoteIterator
from hal.ipc.client.state import QUEUED, Call
from hal.ipc.client.text import encode_name, failure_of
from hal.ipc.references.leaves import packers
from hal.ipc.references.remote import RemoteObject, Token
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import CALL, CALL_ON, NUDGE_IF_TAKEN, PART, RESULT

#: How long a thread that waits for a future reads. After that it sleeps, and its signal handlers
#: may make calls.
HURRY_SECONDS = 0.002


class Dispatcher:
    def __init__(self, timeout: float, is_shared: bool, allow_pickle: bool) -> None:
        """`is_shared` is for a named server, whose other clients' calls are not seen from here."""
        self.timeout, self.is_shared = timeout, is_shared
        self.allow_pickle, self._packer = allow_pickle, packers[allow_pickle]
        self.lock: Any = Lock()
        self.drivers: list[Driver] = []
        #: Of those that are equally busy, it is chosen again, since its process is likely awake.
        self._last: Driver = None  # type: ignore[assignment]
        self._has_run_limit = False
        #: A reference to the public object, which handles and iterators keep alive.
        self.owner: Callable[[], object] = lambda: None
        #: Is called before a call, if it is set.
        self.prepare: Callable[[], None] | None = None
        #: The calls whose iterators have been dropped. Finalizers add to it.
        self.dropped: deque[Call] = deque()

    def use(self, drivers: list[Driver]) -> None:
        board = drivers[0].board
        with self.lock:
            # Clients start at different replicas.
            self.drivers, self._last = drivers, drivers[board.seat % len(drivers)]
            self._has_run_limit = board.terms.call_timeout != inf

    def make_handle(self, token: Token, type_name: str) -> RemoteObject:
        return RemoteObject(token, type_name, self, self.owner())

    def is_reentered(self) -> bool:
        for driver in self.drivers:  # noqa: SIM110  # which would not be compiled
            if driver.is_reentered():
                return True
        return False

    # Making calls. A timeout of 0 stands for the endpoint's own.

    def call(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handle: object = None,
        timeout: float = 0,
    ) -> Any:
        call = self._request(method, args, kwargs, handle, timeout)
        if self.is_reentered():
            raise _reentered()
        try:
            self._start(call, False)
            driver = call.driver
            driver.read_for(call, call.timeout)
            if call.outcome is None:
                self._sleep_for(call)
            reply = call.outcome
            if reply.kind == RESULT:
                return reply.tree
            if reply.kind == PART:
                return self.iterator_of(call)
        except BaseException:
            self._abandon(call)
            raise
        try:
            raise failure_of(reply, self.allow_pickle)
        finally:
            reply.tree = None  # or the traceback would hold its own exception, and so the arguments

    def submit(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handle: object = None,
        timeout: float = 0,
    ) -> CallFuture:
        return self._future_of(self._request(method, args, kwargs, handle, timeout), False)

    def submit_to(
        self,
        driver: Driver | None,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float,
    ) -> CallFuture:
        """Submit a call that `max_queued` does not refuse, to one replica or to any."""
        call = self._request(method, args, kwargs, None, timeout)
        if driver is not None:
            call.driver, call.is_pinned = driver, True
        return self._future_of(call, True)

    def post(
        self, method: str, args: tuple[Any, ...], notify: Callable[[Any], None], is_watched: bool
    ) -> Call:
        """Start a call whose outcome goes to `notify`, perhaps twice, on whichever thread reads."""
        call = self._request(method, args, {}, None, 0)
        call.notify = notify
        self._leave(call, is_watched, False)
        return call

    def iterator_of(self, call: Call) -> RemoteIterator:
        return RemoteIterator(call, self, self.owner())

    def least_busy(self) -> Driver:
        best = self._last
        least = best.cost()
        for driver in self.drivers:
            if least > 0 and driver is not self._last and (cost := driver.cost()) < least:
                best, least = driver, cost
        return best

    def _request(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handle: object,
        timeout: float,
    ) -> Call:
        if not isinstance(method, str):
            raise TypeError(f"The first argument must be the method's name, not {method!r}.")
        name = encode_name(method)
        if self.prepare is not None:
            self.prepare()
        if handle is not None:
            args = (handle, *args)
        tree: Any = args
        if kwargs:
            tree = {index: args[index] for index in range(len(args))}
            tree.update(kwargs)
        packed = self._packer.pack(tree, "arguments", self._last.known)
        references = packed.references
        call = Call(CALL if handle is None else CALL_ON, name, packed, packed.nbytes, references)
        call.driver, call.timeout = self._last, timeout or self.timeout
        if references is not None and references.objects:
            self._pin(call)
        return call

    def _pin(self, call: Call) -> None:
        """A call with a handle in it goes to the replica that has the object."""
        for item in call.references.objects.values():
            for driver in self.drivers:
                if type(item) is Token and item.ledger.known is driver.known:
                    call.driver, call.is_pinned = driver, True

    def _future_of(self, call: Call, is_exempt: bool) -> CallFuture:
        future = CallFuture(self, call)
        call.notify = future.settle
        # Any use of a lent tensor waits for the reply, and does not know to read it.
        self._leave(call, call.references is not None, is_exempt)
        return future

    def _leave(self, call: Call, is_watched: bool, is_exempt: bool) -> None:
        """Start a call whose caller goes on."""
        if self.lock._is_owned():
            raise _reentered()
        try:
            if not is_watched:
                self._make_room()
            self._start(call, is_exempt)
            driver = call.driver
            driver.is_lively = True
            if is_watched:
                self.watch(call)
            elif driver.needs_rousing():
                driver.rouse()
        except BaseException:
            self._abandon(call)
            raise

    def _make_room(self) -> None:
        for driver in self.drivers:
            if not driver.calls.may_send_new():
                driver.read_for(None, 0)

    def _start(self, call: Call, is_exempt: bool) -> None:
        if self.dropped:
            self.close_dropped()
        if call.timeout != inf or self._has_run_limit:
            call.since = monotonic()
        if call.references is not None and call.references.tensors:
            deadline = call.since + call.timeout if self.is_shared else inf
            # A named server must not wait for the event of a client that may die.
            call.references.hand_over(True, by_event=not self.is_shared, deadline=deadline)
            if call.since != 0 and not self.is_shared:
                call.since = monotonic()
        if not self._place(call, is_exempt):
            self.catch_up()
            if not self._place(call, is_exempt):
                raise _overloaded(call)

    def _place(self, call: Call, is_exempt: bool) -> bool:
        with self.lock:
            if call.is_pinned:
                driver = call.driver
            elif len(self.drivers) == 1:
                driver = self._last
            else:
                driver = self._last = self.least_busy()
            is_in: bool = driver.enter(call, is_exempt)
        return is_in

    def catch_up(self) -> None:
        """Take off the board the calls that have been answered, or whose clients have died."""
        for driver in self.drivers:
            driver.read_for(None, 0)
        self._last.board.sweep()

    # Waiting

    def hurry(self, call: Call, seconds: float) -> None:
        """For a thread that waits for a future: read the replies itself, if it may."""
        driver = call.driver
        driver.is_lively = True
        if call.outcome is not None:
            return
        if not driver.is_reentered():
            driver.read_for(call, min(seconds, HURRY_SECONDS))
        elif seconds == inf:
            raise _reentered()

    def watch(self, call: Call) -> None:
        """See that its reply, or its next part, is read as soon as it comes."""
        with self.lock:
            driver = call.driver
            driver.calls.watch(call)
            if call in driver.calls.watched and (driver.reader == 0 or driver.needs_rousing()):
                driver.rouse()

    def _sleep_for(self, call: Call) -> None:
        mailbox: SimpleQueue[Received] = SimpleQueue()
        with self.lock:
            if call.outcome is not None:
                return
            call.notify = mailbox.put
        call.driver.is_lively = True
        self.watch(call)
        mailbox.get()

    def poll_part(self, call: Call, seconds: float) -> Received | None:
        """Return a stream's next part or its ending, if that comes soon."""
        driver, inflow = call.driver, call.inflow
        assert inflow is not None
        if driver.is_inherited:
            raise driver.refusal()
        driver.is_lively = True
        if inflow.is_dry():
            if driver.is_reentered():
                raise _reentered()
            driver.read_for(call, seconds)
        ending = inflow.ending  # read first: no part comes after it
        with self.lock:
            if not inflow.parts:
                return ending  # type: ignore[no-any-return]
            part: Received = inflow.parts[0]
            if part.name[0] & NUDGE_IF_TAKEN:
                self._note_taken(call, inflow.count - len(inflow.parts) + 1)
            del inflow.parts[0]
        return part

    def _note_taken(self, call: Call, count: int) -> None:
        if call.slot is not None:
            call.slot.envelope.note_taken(count & 255)
            driver = call.driver
            driver.nudge()

    def await_part(self, call: Call, wake: Callable[[], object]) -> None:
        """Have `wake` called once a stream has something to take, until `stop_awaiting`."""
        assert call.inflow is not None
        with self.lock:
            call.inflow.wakers.append(wake)
            if call.timeout != inf and call.since == 0 and call.inflow.is_dry():
                call.since = monotonic()
                call.driver.expect(call)
        self.watch(call)
        if not call.inflow.is_dry():
            wake()

    def stop_awaiting(self, call: Call, wake: Callable[[], object]) -> None:
        assert call.inflow is not None
        with self.lock:
            call.since = 0
            if wake in call.inflow.wakers:
                call.inflow.wakers.remove(wake)

    # Giving up

    def cancel(self, call: Call, tells: bool) -> None:
        """Give it the outcome CANCELLED. If it has begun, it goes on, and may be told."""
        if self.lock._is_owned():  # by what this signal handler or finalizer has interrupted
            return
        try:
            with self.lock:
                driver = call.driver
                if call.state is QUEUED or driver.withdraw(call):
                    driver.give_up(call, CANCELLED)
                elif tells and call.outcome is None and call.slot is not None:
                    call.slot.envelope.note_giving_up()
            self._finish_giving_up(call)
        except BaseException:
            if call.state is QUEUED:
                self._abandon(call)
            raise

    def has_begun(self, call: Call) -> bool:
        slot = call.slot
        return call.state is not QUEUED and (slot is None or not slot.envelope.has_ticket())

    def give_up(self, call: Call, outcome: Received) -> None:
        if not call.driver.is_inherited:
            with self.lock:
                call.driver.give_up(call, outcome)
            self._finish_giving_up(call)

    def drop(self, call: Call) -> None:
        """Have a stream given up soon. Takes no lock."""
        self.dropped.append(call)
        call.driver.wake.put(None)

    def close_dropped(self) -> None:
        for call in self.dropped.copy():
            self.give_up(call, CANCELLED)
            with self.lock:
                if self.dropped and self.dropped[0] is call:
                    self.dropped.popleft()

    def _abandon(self, call: Call) -> None:
        """Clean up after a caller that stopped at any point at all, as with Ctrl-C."""
        with self.lock:
            call.driver.give_up(call, CANCELLED)
        self._finish_giving_up(call)
        call.driver.rouse()

    def _finish_giving_up(self, call: Call) -> None:
        driver = call.driver
        if call in driver.calls.undelivered:
            driver.deliver_one(call)
        if driver.refusal is not None:  # `close` may have been waiting for this call alone
            driver.rouse()


def _overloaded(call: Call) -> OverloadedError:
    return OverloadedError(
        f"Refused {call}, since {call.driver.board.terms.max_queued:.0f} are waiting already. "
        "Call again later, or raise max_queued."
    )


def _reentered() -> RuntimeError:
    return RuntimeError(
        "A signal handler or finalizer cannot call a worker in the middle of its own thread's "
        "call. Set a flag there, and make the call afterwards."
    )
