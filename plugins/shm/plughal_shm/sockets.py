"""The kernel objects behind a channel.

A Unix socket makes the connection and carries descriptors. Messages go through a lane, with a pipe
each way on which its reader can sleep. A pidfd tells of the peer's death, since the rest stay open
if it left a forked child.
"""

import array
import io
import os
import select
import socket
import stat
import struct
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import hal
from hal.plugin import Descriptor, Memory
from plughal_shm import lanes, peers, system
from plughal_shm.census import Census
from plughal_shm.exchange import allocate_shared, map_shared
from plughal_shm.lanes import Backoff, Closed, Pipes, gone

if hal.compiled:
    from plughal_shm import _ring

_CREDENTIALS = struct.Struct("iII")
_LONGEST_POLL_MS = 2**31 - 1
_RIGHTS_BYTES = socket.CMSG_SPACE(4 * 250)
#: In the address of a listener that takes rings. It would change with their layout.
RING_MARK = "-ring2"


class Endpoint:
    """A socket, and whatever is closed along with it: here, and in any forked child."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self.owned: list[Any] = []
        self.socket = connection or socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.owned.append(self.socket)
        self.socket.setblocking(False)
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        self.backoff = Backoff()
        _endpoints[id(self)] = self

    def sleep(self, timeout: float) -> list[tuple[int, int]]:
        """Wait until there is something to read, or the peer has gone. Empty on a timeout."""
        return self.poller.poll(min(timeout * 1000, _LONGEST_POLL_MS))

    def close(self) -> None:
        while self.owned:
            self.owned.pop().close()

    def __del__(self) -> None:
        self.close()


class Channel(Endpoint):
    def __init__(self, connection: socket.socket | None = None) -> None:
        self.lane: Any = Closed()
        #: What its poller waits for, by descriptor; and the one of those that announces messages.
        self.events: dict[int, int] = {}
        self.bell = -1
        #: The peer's, or 0 if that cannot be seen.
        self.pid = 0
        self.on_close: Callable[[Channel], None] | None = None
        self._descriptors_sent = 0
        super().__init__(connection)
        self.events[self.socket.fileno()] = select.POLLIN

    def close(self) -> None:
        on_close, self.on_close = self.on_close, None
        if on_close is not None:
            on_close(self)
        self.lane = Closed()
        super().close()

    def peer_pid(self) -> int | None:
        """Return None for another user's process, and 0 for one in another PID namespace."""
        raw = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(raw)
        return int(pid) if uid == os.geteuid() else None

    def offer_lane(self, address: str) -> None:
        """Make the lane, on the side that has connected."""
        outgoing, incoming = parts = [_pipe(), _pipe()]
        memory = None
        if hal.compiled and RING_MARK in address:
            memory = allocate_shared(_ring.NBYTES, b"ring-plughal")
            assert memory.descriptor is not None
            parts.append(memory.descriptor)
        self._open_lane(incoming, outgoing, memory, True)
        self.send_descriptors(parts)

    def accept_lane(self) -> bool:
        """Open the lane that the peer has sent, and say whether it sent one that is whole."""
        parts = self.receive_descriptors(1)
        os.close(os.dup(self.socket.fileno()))  # raises if some were dropped for want of room
        if not 2 <= len(parts) <= 2 + hal.compiled:
            return False
        memory = map_shared(parts[2].fileno()) if len(parts) == 3 else None
        self._open_lane(parts[0], parts[1], memory, False)
        return True

    def _open_lane(
        self, incoming: Descriptor, outgoing: Descriptor, memory: Memory | None, is_first: bool
    ) -> None:
        """Each descriptor is either end of its pipe, which is opened afresh."""
        if not all(stat.S_ISFIFO(os.fstat(end.fileno()).st_mode) for end in (incoming, outgoing)):
            raise gone()
        if pid := self.peer_pid():
            self.pid = pid
            self.owned.append(peer := peers.watch(pid))
            self.events[peer.fileno()] = select.POLLIN
        # For reading and writing, so that a write can never bring SIGPIPE.
        self.owned.append(writer := io.FileIO(f"/proc/self/fd/{outgoing.fileno()}", "r+"))
        self.owned.append(reader := io.FileIO(f"/proc/self/fd/{incoming.fileno()}", "r+"))
        os.set_blocking(writer.fileno(), False)
        os.set_blocking(reader.fileno(), False)
        self.bell = reader.fileno()
        self.events[self.socket.fileno()] = 0  # only for its hanging up
        self.events[self.bell] = select.POLLIN
        for number, events in self.events.items():
            self.poller.register(number, events)
        if memory is None:
            self.lane = Pipes(writer, reader)
        else:
            self.lane = _ring.Ring(memory.view, is_first, writer, reader)
        self.lane.patience = lanes.SPIN_SECONDS

    def wait(self, timeout: float) -> tuple[bytes, Any] | None:
        """Sleep for a message, once polling has brought none."""
        lane, deadline = self.lane, monotonic() + timeout
        if timeout:
            yields = lane.is_crowded or lane.says_crowded
            lane.patience, lane.paid = self.backoff.after_sleep(lane.paid, yields), 0
            _census.take(_calling_channels)
        while True:
            events = self.sleep(timeout) if not timeout or lane.doze() else ()
            lane.wake()
            if events:
                lane.hush()
            if (record := lane.take(0)) is not None:
                return record  # type: ignore[no-any-return]
            if any(event != (self.bell, select.POLLIN) for event in events):
                raise gone()
            if (timeout := deadline - monotonic()) <= 0:
                return None

    def send_descriptors(self, descriptors: Sequence[Descriptor]) -> int:
        """Return the number by which to receive them, which fits 16 bits and is never 0."""
        self._descriptors_sent = number = self._descriptors_sent % 0xFFFF + 1
        numbers = array.array("i", [descriptor.fileno() for descriptor in descriptors])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
        try:
            self.socket.sendmsg([b"%d" % number], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            if isinstance(error, ConnectionError | BlockingIOError) or not self.owned:
                raise gone() from None
            with system.explained("send a descriptor"):
                raise
        return number

    def receive_descriptors(self, number: int) -> list[Descriptor]:
        """Skip any sent earlier, whose messages were interrupted."""
        flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
        while True:
            try:
                label, rights, _, _ = self.socket.recvmsg(32, _RIGHTS_BYTES, flags)
            except ConnectionResetError:
                continue  # raised once, ahead of what the peer had sent, if it left any unread
            except BlockingIOError:
                return []
            found = [Descriptor(fd) for _, _, data in rights for fd in array.array("i", data)]
            if label in (b"", b"%d" % number):
                return found


def _pipe() -> Descriptor:
    one_end, other_end = os.pipe()
    os.close(other_end)
    return Descriptor(one_end)


def _all_endpoints() -> list[Endpoint]:
    """From a snapshot, since another thread may be making one."""
    return [endpoint for each in _endpoints.valuerefs() if (endpoint := each()) is not None]


def _calling_channels() -> list[Channel]:
    """A listener judges its own channels' crowd, by the clients that it hears from."""
    return [each for each in _all_endpoints() if isinstance(each, Channel) and not each.on_close]


def _close_inherited() -> None:
    for endpoint in _all_endpoints():
        endpoint.close()


_census = Census()
_endpoints: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_close_inherited)
