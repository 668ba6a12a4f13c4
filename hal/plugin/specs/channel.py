# mypy: disable-error-code="empty-body"
"""The hooks of a channel, which carries small messages between two processes."""

from collections.abc import Sequence
from typing import Any

from hal.plugin.handles import Descriptor
from hal.plugin.marks import hookspec

#: A backend implements all of these or none.
SETS = (("listen", "locate", "accept", "ready", "connect", "send", "recv", "hang_up"),)
OPTIONAL = ("capacity", "rename")


class ChannelSpecs:
    """Workers and servers use the host backend's, from many threads at once.

    A failure raises an error from `hal.errors` and leaves nothing behind. Listeners and channels
    are any object but None. A timeout is in seconds, and may be 0 or infinite.
    """

    @hookspec
    def hal_listen(self, name: str | None) -> tuple[Any, str]:
        """Return a new listener, and the address by which another process connects to it.

        It has `name`, if one is given, until it is hung up or its process dies. Raises
        AlreadyExistsError if another listener of this user's has that.
        """

    @hookspec
    def hal_rename(self, listener: Any, name: str) -> None:
        """Give a name to a listener that has none, taking it from any other that has it.

        At no moment does the name lead nowhere. A server needs this for `replace=True`.
        """

    @hookspec
    def hal_locate(self, name: str) -> tuple[str, int] | None:
        """Return the address and the process id of the listener that has a name, or None."""

    @hookspec
    def hal_accept(self, listener: Any, pid: int | None, timeout: float) -> Any | None:
        """Return a channel to process `pid`, or to any of this user's, or None if none has come.

        Any other process is turned away. One that stalls as it connects does not hold up the rest.
        """

    @hookspec
    def hal_ready(self, listener: Any, timeout: float) -> list[Any]:
        """Wait for news, and list those that have some. The list may be empty.

        They are the listener's channels that have a message or whose peer has gone, and the
        listener itself if a process is connecting. Its channels are hung up on this thread.
        """

    @hookspec
    def hal_connect(self, address: str) -> Any:
        """Return a channel to the listener at `address`. Raises NotFoundError if there is none.

        It does not wait to be accepted.
        """

    @hookspec
    def hal_send(self, channel: Any, data: bytes, descriptors: Sequence[Descriptor]) -> None:
        """Send one message of at most 250 bytes, and duplicates of at most 250 descriptors.

        Messages arrive whole and in order, and the receiver sees all that the sender wrote to
        shared memory beforehand. It never blocks. It may raise ClosedError if the peer has gone,
        or has left over 16 messages unread, or as many as `hal_capacity` says. One thread may send
        while another receives.
        """

    @hookspec
    def hal_recv(self, channel: Any, timeout: float) -> tuple[bytes, Sequence[Descriptor]] | None:
        """Return the next message, or None if none came in time.

        Once the peer has hung up or died, and its messages have been read, every call raises
        ClosedError, even if a child of the peer lives on. Ctrl-C interrupts the wait, and a long
        wait uses no CPU. The last descriptors are missing if this process has no room for them.
        """

    @hookspec
    def hal_capacity(self, channel: Any) -> int:
        """Return how many unread messages the channel holds each way, which is at least 16.

        It bounds how many of one client's calls a server's threads can run at once.
        """

    @hookspec
    def hal_hang_up(self, endpoint: Any) -> None:
        """Close a channel, or a listener but not its channels. May be called twice.

        A forked child has none open.
        """
