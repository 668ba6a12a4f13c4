"""Channels between processes: connecting, sending, and waiting for a message."""

import os
import socket
import struct
from collections.abc import Sequence

from hal.errors import ClosedError, CorruptDataError, NotFoundError
from hal.plugin import Descriptor, hookimpl
from plughal_shm import system
from plughal_shm.endpoints import Channel, Endpoint, Listener, gone
from plughal_shm.nameplates import Nameplate, address_of

#: What a pipe holds: the number of the descriptors sent beforehand or 0, whether the sender has a
#: crowd of clients, and the message.
_RECORD = struct.Struct("<I?251p")
_RECORD_BYTES, _pack, _unpack = _RECORD.size, _RECORD.pack, _RECORD.unpack


class ChannelHooks:
    @hookimpl
    def hal_listen(self, name: str | None) -> tuple[Listener, str]:
        address = f"plughal-{os.urandom(12).hex()}"
        with system.explained("listen for other processes"):
            listener = Listener(address)
            if name is not None:
                listener.owned.append(Nameplate(name, address))
        return listener, address

    @hookimpl
    def hal_locate(self, name: str) -> tuple[str, int] | None:
        with system.explained(f"look for server {name!r}"):
            return address_of(name)

    @hookimpl
    def hal_accept(self, listener: Listener, pid: int | None, timeout: float) -> Channel | None:
        with system.explained("accept a connection"):
            if (channel := listener.accept(pid)) is None and timeout and listener.sleep(timeout):
                return listener.accept(pid)
            return channel

    @hookimpl
    def hal_ready(self, listener: Listener, timeout: float) -> list[Endpoint]:
        return listener.ready(timeout)

    @hookimpl
    def hal_connect(self, address: str) -> Channel:
        with system.explained(f"connect to {address}"):
            channel = Channel()
            try:
                channel.socket.connect("\0" + address)
                if channel.peer_pid() is not None:
                    outgoing, incoming = _pipe(), _pipe()
                    channel.use_pipes(incoming, outgoing)
                    channel.send_descriptors([outgoing, incoming])
                    return channel
            except (BlockingIOError, ClosedError, ConnectionRefusedError, ProcessLookupError):
                pass
        channel.close()
        raise NotFoundError(f"No process of this user is listening at {address}.")

    @hookimpl
    def hal_send(self, channel: Channel, data: bytes, descriptors: Sequence[Descriptor]) -> None:
        number = channel.send_descriptors(descriptors) if descriptors else 0
        try:
            if (
                channel.write(
                    _pack(number, channel.listener and channel.listener.is_in_a_crowd, data)
                )
                is None
            ):
                raise gone()
        except ValueError:  # closed, as in a forked child
            raise gone() from None

    @hookimpl
    def hal_recv(
        self, channel: Channel, timeout: float
    ) -> tuple[bytes, Sequence[Descriptor]] | None:
        read = channel.read
        try:
            record = read(_RECORD_BYTES)
        except ValueError:
            raise gone() from None
        if record is None and not (timeout and (record := channel.spin(read, _RECORD_BYTES))):
            if not channel.sleep(timeout):
                return None
            if (record := read(_RECORD_BYTES)) is None:
                raise gone()
        try:
            number, channel.is_in_a_crowd, data = _unpack(record)
        except struct.error:
            raise CorruptDataError("The other process sent a part of a message.") from None
        return data, channel.receive_descriptors(number) if number else ()

    @hookimpl
    def hal_hang_up(self, endpoint: Endpoint) -> None:
        if endpoint.owned:
            # Closing alone would not tell the peer while some other process has a duplicate.
            endpoint.socket.shutdown(socket.SHUT_RDWR)
        endpoint.close()


def _pipe() -> Descriptor:
    one_end, other_end = os.pipe()
    os.close(other_end)
    return Descriptor(one_end)
