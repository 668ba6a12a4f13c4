"""The serving side of one link: running each request, and replying to it."""

import contextlib
import functools
import sys
import traceback
from typing import Any

from hal._checks import check_public
from hal._native import Lock, Packed
from hal.errors import CorruptDataError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import packers
from hal.ipc.wire.exceptions import describe_exception
from hal.ipc.wire.link import Link, Received
from hal.ipc.wire.signals import CALL, CALL_ON, ERROR, FAILED, GET, PING, PONG, RESULT, WITHDRAWN
from hal.tree.messages import pack

_GET = sys.intern(GET)


class Session:
    """One thread receives. Any number may answer."""

    def __init__(
        self, link: ReferenceLink, target: object, stops_on_ctrl_c: bool, allow_pickle: bool
    ) -> None:
        self._allow_pickle, self.packer = allow_pickle, packers[allow_pickle]
        self.link, self.target = link, target
        self._wire: Link = link
        self._resolver = link.resolver
        #: Is a KeyboardInterrupt meant for this process, or merely what a method raised?
        self._stops_on_ctrl_c = stops_on_ctrl_c
        #: Guards the link's sending side, and `unanswered`.
        self.lock = Lock()
        #: The numbers of the calls that have been left to other threads, until they reply.
        self.unanswered: set[int] = set()
        self.is_closed = False

    def serve(self, timeout: float) -> bool:
        """Answer one request, and say whether one came in time."""
        request = self.receive(timeout)
        if request is not None:
            self.answer(request)
        return request is not None

    def receive(self, timeout: float) -> Received | None:
        """Return a request for `answer`. Raises ClosedError if the client has gone."""
        request = self._wire.receive(timeout)
        if request is not None and self._resolver.give_back is not None:
            request.give_back, self._resolver.give_back = self._resolver.give_back, None
        return request

    def answer(self, request: Received) -> None:
        """Raises ClosedError only for the link: a method's own is sent as a reply."""
        if request.envelope is not None and not request.envelope.take_ticket():
            request.kind = WITHDRAWN
        kind, is_own, is_written = request.kind, True, False
        if kind in (PING, WITHDRAWN):
            self._answer_briefly(request)
            return
        # Freeing the arguments can wait until after the reply, unless that reports on them.
        is_reported = request.give_back is not None or self._wire.has_leases()
        try:
            try:
                if kind in (CALL, CALL_ON):
                    is_own = False
                    packed = self.packer.pack(self._run(request), "result", ())
                    is_own = True
                    if packed.references is not None:
                        packed.references.hand_over(is_loan=False)
                else:
                    is_own = self.target is not None  # which is yet to be made, by the user's code
                    packed = pack(self.control(request), "result")
            finally:
                if is_reported:
                    self._let_go(request)
            with self.lock:
                slot = self._wire.write(packed, packed.references, ())
                is_written = True
                if is_reported:
                    del packed  # it may have the arguments in it
                if self.unanswered:
                    self.unanswered.discard(request.number)
                self._wire.send(RESULT, request.number, b"", slot)
            return
        except SystemExit:
            raise
        except BaseException as error:
            if is_written or (isinstance(error, KeyboardInterrupt) and self._stops_on_ctrl_c):
                raise
            words = traceback.format_exception_only(error)[0].strip()
            report = _report(error, is_own, self._allow_pickle)
        self._reply(ERROR, request.number, b"", report, words)

    def control(self, request: Received) -> Any:
        """Answer a request that is no call."""
        if request.kind == FAILED:
            raise request.tree
        raise CorruptDataError(f"A request is of the unknown kind {request.kind}.")

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.link.close()
        self.link.ledger.close()

    def _run(self, request: Received) -> Any:
        name, args, kwargs = _method_name(request.name), request.tree, None
        if type(args) is not tuple:
            kwargs, args = args, []
            while len(args) in kwargs:
                args.append(kwargs.pop(len(args)))
        target = self.target
        if request.kind != CALL:
            target, args = args[0], args[1:]
        if name is _GET:
            return _attribute(target, *args)
        if not callable(method := getattr(target, name)):
            raise TypeError(f"{name!r} is an attribute, and not a method. Use get({name!r}).")
        return method(*args) if kwargs is None else method(*args, **kwargs)

    def _let_go(self, request: Received) -> None:
        give_back = request.give_back
        request.tree = request.envelope = request.give_back = None
        if give_back is not None:
            give_back()

    def _answer_briefly(self, request: Received) -> None:
        with contextlib.suppress(Exception):  # a withdrawn call has no use for a tensor's failure
            self._let_go(request)
        if request.kind == WITHDRAWN:
            self._reply(WITHDRAWN, request.number, b"", None, "")
            return
        with self.lock:
            # The oldest is named in the signal too, for a trace, which sees only those.
            oldest = b"%d" % min(self.unanswered, default=request.number)
            packed = pack(list(self.unanswered), "calls")
            self._reply(PONG, request.number, oldest, packed, "it has no room")

    def _reply(
        self, kind: int, number: int, name: bytes, packed: Packed | None, words: str
    ) -> None:
        """If it cannot be written to a slot, a few words go in its place."""
        with self.lock:
            try:
                slot = None if packed is None else self._wire.write(packed, None, ())
            except Exception:
                slot = None
            self.unanswered.discard(number)
            if slot is not None:
                self._wire.send(kind, number, name, slot)
            else:
                self._wire.send_bare(kind if kind == WITHDRAWN else FAILED, number, words)


@functools.lru_cache(maxsize=1024)
def _method_name(encoded: bytes) -> str:
    check_public(name := encoded.decode())
    return sys.intern(name)  # which Python looks up faster


def _attribute(target: object, name: str, asks_if_callable: bool = False) -> Any:
    check_public(name)
    if asks_if_callable:
        return callable(getattr(target, name, len))
    if getattr(value := getattr(target, name), "__self__", None) is target:
        raise TypeError(f"{name!r} is a method, and not an attribute. Use call({name!r}).")
    return value


def _report(error: BaseException, is_own: bool, allow_pickle: bool) -> Packed | None:
    try:
        return pack(describe_exception(error, is_own, allow_pickle), "error")
    except Exception:
        return None
