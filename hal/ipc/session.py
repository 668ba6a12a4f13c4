"""The serving side of one link: running each request, and replying to it."""

import threading
import traceback
from typing import Any

from hal._checks import check_public
from hal.errors import CorruptDataError
from hal.ipc.exceptions import describe_exception
from hal.ipc.link import CALL, CALL_ON, ERROR, FAILED, PING, RESULT, Link
from hal.ipc.message import Message

_CALLS = CALL, CALL_ON


class Session:
    """One thread receives. Any number may answer."""

    #: Is a KeyboardInterrupt meant for this process, or merely what a method raised?
    stops_on_ctrl_c = False

    def __init__(self, link: Link, target: object) -> None:
        self.link = link
        self.target = target
        #: Guards the link's sending side.
        self.lock = threading.RLock()
        self.is_closed = False

    def receive(self, timeout: float) -> list[Any] | None:
        """Return a request for `answer`. Raises ClosedError if the client has gone."""
        if (received := self.link.receive(timeout)) is None:
            return None
        resolver = self.link.resolver
        give_back, resolver.give_back = resolver.give_back, None
        return [*received, give_back]

    def answer(self, request: list[Any]) -> None:
        """Raises ClosedError only for the link: a method's own is sent as a reply.

        It empties the request, since the reply says which of the arguments are still in use.
        """
        kind, number, name, tree, give_back = request
        request.clear()
        is_own = True
        try:
            try:
                if kind in _CALLS:
                    is_own = False
                    reply = Message(self._run(kind, name.decode(), tree), "result")
                    is_own = True
                    if reply.references is not None:
                        reply.references.hand_over(is_loan=False)
                else:
                    is_own = self.target is not None  # which is yet to be made, by the user's code
                    reply = Message(self.control(kind, tree), "result")
            finally:
                tree = None
                if give_back is not None:
                    give_back()
            with self.lock:
                slot = self.link.write(reply)
                kind, reply.arrays = RESULT, []
                self.link.send(RESULT, number, b"", reply, slot)
            return
        except SystemExit:
            raise
        except BaseException as error:
            if kind == RESULT or (isinstance(error, KeyboardInterrupt) and self.stops_on_ctrl_c):
                raise
            words = traceback.format_exception_only(error)[0].strip()
            report = self._describe(error, is_own)
        self._reply_with_error(number, report, words)

    def control(self, kind: int, tree: Any) -> Any:
        if kind == FAILED:
            raise tree
        if kind != PING:
            raise CorruptDataError(f"A request is of the unknown kind {kind}.")

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.link.close()
        self.link.ledger.close()

    def _run(self, kind: int, name: str, tree: Any) -> Any:
        if name[:1] == "_":
            check_public(name)
        if type(tree) is tuple:
            if kind == CALL:
                return getattr(self.target, name)(*tree)
            args, tree = list(tree), {}
        else:
            args = [tree.pop(key) for key in list(tree) if type(key) is int]
        return getattr(self.target if kind == CALL else args.pop(0), name)(*args, **tree)

    def _describe(self, error: BaseException, is_own: bool) -> Message | None:
        try:
            return Message(describe_exception(error, is_own), "error")
        except Exception:
            return None

    def _reply_with_error(self, number: int, report: Message | None, words: str) -> None:
        with self.lock:
            try:
                slot = None if report is None else self.link.write(report)
            except Exception:
                slot = None
            if report is None or slot is None:
                self.link.send_failure(number, words)
            else:
                report.arrays = []
                self.link.send(ERROR, number, b"", report, slot)
