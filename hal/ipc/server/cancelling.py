"""How a method learns that its caller has given up."""

from contextvars import ContextVar
from typing import Protocol


class Cancellable(Protocol):
    def is_cancelled(self) -> bool: ...


#: The call, or the batch of calls, that this thread or task is working on.
current = ContextVar[Cancellable | None]("hal_call", default=None)


def cancelled() -> bool:
    """In a served method: has the caller cancelled, timed out, closed its iterator or died?

    In a batched method, it says whether every caller has. Anywhere else it is False.
    """
    work = current.get()
    return work is not None and work.is_cancelled()
