"""The kernel objects behind a channel.

Messages go through a pipe each way, which takes half the time of a socket and, unlike a ring in
shared memory, leaves memory ordering to the kernel. A Unix socket makes the connection and carries
descriptors. A pidfd tells of the peer's death, since the rest stay open if it left a forked child.
"""

import array
import contextlib
import io
import os
import select
import socket
import stat
import struct
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from hal.errors import ClosedError
from hal.plugin import Descriptor
from plughal_shm import system

_CREDENTIALS = struct.Struct("iII")
_LONGEST_POLL_MS = 2**31 - 1
_RIGHTS_BYTES = socket.CMSG_SPACE(4 * 250)
_MOST_CALLERS = 128
_CORES = len(os.sched_getaffinity(0))
_RECENT_EVENTS = 64 * _CORES
#: Waking a sleeping process costs more than a whole small call, so a wait starts by polling.
_SPIN_SECONDS = 200e-6
_MOST_WAITS_BETWEEN_SPINS = 256


def gone() -> ClosedError:
    return ClosedError("The other process has hung up or died.")


class Endpoint:
    """A socket, and whatever is closed along with it: here, and in any forked child."""

    #: How many waits will not spin, now and after the next spin that comes to nothing.
    _waits_until_spin = 0
    _backoff = 0
    #: Has the server more clients calling than there are cores? They then hand the cores to each
    #: other as they spin. Otherwise that would hand a whole time slice to any busy process.
    is_in_a_crowd = False

    def __init__(self, connection: socket.socket | None = None) -> None:
        self.owned: list[Any] = []
        self.socket = connection or socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.owned.append(self.socket)
        self.socket.setblocking(False)
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        _endpoints.add(self)

    def spin(self, attempt: Callable[[int], Any], argument: int) -> Any:
        """Repeat an attempt for a moment, until it gives something, if that has been paying."""
        if self._waits_until_spin:
            self._waits_until_spin -= 1
            return None
        end = perf_counter() + _SPIN_SECONDS
        while not (found := attempt(argument)) and perf_counter() < end:
            if self.is_in_a_crowd:
                os.sched_yield()
        if found:
            self._backoff = 0
        else:
            # The peer is slow, idle, or waiting for this very core: spin ever less often.
            self._waits_until_spin = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MOST_WAITS_BETWEEN_SPINS)
        return found

    def sleep(self, timeout: float) -> list[tuple[int, int]]:
        """Wait until there is something to read, or the peer has gone. Empty on a timeout."""
        return self.poller.poll(min(timeout * 1000, _LONGEST_POLL_MS))

    def close(self) -> None:
        while self.owned:
            self.owned.pop().close()

    def __del__(self) -> None:
        self.close()


