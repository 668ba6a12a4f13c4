"""How clients reach a named server: its listener, its name and its board."""

import contextlib
import os

from hal.errors import AlreadyExistsError, ConfigError, HalError
from hal.ipc.wire.board import SERVING, Board, Terms, exclusively, key_of
from hal.ipc.wire.signposts import Signpost
from hal.plugin.discovery import host_hooks


class Door:
    def __init__(self, name: str, listener: object, address: str, board: Board) -> None:
        self.name, self.listener, self.address, self.board = name, listener, address, board
        self.signpost: Signpost | None = None
        self.takes_over = False

    @classmethod
    def named(cls, name: str, terms: Terms, replace: bool) -> "Door":
        """With `replace`, it has the name only once it is opened."""
        hooks = host_hooks()
        takes_over = replace and "hal_rename" in hooks.present
        if replace and not takes_over and hooks.hal_locate(name) is not None:
            raise ConfigError(
                f"Server {name!r} cannot be replaced, since the host backend lacks hal_rename. "
                "Stop it first."
            )
        listener, address = hooks.hal_listen(None if takes_over else name)
        try:
            door = cls(name, listener, address, Board.post(key_of(address, os.getpid()), terms))
        except BaseException:
            hooks.hal_hang_up(listener)
            raise
        door.takes_over, door.signpost = takes_over, None if takes_over else Signpost(name)
        return door

    @classmethod
    def of_replica(cls, name: str, key: str) -> "Door":
        if (board := Board.open(key)) is None:
            raise ConfigError(f"A replica cannot find server {name!r}. Leave HAL_SHM_DIR as it is.")
        return cls(name, *host_hooks().hal_listen(None), board)

    def open(self) -> None:
        self.board.advance(SERVING)
        if self.takes_over:
            # Of two that do so at once, each must replace a different server.
            with exclusively(f"replacing {self.name}"):
                self._take_over()

    def shut(self) -> None:
        """Take no more clients."""
        if self.signpost is not None:
            self.signpost.take_down()
        host_hooks().hal_hang_up(self.listener)

    def _take_over(self) -> None:
        hooks = host_hooks()
        found = hooks.hal_locate(self.name)
        old = None if found is None else Board.open(key_of(*found))
        try:
            if found is not None and old is None and hooks.hal_locate(self.name) == found:
                raise AlreadyExistsError(
                    f"Server {self.name!r} (process {found[1]}) cannot be told to hand its name "
                    "over, and may be of an older release. Stop it first."
                )
            hooks.hal_rename(self.listener, self.name)
            if found is not None and old is not None:
                old.note_replaced()
                knock(found[0])
        finally:
            if old is not None:
                old.leave()
        self.signpost = Signpost(self.name)


def knock(address: str) -> None:
    """Wake the loop that listens there, which then looks at its board."""
    hooks = host_hooks()
    with contextlib.suppress(HalError):
        hooks.hal_hang_up(hooks.hal_connect(address))
