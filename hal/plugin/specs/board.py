# mypy: disable-error-code="empty-body"
"""The hooks of a board: shared memory that any process of this user can open by a key."""

from typing import Any

from hal.plugin.handles import Bytes
from hal.plugin.marks import hookspec

#: A backend implements all of these or none.
SETS = (("post_board", "open_board", "is_seated", "leave_board"),)
OPTIONAL = SETS[0]


class BoardSpecs:
    """A server keeps its load and its statistics on a board, where it need not be asked for them.

    Each process that has a board open has a *seat*: a number that nobody else has meanwhile. A host
    backend without these hooks uses the default one's. A board is any object but None.
    """

    @hookspec
    def hal_post_board(self, key: str, data: Bytes) -> tuple[Any, Bytes]:
        """Return a new board, and its memory, which starts as a copy of `data`.

        The caller has seat 0, and the board has the key, which is printable, until that is free.
        Raises AlreadyExistsError if another board has the key.
        """

    @hookspec
    def hal_open_board(self, key: str) -> tuple[Any, Bytes, int] | None:
        """Return the board, its writable memory and the lowest free seat, or None if there is none.

        It does not wait for the process that posted it, which may be stopped.
        """

    @hookspec
    def hal_is_seated(self, board: Any, seat: int) -> bool:
        """Say whether somebody, the caller included, has this seat.

        A seat is free once its process has left the board or died, even if its child lives on.
        """

    @hookspec
    def hal_leave_board(self, board: Any) -> None:
        """Give up the seat. The memory lasts as long as any array over it. May be called twice."""
