"""The kernel objects behind a channel.

Messages go through a pipe each way, which takes half the time of a socket and, unlike a ring in
shared memory, leaves memory ordering to the kernel. A Unix socket makes the connection and carries
descriptors. A pidfd tells of the peer's death, since the rest stay open if it left a forked child.
"""

import array
import io
import os
import select
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import Any

from hal.errors import ClosedError
from hal.plugin import Descriptor
from plughal_shm import system

_CREDENTIALS = struct.Struct("iII")
_LONGEST_POLL_MS = 2**31 - 1


def gone() -> ClosedError:
    return ClosedError("The other process has hung up or died.")


class Endpoint:
    """A socket, and whatever is closed along with it: here, and in any forked child."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self.owned: list[Any] = []
        self.socket = connection or socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.owned.append(self.socket)
        self.socket.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        _endpoints.add(self)

    def sleep(self, timeout: float) -> bool:
        """Wait until there is something to read, or the peer has gone. False on a timeout."""
        return bool(self.poller.poll(min(timeout * 1000, _LONGEST_POLL_MS)))

    def close(self) -> None:
        while self.owned:
            self.owned.pop().close()

    __del__ = close


class Listener(Endpoint):
    #: Has connected, but has yet to send its pipes.
    caller: "Channel | None" = None

    def close(self) -> None:
        self.caller = None
        super().close()


class Channel(Endpoint):
    descriptors_sent = 0
    #: How many waits will not spin, now and after the next spin that comes to nothing.
    waits_until_spin = 0
    backoff = 0

    def peer_pid(self) -> int:
        """Return the peer's process id, or 0 if it is another user's."""
        raw = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(raw)
        return int(pid) if uid == os.geteuid() else 0

    def use_pipes(self, incoming: Descriptor, outgoing: Descriptor) -> None:
        """Each is either end of its pipe, which is opened afresh."""
        self.owned.append(peer := system.pidfd(self.peer_pid()))
        # For reading and writing, so that a write can never bring SIGPIPE.
        self.owned.append(writer := io.FileIO(f"/proc/self/fd/{outgoing.fileno()}", "r+"))
        self.owned.append(reader := io.FileIO(f"/proc/self/fd/{incoming.fileno()}", "r+"))
        os.set_blocking(reader.fileno(), False)
        self.write = writer.write
        #: Returns None, and does not raise, if the pipe is empty.
        self.read = reader.read
        self.poller.modify(self.socket, 0)  # only for its hanging up
        self.poller.register(reader, select.POLLIN)
        self.poller.register(peer, select.POLLIN)

    def send_descriptors(self, descriptors: Sequence[Descriptor]) -> int:
        """Return the number by which to receive them."""
        self.descriptors_sent += 1
        numbers = array.array("i", [descriptor.fileno() for descriptor in descriptors])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
        try:
            self.socket.sendmsg([b"%d" % self.descriptors_sent], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            if isinstance(error, ConnectionError) or not self.owned:
                raise gone() from None
            with system.explained("send a descriptor"):
                raise
        return self.descriptors_sent

    def receive_descriptors(self, number: int) -> list[Descriptor]:
        """Skip any sent earlier, whose messages were interrupted."""
        flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
        while True:
            try:
                label, rights, _, _ = self.socket.recvmsg(32, socket.CMSG_SPACE(8), flags)
            except ConnectionResetError:
                continue  # raised once, ahead of what the peer had sent, if it left any unread
            except BlockingIOError:
                return []
            found = [Descriptor(fd) for _, _, data in rights for fd in array.array("i", data)]
            if label in (b"", b"%d" % number):
                return found


def _close_inherited() -> None:
    for endpoint in list(_endpoints):
        endpoint.close()


_endpoints: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
