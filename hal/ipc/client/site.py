"""Finding the server that has a name."""

import contextlib
from collections import deque
from typing import Any

from hal._pids import mention
from hal._waiting import poll
from hal.errors import NotFoundError
from hal.ipc.wire import dials
from hal.ipc.wire.board import STARTING, Board, Terms, key_of
from hal.ipc.wire.signposts import listed_pid, refuse_other_host
from hal.plugin.discovery import host_hooks

#: A server posts its board just after it takes its name.
_BOARD_SECONDS = 0.5
#: The keys of the latest servers that turned out to have none, which are not waited for again.
_boardless: deque[str] = deque(maxlen=16)


class Site:
    """One run of a named server."""

    def __init__(self, name: str, address: str, pid: int) -> None:
        self.name, self.address = name, address
        #: What `hal_locate` gave, which has the id that the server has for itself.
        self.location = address, pid
        board = _board_of(name, address, pid)
        #: Our id for it, which differs or is None if it is in another PID namespace.
        self.pid = listed_pid(name) if board is None else board.pid_here(pid)
        self.has_board = board is not None
        self.board = board or Board.private(Terms())
        if board is None:
            self.board.gauges[0].put(dials.IS_READY, True)
        self.has_replicas = self.board.terms.replicas > 0
        #: With no replicas: the first channel, until its supervisor takes it.
        self.channel: Any = None

    def connect(self, index: int) -> Any:
        """Return a channel to one of its processes, or None if that takes no connection."""
        channel, self.channel, address = self.channel, None, self.address
        if channel is None and not self.board.is_ending():
            gauge = self.board.gauges[index]
            if self.has_replicas:
                address = gauge.text(dials.ADDRESS, dials.ADDRESS_WORDS).decode(errors="replace")
            with contextlib.suppress(NotFoundError):
                return host_hooks().hal_connect(address) if gauge.get(dials.IS_READY) else None
        return channel

    def is_up(self) -> bool:
        """Will it go on taking calls, even if one of its processes cannot now?"""
        if not self.has_board:
            return host_hooks().hal_locate(self.name) == self.location
        return not self.board.is_ending() and self.board.has_poster()


def _board_of(name: str, address: str, pid: int) -> Board | None:
    key, hooks = key_of(address, pid), host_hooks()

    def attempt() -> Board | bool | None:
        return Board.open(key) or (hooks.hal_locate(name) != (address, pid) or None)

    if (found := poll(attempt, 0 if key in _boardless else _BOARD_SECONDS)) is None:
        _boardless.append(key)
    return found if isinstance(found, Board) else None


def look_for(name: str, besides: Site | None = None) -> Site | None:
    """Return the server that has the name, if it is ready."""
    hooks, tried = host_hooks(), besides and besides.location
    while (found := hooks.hal_locate(name)) not in (None, tried):  # it may be being replaced
        assert found is not None
        site, tried = Site(name, *found), found
        if not site.has_replicas:
            with contextlib.suppress(NotFoundError):
                site.channel = hooks.hal_connect(site.address)
                return site
        elif site.board.state != STARTING and site.is_up():
            return site
        site.board.leave()
    if found is None:
        refuse_other_host(name)
    return None


def find(name: str, patience: float) -> Site:
    if (site := poll(lambda: look_for(name), patience)) is not None:
        return site
    if host_hooks().hal_locate(name) is not None:
        raise NotFoundError(
            f"Server {name!r}{mention(listed_pid(name))} takes no connection. It may be starting "
            "its replicas, stopping, too busy, or in another network namespace."
        )
    waited = f" after {patience:g} s" if patience else ""
    raise NotFoundError(
        f"There is no server {name!r}{waited}. Start it with hal.serve(), or pass timeout= to wait."
    )
