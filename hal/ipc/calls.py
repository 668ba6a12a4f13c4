"""One call, from its request to its outcome."""

import functools
from concurrent.futures import Future
from typing import Any

from hal.ipc.exceptions import rebuild_exception
from hal.ipc.link import CALL, ERROR, MAX_NAME_BYTES, RESULT, Received
from hal.ipc.message import Message
from hal.ipc.slots import OutSlot


class Call:
    __slots__ = ("abandoned", "future", "kind", "message", "name", "number", "slot")

    def __init__(self, kind: int, name: bytes, message: Message) -> None:
        self.kind = kind
        self.name = name
        self.message = message
        #: Once it is sent: its number, which is also its message's, and where it was written.
        self.number = 0
        self.slot: OutSlot | None = None
        #: None while the caller's own thread reads the reply.
        self.future: Future[Any] | None = None
        #: Nobody waits for the outcome.
        self.abandoned = False

    def started(self) -> bool:
        """Only to be asked once the worker is dead."""
        return self.slot is not None and self.slot.taken(self.number)

    def begin(self) -> bool:
        """Rule out cancelling, and say whether that came in time."""
        future = self.future
        return future is None or future.running() or future.set_running_or_notify_cancel()

    def settle(self, outcome: Received | BaseException) -> None:
        """Complete the future, which runs its callbacks."""
        self.slot = None
        if self.future is None or not self.begin():
            return
        if isinstance(outcome, BaseException):
            self.future.set_exception(outcome)
        elif outcome[0] == RESULT:
            self.future.set_result(outcome[3])
        else:
            self.future.set_exception(failure_of(outcome))

    def __str__(self) -> str:
        return f"the call to {self.name.decode()!r}" if self.kind == CALL else "a call"


def method_call(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if not isinstance(method, str):
        raise TypeError(f"The first argument must be the method's name, not {method!r}.")
    tree = dict([*enumerate(args), *kwargs.items()]) if kwargs else args
    return Call(CALL, _encode_name(method), Message(tree, "arguments"))


@functools.lru_cache(maxsize=1024)
def _encode_name(method: str) -> bytes:
    if method.startswith("_") and method != "__call__":
        raise AttributeError(f"{method!r} is private, and only public methods may be called.")
    name = method.encode()
    if len(name) > MAX_NAME_BYTES:
        raise ValueError(f"A method's name may take {MAX_NAME_BYTES} bytes, not {len(name)}.")
    return name


def failure_of(reply: Received) -> Exception:
    kind, _, _, tree = reply
    error: Exception = rebuild_exception(tree) if kind == ERROR else tree
    return error
