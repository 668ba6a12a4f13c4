"""Channels between processes: connecting, sending, and waiting for a message."""

import os
import socket
from collections.abc import Sequence

import hal
from hal.errors import ClosedError, ConfigError, NotFoundError
from hal.plugin import Descriptor, hookimpl
from plughal_shm import system
from plughal_shm.lanes import gone
from plughal_shm.listener import Listener
from plughal_shm.nameplates import Nameplate, address_of
from plughal_shm.sockets import RING_MARK, Channel, Endpoint


class ChannelHooks:
    @hookimpl
    def hal_listen(self, name: str | None) -> tuple[Listener, str]:
        address = f"plughal-{os.urandom(12).hex()}{RING_MARK * hal.compiled}"
        with system.explained("listen for other processes"):
            listener = Listener(address)
            if name is not None:
                listener.owned.append(Nameplate(name, address, replace=False))
        return listener, address

    @hookimpl
    def hal_rename(self, listener: Listener, name: str) -> None:
        if not isinstance(listener, Listener):  # a subclass may have channels of its own
            raise ConfigError(
                f"{type(self).__name__} cannot take a name over: it needs hal_rename."
            )
        with system.explained(f"take over the name {name!r}"):
            listener.owned.append(Nameplate(name, listener.address, replace=True))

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
                    channel.offer_lane(address)
                    return channel
            except (BlockingIOError, ClosedError, ConnectionRefusedError, ProcessLookupError):
                pass
        channel.close()
        raise NotFoundError(f"No process of this user is listening at {address}.")

    @hookimpl
    def hal_send(self, channel: Channel, data: bytes, descriptors: Sequence[Descriptor]) -> None:
        number = channel.send_descriptors(descriptors) if descriptors else 0
        try:
            channel.lane.put(data, number)
        except ValueError:
            if channel.owned:
                raise
            raise gone() from None  # its pipe has just been closed by another thread

    @hookimpl
    def hal_recv(
        self, channel: Channel, timeout: float
    ) -> tuple[bytes, Sequence[Descriptor]] | None:
        try:
            record = channel.lane.take(timeout) or channel.wait(timeout)
        except ValueError:
            if channel.owned:
                raise
            raise gone() from None
        if record is not None and record[1]:
            return record[0], channel.receive_descriptors(record[1])
        return record

    @hookimpl
    def hal_capacity(self, channel: Channel) -> int:
        # A subclass may have channels of its own, of which only the least that any holds is known.
        return int(channel.lane.capacity) if isinstance(channel, Channel) else 16

    @hookimpl
    def hal_hang_up(self, endpoint: Endpoint) -> None:
        if endpoint.owned:
            # Closing alone would not tell the peer while some other process has a duplicate.
            endpoint.socket.shutdown(socket.SHUT_RDWR)
        endpoint.close()
