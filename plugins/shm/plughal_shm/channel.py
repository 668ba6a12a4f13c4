"""Channels between processes: connecting, sending, and waiting for a message."""

import os
import socket
import struct
from time import perf_counter

from hal.errors import ClosedError, NotFoundError
from hal.plugin import Descriptor, hookimpl
from plughal_shm import system
from plughal_shm.endpoints import Channel, Endpoint, Listener, gone

#: What a pipe holds: the number of the descriptor sent beforehand or 0, and the message.
_RECORD = struct.Struct("<I252p")
_RECORD_BYTES, _pack, _unpack = _RECORD.size, _RECORD.pack, _RECORD.unpack
#: Waking a sleeping process costs more than a whole small call, so a wait starts by polling.
_SPIN_SECONDS = 200e-6
_MOST_WAITS_BETWEEN_SPINS = 256


class ChannelHooks:
    @hookimpl
    def hal_listen(self) -> tuple[Listener, str]:
        address = f"plughal-{os.urandom(12).hex()}"
        with system.explained("listen for a worker"):
            listener = Listener()
            # An abstract address goes with its socket, so a crash leaves no file behind.
            listener.socket.bind("\0" + address)
            listener.socket.listen()
        return listener, address

    @hookimpl
    def hal_accept(self, listener: Listener, pid: int, timeout: float) -> Channel | None:
        with system.explained("accept a worker's connection"):
            if listener.caller is None and listener.sleep(timeout):
                caller = Channel(listener.socket.accept()[0])
                if caller.peer_pid() == pid:
                    listener.caller = caller
                else:
                    caller.close()
            if (channel := listener.caller) is None or not channel.sleep(timeout):
                return None
            listener.caller = None
            if len(pipes := channel.receive_descriptors(1)) != 2:
                channel.close()
                return None
            channel.use_pipes(*pipes)
            return channel

    @hookimpl
    def hal_connect(self, address: str) -> Channel:
        with system.explained(f"connect to {address}"):
            channel = Channel()
            try:
                channel.socket.connect("\0" + address)
                if channel.peer_pid():
                    outgoing, incoming = _pipe(), _pipe()
                    channel.use_pipes(incoming, outgoing)
                    channel.send_descriptors([outgoing, incoming])
                    return channel
            except (ClosedError, ConnectionRefusedError, ProcessLookupError):
                pass
        channel.close()
        raise NotFoundError(f"No process of this user is listening at {address}.")

    @hookimpl
    def hal_send(self, channel: Channel, data: bytes, descriptor: Descriptor | None) -> None:
        number = 0 if descriptor is None else channel.send_descriptors([descriptor])
        try:
            channel.write(_pack(number, data))
        except ValueError:  # closed, as in a forked child
            raise gone() from None

    @hookimpl
    def hal_recv(self, channel: Channel, timeout: float) -> tuple[bytes, Descriptor | None] | None:
        read = channel.read
        try:
            record = read(_RECORD_BYTES)
        except ValueError:
            raise gone() from None
        if record is None:
            if channel.waits_until_spin:
                channel.waits_until_spin -= 1
            elif timeout:
                end = perf_counter() + _SPIN_SECONDS
                while (record := read(_RECORD_BYTES)) is None and perf_counter() < end:
                    pass
                if record is not None:
                    channel.backoff = 0
                else:
                    # The peer is slow, idle, or waiting for this very core: spin ever less often.
                    channel.waits_until_spin = channel.backoff
                    channel.backoff = min(2 * channel.backoff + 1, _MOST_WAITS_BETWEEN_SPINS)
            if record is None:
                if not channel.sleep(timeout):
                    return None
                if (record := read(_RECORD_BYTES)) is None:
                    raise gone()
        number, data = _unpack(record)
        return data, next(iter(channel.receive_descriptors(number)), None) if number else None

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
