"""The serving side of one link: reading each request, and finding who will answer it."""

import contextlib
import functools
import sys
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from hal._checks import check_public
from hal.errors import CorruptDataError, HalError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.server.agenda import Agenda
from hal.ipc.server.batched import Batched
from hal.ipc.server.replies import Job, Replier
from hal.ipc.server.streams import MOST_BYTES_PER_MARK, Outlet, Stream
from hal.ipc.wire.dials import UNCOUNTED
from hal.ipc.wire.link import Link, Received
from hal.ipc.wire.signals import (
    CALL,
    CALL_ON,
    CALLS_AHEAD,
    FAILED,
    GET,
    MOST_CALLS,
    MOST_PARTS,
    NUDGE,
    NUDGED,
    PING,
    PONG,
    PROBE,
    SPARE_SIGNALS,
    WELCOME,
    WITHDRAWN,
)
from hal.plugin.discovery import host_hooks
from hal.tree.messages import pack

_GET, _PROBE = sys.intern(GET), sys.intern(PROBE)
#: The unread messages that every backend's channels hold.
_LEAST_CAPACITY = 16


class Session:
    """One thread receives. Any number may answer."""

    def __init__(
        self,
        link: ReferenceLink,
        target: object,
        agenda: Agenda,
        replier: Replier,
        pool_bytes: int = 8 * MOST_BYTES_PER_MARK,
    ) -> None:
        self.link, self.target, self.replier, self._agenda = link, target, replier, agenda
        self._wire: Link = link
        self._resolver = link.resolver
        self._is_inline = link.begins_at_once = agenda.threads == 1
        self._takes_calls = True
        hooks, capacity = host_hooks(), _LEAST_CAPACITY
        if "hal_capacity" in hooks.present:
            with contextlib.suppress(HalError):  # the client has gone, as reading will find
                capacity = hooks.hal_capacity(link.channel)
        parts = min(MOST_PARTS, capacity // 4)
        self.outlet = Outlet(replier, parts, min(pool_bytes // 8, MOST_BYTES_PER_MARK))
        #: How many calls the client may have in flight, and the most that it could be allowed.
        self.window = 1 + CALLS_AHEAD
        self._widest = min(capacity - parts - SPARE_SIGNALS, MOST_CALLS)

    def serve(self, timeout: float) -> bool:
        """Deal with a request, and say whether one came. Raises ClosedError if the client went."""
        request = self._wire.receive(timeout)
        if request is None:
            return False
        if self._resolver.give_back is not None:
            request.give_back, self._resolver.give_back = self._resolver.give_back, None
        replier = self.replier
        self._agenda.ungathered += 1
        # A nudge may answer a stream that another thread has yet to finish opening.
        if self.outlet.streams or request.kind == NUDGE:
            self.outlet.look(self._is_inline)
        if self._is_flooded():
            with replier.lock:  # streams may have ended between the two counts
                if self._is_flooded():
                    raise HalError("It sends requests without waiting for their replies.")
        job = Job(replier, request)
        if request.kind in (NUDGE, PING, WITHDRAWN):
            self._answer_briefly(job)
        elif not self._takes_calls:
            job.let_go()
        elif self._is_inline or request.name in self._wire.later_names:
            if self._work(job, True):
                job.reply()
        else:
            self._leave_to_helper(job)
        return True

    def widen(self, running: int) -> None:
        """Let the client have enough calls in flight for so many to run at once."""
        if (window := min(running + CALLS_AHEAD, self._widest)) > self.window:
            with self.replier.lock, contextlib.suppress(HalError):  # as reading will find
                if window > self.window:
                    self.window = window
                    self._wire.send_bare(WELCOME, window, str(self._agenda.threads))

    def refuse_calls(self) -> None:
        """From now on they are left with their tickets, for the client to take elsewhere."""
        self._takes_calls = self._wire.begins_at_once = False

    def control(self, request: Received) -> Any:
        """Answer a request that is no call."""
        if request.kind == FAILED:
            raise request.tree
        raise CorruptDataError(f"A request is of the unknown kind {request.kind}.")

    def close(self) -> None:
        with self.replier.lock:
            self.replier.is_closed = True
            self.link.close()
        try:
            self.outlet.look(self._is_inline)
        finally:
            self.link.ledger.close()

    def _is_flooded(self) -> bool:
        waiting = len(self.replier.unanswered) - len(self.outlet.streams)
        return waiting >= self.window + SPARE_SIGNALS

    def _leave_to_helper(self, job: Job) -> None:
        job.defer()
        self._agenda.soon(functools.partial(self._help, job))

    def _help(self, job: Job) -> None:
        if self.replier.is_closed:
            job.withdraw()
        if job.kind == WITHDRAWN or self._work(job, False):
            job.reply_if_heard()

    def _work(self, job: Job, is_reader: bool) -> bool:
        """Say whether the job is ready for its reply."""
        request = job.request
        try:
            may_gather = is_reader and request.name in self._wire.later_names
            if not (may_gather or job.claim()):
                return True
            if request.kind in (CALL, CALL_ON):
                job.is_own = False
                return self._run(job, is_reader)
            job.is_own = self.target is not None  # which is yet to be made, by the user's code
            job.packed = pack(self.control(request), "result")
        except BaseException as error:
            job.fail(error)
        return True

    def _run(self, job: Job, is_reader: bool) -> bool:
        request, gauge = job.request, self.replier.gauge
        name, args, kwargs = _method_name(request.name), request.tree, None
        if type(args) is not tuple:
            args, kwargs = _split(args)
        target = self.target
        if request.kind != CALL:
            target, args = args[0], args[1:]
        if name is _PROBE:
            job.row = UNCOUNTED
            job.take(None)
            return True
        assert gauge is not None
        if name is _GET:
            job.begin(gauge.row_of(request.name), request.since)
            job.take(_attribute(target, *args))
            return True
        if not callable(method := getattr(target, name)):
            raise TypeError(f"{name!r} is an attribute, and not a method. Use get({name!r}).")
        job.row = gauge.row_of(request.name)
        if type(method) is Batched:
            self._wire.later_names.add(request.name)
            if is_reader:
                self.widen(MOST_CALLS)
                self._agenda.gather(job, method, method.row_of(args, kwargs), job.row)
                return False
        elif is_reader and not self._is_inline:  # only its name is that of a batched method
            self._leave_to_helper(job)
            return False
        if not job.claim():
            return True
        job.begin(job.row, request.since)
        result = method(*args) if kwargs is None else method(*args, **kwargs)
        return self._take(job, is_reader, result)

    def _take(self, job: Job, is_reader: bool, result: Any) -> bool:
        kind = type(result)
        if kind is GeneratorType:
            stream = Stream(self.outlet, job, self._step_soon)
            stream.source = result
            # Another thread cannot give the reader work, but the nudge that answers `open` can.
            stream.is_paused = is_paused = self._is_inline and not is_reader
            self.outlet.open(stream)
            if not is_paused:
                self._step_soon(stream)
        elif kind is AsyncGeneratorType:
            loop, stream = self._agenda.loop(), Stream(self.outlet, job, self._step_soon)
            job.turn_gentle()
            self.outlet.open(stream)
            loop.pump(stream, result)
        elif kind is CoroutineType:
            loop = self._agenda.loop()
            self.widen(MOST_CALLS)
            job.defer()
            job.turn_gentle()
            loop.await_result(job, result, functools.partial(self._take_later, job))
        else:
            job.take(result)
            return True
        return False

    def _take_later(self, job: Job, result: Any) -> bool:
        job.envelope.note_gentle(type(result) is not GeneratorType)
        return self._take(job, False, result)

    def _step_soon(self, stream: Stream) -> None:
        self._agenda.soon(stream.run)

    def _answer_briefly(self, job: Job) -> None:
        kind, number = job.request.kind, job.request.number
        if kind == NUDGE:
            self._agenda.drop_unwanted()
        with self.replier.lock:
            if kind == NUDGE:
                self._wire.send_bare(NUDGED, number, "")
                return
            job.withdraw()
            if kind == PING:
                parts = {key: each.parts for key, each in self.replier.unanswered.items()}
                # The oldest is named in the signal too, for a trace, which sees only those.
                job.kind, job.tag = PONG, b"%d" % min(parts, default=number)
                job.packed, job.words = pack(parts, "calls"), "it has no room"
                job.reply()
                return
        job.reply()


@functools.lru_cache(maxsize=1024)
def _method_name(encoded: bytes) -> str:
    check_public(name := encoded.decode())
    return sys.intern(name)  # which Python looks up faster


def _split(tree: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs = tree.copy()
    while len(args) in kwargs:
        args.append(kwargs.pop(len(args)))
    return args, kwargs


def _attribute(target: object, name: str, asks_if_callable: bool = False) -> Any:
    check_public(name)
    if asks_if_callable:
        return callable(getattr(target, name, len))
    if getattr(value := getattr(target, name), "__self__", None) is target:
        raise TypeError(f"{name!r} is a method, and not an attribute. Use call({name!r}).")
    return value
