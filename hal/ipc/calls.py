"""One call, from its request to its outcome."""

import functools
import math
from collections.abc import Container
from queue import SimpleQueue
from typing import Any

from hal._checks import check_public
from hal._futures import Completer, Pending
from hal.errors import CorruptDataError
from hal.ipc.exceptions import rebuild_exception
from hal.ipc.link import CALL, CALL_ON, ERROR, FAILED, MAX_NAME_BYTES, PING, RESULT, Received
from hal.ipc.message import Message
from hal.ipc.outbox import OutSlot
from hal.tree.packed import MALFORMED


class Call:
    #: Once it is sent: its number, which is also its message's, and where it was written.
    number = 0
    slot: OutSlot | None = None
    #: Where the outcome goes, unless the caller reads the reply itself. A blocking call has a
    #: mailbox, since Ctrl-C can leave a future locked for ever.
    future: Pending | None = None
    mailbox: SimpleQueue[Received] | None = None
    #: A thread has begun to wait for its future.
    is_awaited = False
    #: Nobody waits for the outcome.
    abandoned = False
    #: For a named server's client, when the call is overdue.
    deadline = math.inf
    kind = CALL

    def __init__(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handle: object,
        known: Container[int],
    ) -> None:
        if not isinstance(method, str):
            raise TypeError(f"The first argument must be the method's name, not {method!r}.")
        if handle is not None:
            self.kind, args = CALL_ON, (handle, *args)
        self.name = _encode_name(method)
        tree = dict([*enumerate(args), *kwargs.items()]) if kwargs else args
        self.message = Message(tree, "arguments", known)

    def started(self) -> bool:
        """Only to be asked once the worker is dead."""
        return self.slot is not None and self.slot.taken(self.number)

    def begin(self) -> bool:
        """Rule out cancelling, and say whether that came in time."""
        return self.future is None or self.future.begin()

    def take_back(self, is_returned: bool, is_exposed: bool = False) -> None:
        """End the loan of its tensors. Takes their devices' locks."""
        if self.message.references is not None:
            self.message.references.take_back(is_returned, is_exposed)

    def settle(self, outcome: Received, completer: Completer) -> None:
        self.slot = None
        self.take_back(is_returned=False)  # unless a reply has done so
        self.deliver(outcome, completer)

    def deliver(self, outcome: Received, completer: Completer) -> None:
        if self.mailbox is not None:
            self.mailbox.put(outcome)
        elif self.future is not None and self.future.begin():
            future, self.future = self.future, None  # a late reply must not complete it again
            failed = outcome[0] != RESULT
            if failed or not completer.succeed_at_once(future, outcome[3]):
                completer.complete(future, failed, failure_of(outcome) if failed else outcome[3])

    def __str__(self) -> str:
        return f"the call to {self.name.decode()!r}" if self.kind in (CALL, CALL_ON) else "a call"


def ping() -> Call:
    call = Call("ping", (), {}, None, ())
    call.kind, call.name, call.abandoned = PING, b"", True
    return call


@functools.lru_cache(maxsize=1024)
def _encode_name(method: str) -> bytes:
    check_public(method)
    name = method.encode()
    if len(name) > MAX_NAME_BYTES:
        raise ValueError(f"A method's name may take {MAX_NAME_BYTES} bytes, not {len(name)}.")
    return name


def failure_of(reply: Received) -> Exception:
    kind, _, _, tree = reply
    if kind == FAILED:
        error: Exception = tree
        return error
    try:
        if kind == ERROR:
            return rebuild_exception(tree)
    except MALFORMED:
        pass
    return CorruptDataError("A reply is neither a result nor the report of an exception.")