class Listener(Endpoint):
    """Its poller also watches the processes that are connecting, and its channels."""

    def __init__(self, address: str) -> None:
        #: They have connected, but have yet to send their pipes.
        self._callers: list[Channel] = []
        #: None stands for itself, so that a listener that is dropped frees its name at once.
        self.watched: dict[int, Endpoint | None] = {}
        #: The latest events, from which it tells how many clients are calling.
        self._recent: list[tuple[int, int]] = []
        super().__init__()
        # An abstract address goes with its socket, so a crash leaves no file behind.
        self.socket.bind("\0" + address)
        self.socket.listen(_MOST_CALLERS)
        self.watched[self.socket.fileno()] = None

    def accept(self, pid: int | None) -> "Channel | None":
        with contextlib.suppress(BlockingIOError):
            caller = Channel(self.socket.accept()[0])
            if (found := caller.peer_pid()) is not None and pid in (None, found):
                self._callers.append(caller)
                caller.watch_with(self, None)
                if len(self._callers) > _MOST_CALLERS:
                    self._callers.pop(0).close()
            else:
                caller.close()
        for caller in [each for each in self._callers if each.sleep(0)]:
            self._callers.remove(caller)
            try:
                if len(pipes := caller.receive_descriptors(1)) == 2:
                    caller.use_pipes(*pipes)
                    caller.watch_with(self, caller)
                    return caller
                os.close(os.dup(self.socket.fileno()))  # raises if it is we who lacked the room
            except (ClosedError, ProcessLookupError):
                pass
            except BaseException:
                caller.close()
                raise
            caller.close()
        return None

    def ready(self, timeout: float) -> list[Endpoint]:
        events = self.poller.poll(0)
        if not events and timeout:
            events = self.spin(self.poller.poll, 0) or self.sleep(timeout)
        self._recent += events
        if len(self._recent) >= _RECENT_EVENTS:
            self.is_in_a_crowd, self._recent = len(set(self._recent)) > _CORES, []
        if len(events) == 1:
            return [self.watched[events[0][0]] or self]
        return list(dict.fromkeys([self.watched[number] or self for number, _ in events]))

    def forget(self, number: int) -> None:
        if self.watched.pop(number, self) is not self:
            self.poller.unregister(number)

    def close(self) -> None:
        while self._callers:
            self._callers.pop().close()
        for number in list(self.watched):
            self.forget(number)
        super().close()


class Channel(Endpoint):
    descriptors_sent = 0
    listener: Listener | None = None

    def __init__(self, connection: socket.socket | None = None) -> None:
        #: What its poller waits for, by descriptor.
        self._events: dict[int, int] = {}
        super().__init__(connection)
        self._events[self.socket.fileno()] = select.POLLIN

    def watch_with(self, listener: Listener, reported: Endpoint | None) -> None:
        self.listener = listener
        for number, events in self._events.items():
            listener.poller.register(number, events)
            listener.watched[number] = reported

    def close(self) -> None:
        listener, self.listener = self.listener, None
        if listener is not None:
            for number in self._events:
                listener.forget(number)
        super().close()

    def peer_pid(self) -> int | None:
        """Return None for another user's process, and 0 for one in another PID namespace."""
        raw = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(raw)
        return int(pid) if uid == os.geteuid() else None

    def use_pipes(self, incoming: Descriptor, outgoing: Descriptor) -> None:
        """Each is either end of its pipe, which is opened afresh."""
        if not all(stat.S_ISFIFO(os.fstat(end.fileno()).st_mode) for end in (incoming, outgoing)):
            raise gone()
        if pid := self.peer_pid():
            self.owned.append(peer := system.pidfd(pid))
            self._events[peer.fileno()] = select.POLLIN
        # For reading and writing, so that a write can never bring SIGPIPE.
        self.owned.append(writer := io.FileIO(f"/proc/self/fd/{outgoing.fileno()}", "r+"))
        self.owned.append(reader := io.FileIO(f"/proc/self/fd/{incoming.fileno()}", "r+"))
        os.set_blocking(writer.fileno(), False)
        os.set_blocking(reader.fileno(), False)
        #: They return None, and do not raise, if the pipe is full or empty.
        self.write, self.read = writer.write, reader.read
        self._events[self.socket.fileno()] = 0  # only for its hanging up
        self._events[reader.fileno()] = select.POLLIN
        for number, events in self._events.items():
            self.poller.register(number, events)

    def send_descriptors(self, descriptors: Sequence[Descriptor]) -> int:
        """Return the number by which to receive them."""
        self.descriptors_sent += 1
        numbers = array.array("i", [descriptor.fileno() for descriptor in descriptors])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
        try:
            self.socket.sendmsg([b"%d" % self.descriptors_sent], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            if isinstance(error, ConnectionError | BlockingIOError) or not self.owned:
                raise gone() from None
            with system.explained("send a descriptor"):
                raise
        return self.descriptors_sent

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


def _close_inherited() -> None:
    for endpoint in list(_endpoints):
        endpoint.close()


_endpoints: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
