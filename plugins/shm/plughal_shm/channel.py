"""Channels: a Unix socket for the messages, and a pidfd to learn of the peer's death.

The socket alone cannot tell: it stays open if the peer left a forked child.
"""

import os
import select
import socket
import struct
import weakref
from time import perf_counter

from hal.errors import ClosedError, NotFoundError
from hal.plugin import Descriptor, hookimpl
from plughal_shm import system

_MAX_MESSAGE = 1024
_INT = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")
_ONE_DESCRIPTOR = socket.CMSG_LEN(_INT.size)
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)
_LONGEST_POLL_MS = 2**31 - 1
#: Waking a sleeping process costs more than a whole small call, so a wait starts by polling.
_SPIN_SECONDS = 200e-6
_MOST_WAITS_BETWEEN_SPINS = 256
_GONE = "The other process has hung up or died."


class _Endpoint:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self.socket = connection
        self.poller = select.poll()
        self.poller.register(connection, select.POLLIN)
        _endpoints.add(self)

    def sleep(self, timeout: float) -> bool:
        """Wait until there is something to read, and say whether there is."""
        return bool(self.poller.poll(min(timeout * 1000, _LONGEST_POLL_MS)))

    def close(self) -> None:
        self.socket.close()

    __del__ = close


class _Channel(_Endpoint):
    def __init__(self, connection: socket.socket, pid: int) -> None:
        self._peer: Descriptor | None = None
        super().__init__(connection)
        self._peer = system.pidfd(pid)
        self.poller.register(self._peer, select.POLLIN)
        self._backoff = 0
        self._waits_until_spin = 0

    def wait(self, timeout: float) -> bool:
        if self._waits_until_spin:
            self._waits_until_spin -= 1
        elif timeout:
            poll = self.poller.poll
            end = perf_counter() + _SPIN_SECONDS
            while perf_counter() < end:
                if poll(0):
                    self._backoff = 0
                    return True
            # The peer is slow, idle, or waiting for this very core: spin less and less often.
            self._waits_until_spin = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MOST_WAITS_BETWEEN_SPINS)
        return self.sleep(timeout)

    def close(self) -> None:
        super().close()
        self._peer = None


class ChannelHooks:
    @hookimpl
    def hal_listen(self) -> tuple[_Endpoint, str]:
        address = f"plughal-{os.urandom(12).hex()}"
        with system.explained("listen for a worker"):
            listener = _Endpoint(_new_socket())
            # An abstract address goes with its socket, so a crash leaves no file behind.
            listener.socket.bind("\0" + address)
            listener.socket.listen()
        return listener, address

    @hookimpl
    def hal_accept(self, listener: _Endpoint, pid: int, timeout: float) -> _Channel | None:
        if not listener.sleep(timeout):
            return None
        with system.explained("accept a worker's connection"):
            connection, _ = listener.socket.accept()
            if _peer_pid(connection) == pid:
                return _Channel(connection, pid)
        connection.close()
        return None

    @hookimpl
    def hal_connect(self, address: str) -> _Channel:
        with system.explained(f"connect to {address}"):
            connection = _new_socket()
            try:
                connection.connect("\0" + address)
                if pid := _peer_pid(connection):
                    return _Channel(connection, pid)
            except (ConnectionRefusedError, ProcessLookupError):
                pass
        connection.close()
        raise NotFoundError(f"No process of this user is listening at {address}.")

    @hookimpl
    def hal_send(self, channel: _Channel, data: bytes, descriptor: Descriptor | None) -> None:
        try:
            if descriptor is None:
                channel.socket.send(data, _SEND_FLAGS)
            else:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _INT.pack(descriptor.fileno()))
                channel.socket.sendmsg([data], [rights], _SEND_FLAGS)
        except OSError as error:
            if isinstance(error, ConnectionError) or channel.socket.fileno() < 0:
                raise ClosedError(_GONE) from None
            with system.explained("send a message"):
                raise

    @hookimpl
    def hal_recv(self, channel: _Channel, timeout: float) -> tuple[bytes, Descriptor | None] | None:
        if not channel.wait(timeout):
            return None
        while True:
            try:
                data, rights, _, _ = channel.socket.recvmsg(
                    _MAX_MESSAGE, _ONE_DESCRIPTOR, _RECEIVE_FLAGS
                )
            except ConnectionResetError:
                # Raised once, if the peer left messages unread, and ahead of those that it sent.
                continue
            except BlockingIOError:
                data = b""  # it was the pidfd that woke us
            if not data:
                raise ClosedError(_GONE)
            if rights and rights[0][2]:
                return data, Descriptor(*_INT.unpack(rights[0][2]))
            return data, None

    @hookimpl
    def hal_hang_up(self, endpoint: _Endpoint) -> None:
        if endpoint.socket.fileno() >= 0:
            # Closing alone would not tell the peer while some other process has a duplicate.
            endpoint.socket.shutdown(socket.SHUT_RDWR)
        endpoint.close()


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _peer_pid(connection: socket.socket) -> int:
    """Return the peer's process id, or 0 if it is another user's."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return int(pid) if uid == os.geteuid() else 0


def _close_inherited() -> None:
    for endpoint in list(_endpoints):
        endpoint.close()


_endpoints: "weakref.WeakSet[_Endpoint]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
