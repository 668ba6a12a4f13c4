"""The iterator that a caller gets from a generator."""

import functools
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from typing import Any, Protocol, Self

from hal._sleepers import Sleeper
from hal.errors import ClosedError
from hal.ipc.client.futures import CANCELLED
from hal.ipc.client.state import STREAMING, Call
from hal.ipc.client.text import failure_of
from hal.ipc.wire.link import Received, failed
from hal.ipc.wire.signals import NUDGE_IF_TAKEN, PART, RESULT

#: How long a thread that waits for an item reads the link itself.
_READ_SECONDS = 0.002
#: A task polls for the first of these, if its last wait took less than the second.
_POLL_SECONDS, _QUICK_SECONDS = 50e-6, 300e-6


class _Dispatcher(Protocol):
    allow_pickle: bool

    def poll_part(self, call: Call, seconds: float) -> Received | None: ...

    def await_part(self, call: Call, wake: Callable[[], object]) -> None: ...

    def stop_awaiting(self, call: Call, wake: Callable[[], object]) -> None: ...

    def give_up(self, call: Call, outcome: Received) -> None: ...

    def drop(self, call: Call) -> None: ...


class RemoteIterator:
    """The items of a generator in a worker or a server, for `for` and for `async for`.

    The generator runs a few items ahead. Closing or dropping the iterator stops it, and so does
    cancelling a task that waits for an item.
    """

    _is_over = True

    def __init__(self, call: Call, dispatcher: _Dispatcher, owner: object) -> None:
        self._call, self._dispatcher = call, dispatcher
        self._owner = owner  # or dropping the worker would close it
        self._is_over = self._owes_a_turn = self._is_quick = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._is_over:
            part = self._dispatcher.poll_part(self._call, _READ_SECONDS)
            if part is None:
                self._sleep()
            elif part.kind == PART:
                return part.tree
            else:
                raise StopIteration(*self._end(part))
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        import asyncio

        try:
            if self._owes_a_turn:  # or a quick generator would keep the loop from its other tasks
                self._owes_a_turn = False
                await asyncio.sleep(0)
            return await self._next_item()
        except asyncio.CancelledError:  # which ends an async generator too
            why = ClosedError(
                f"The wait for an item of {self._call} was cancelled, which ended it."
            )
            self._dispatcher.give_up(self._call, failed(why))
            raise

    def close(self) -> None:
        """Stop the generator, which runs its `finally`. It does not wait for that."""
        if not self._is_over:
            self._is_over = True
            if self._call.driver.is_reentered():
                self._dispatcher.drop(self._call)
            else:
                self._dispatcher.give_up(self._call, CANCELLED)
            self._let_go()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_dispatcher") and self._call.state is STREAMING:
            self._dispatcher.drop(self._call)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A RemoteIterator belongs to the client that got it, and cannot be pickled. "
            "To pass its items on from a method, write `yield from`."
        )

    def __repr__(self) -> str:
        return f"<hal.RemoteIterator of {self._call.name.decode()!r}{', ended' * self._is_over}>"

    def _sleep(self) -> None:
        mailbox: SimpleQueue[None] = SimpleQueue()
        wake = functools.partial(mailbox.put, None)
        try:
            self._dispatcher.await_part(self._call, wake)
            mailbox.get()
        finally:
            self._dispatcher.stop_awaiting(self._call, wake)

    async def _next_item(self) -> Any:
        while not self._is_over:
            part = self._dispatcher.poll_part(self._call, 0) or self._poll_briefly()
            if part is None:
                await self._doze()
            elif part.kind == PART:
                self._owes_a_turn = bool(part.name[0] & NUDGE_IF_TAKEN)
                return part.tree
            else:
                self._end(part)
        raise StopAsyncIteration

    def _poll_briefly(self) -> Received | None:
        """While items come quickly, that costs the loop less than being woken for them does."""
        end, part = monotonic() + _POLL_SECONDS * self._is_quick, None
        while part is None and self._call.driver.reader == 0 and monotonic() < end:
            part = self._dispatcher.poll_part(self._call, 0)
        return part

    async def _doze(self) -> None:
        wake, start = (sleeper := Sleeper()).release, monotonic()
        try:
            self._dispatcher.await_part(self._call, wake)
            await sleeper.future
            self._is_quick = monotonic() - start < _QUICK_SECONDS
        finally:
            self._dispatcher.stop_awaiting(self._call, wake)

    def _end(self, ending: Received) -> tuple[Any, ...]:
        """Raise what the generator did, or return what it returned, if anything."""
        with self._call.driver.lock:
            was_over, self._is_over = self._is_over, True
        self._let_go()
        if was_over or ending is CANCELLED:
            return ()
        try:
            if ending.kind != RESULT:
                raise failure_of(ending, self._dispatcher.allow_pickle)
            return () if ending.tree is None else (ending.tree,)
        finally:
            ending.tree = None  # or the traceback would hold its own exception

    def _let_go(self) -> None:
        assert self._call.inflow is not None
        self._owner = None
        if self._call.state is not STREAMING:
            with self._call.driver.lock:  # under which another thread may be taking one
                self._call.inflow.parts.clear()
