"""Handing a bundle's exports to the processes that attach it, and asking for them.

A process that has them keeps a *desk*: a listener, whose address is on a board under the bundle's
id. A visitor sends the number of an allocation, and gets its export.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal._locks import RLock
from hal._threads import Race, start_daemon
from hal.errors import AlreadyExistsError, ClosedError, HalError, NotFoundError
from hal.plugin import Export
from hal.plugin.discovery import host_hooks

#: So many of a bundle's processes keep a desk, and any one of them is enough.
_MOST_DESKS = 16
#: How long a visitor waits at each desk: briefly, in case another is free, and then in earnest.
_PATIENCE_SECONDS = 0.25, 30.0
_SLEEP_SECONDS = 5.0
_BARE, _WITH_DESCRIPTOR = b"-", b"+"
_ITS_MAKER, _THE_THREAD = object(), object()


class Desk:
    def __init__(self, id: str, exports: list[Export]) -> None:
        """If the bundle has desks enough, this one is closed from the start."""
        self._exports, self._hooks = exports, host_hooks()
        self._visitors: list[Any] = []
        self._lock, self._board, self._is_open = RLock(), None, False
        listener, self._address = self._hooks.hal_listen(None)
        #: For the listener, since Ctrl-C may come once the thread has started.
        self._race = Race()
        try:
            self._board = _post(id, self._address)
            if self._board is not None:
                self._is_open = True
                start_daemon("hal-desk", self._serve, listener)
                return
        except BaseException:
            if self._race.is_won_by(_ITS_MAKER):
                self.disown()
                self._hooks.hal_hang_up(listener)
            else:
                self.close()
            raise
        self._hooks.hal_hang_up(listener)

    def close_if_idle(self) -> bool:
        with self._lock:
            self._is_open = self._is_open and bool(self._visitors)
            return not self._is_open

    def close(self) -> None:
        """Safe in a finalizer."""
        was_open = self._is_open
        self.disown()
        if was_open:
            with contextlib.suppress(HalError):  # its thread then finds out as it next wakes
                self._hooks.hal_hang_up(self._hooks.hal_connect(self._address))

    def disown(self) -> None:
        board, self._board, self._is_open, self._exports = self._board, None, False, []
        if board is not None:
            self._hooks.hal_leave_board(board)

    def _serve(self, listener: Any) -> None:
        hooks = self._hooks
        if not self._race.is_won_by(_THE_THREAD):
            return
        try:
            while self._is_open:
                for ready in hooks.hal_ready(listener, _SLEEP_SECONDS):
                    with self._lock:
                        if self._is_open and ready is listener:
                            self._admit(listener)
                        elif self._is_open:
                            self._answer(ready)
        finally:
            for endpoint in (*self._visitors, listener):
                hooks.hal_hang_up(endpoint)

    def _admit(self, listener: Any) -> None:
        try:
            while (channel := self._hooks.hal_accept(listener, None, 0)) is not None:
                self._visitors.append(channel)
        except HalError:  # for want of descriptors, which the visitors that it has must outlast
            time.sleep(0.01)

    def _answer(self, channel: Any) -> None:
        try:
            while (request := self._hooks.hal_recv(channel, 0)) is not None:
                token, descriptor = self._exports[int(request[0])]
                if descriptor is None:
                    self._hooks.hal_send(channel, _BARE + token, ())
                else:
                    self._hooks.hal_send(channel, _WITH_DESCRIPTOR + token, [descriptor])
        except (HalError, IndexError, ValueError):
            self._visitors.remove(channel)
            self._hooks.hal_hang_up(channel)


def fetch(id: str, count: int, subject: str) -> tuple[list[Export], Any] | None:
    """Return the exports, with the open channel by which they came, or None if nobody has them."""
    hooks = host_hooks()
    for patience in _PATIENCE_SECONDS:
        is_anyone_there = False
        for address in _addresses(id):
            with contextlib.suppress(ClosedError, NotFoundError), contextlib.ExitStack() as undo:
                channel = hooks.hal_connect(address)
                undo.callback(hooks.hal_hang_up, channel)
                if (exports := _ask(channel, count, patience, subject)) is not None:
                    undo.pop_all()
                    return exports, channel
                is_anyone_there = True
        if not is_anyone_there:
            return None
    raise HalError(
        f"{subject} is on a device, and the processes that have its memory do not answer. "
        "If they are stopped, resume or end them."
    )


def _ask(channel: Any, count: int, patience: float, subject: str) -> list[Export] | None:
    hooks, exports = host_hooks(), []
    for index in range(count):
        hooks.hal_send(channel, b"%d" % index, ())
        if (reply := hooks.hal_recv(channel, patience)) is None:
            return None
        text, descriptors = reply
        if text.startswith(_WITH_DESCRIPTOR) and not descriptors:
            raise HalError(f"{subject} needs a descriptor. Close some files, or raise `ulimit -n`.")
        exports.append(Export(text[1:], *descriptors[:1]))
    return exports


def _keys(id: str) -> Iterator[str]:
    return (f"desk-{id}-{number}" for number in range(_MOST_DESKS))


def _post(id: str, address: str) -> Any:
    for key in _keys(id):
        with contextlib.suppress(AlreadyExistsError):
            return host_hooks().hal_post_board(key, np.frombuffer(address.encode(), np.uint8))[0]
    return None


def _addresses(id: str) -> Iterator[str]:
    hooks = host_hooks()
    for key in _keys(id):
        if (opened := hooks.hal_open_board(key)) is not None:
            hooks.hal_leave_board(opened[0])
            yield opened[1].tobytes().decode(errors="replace")
