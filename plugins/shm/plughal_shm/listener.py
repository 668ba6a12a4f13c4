"""Taking connections, and waiting for a message on any of them."""

import contextlib
import os
from time import monotonic
from typing import Any

import hal
from hal.errors import ClosedError, CorruptDataError
from plughal_shm import lanes
from plughal_shm.sockets import Channel, Endpoint

if hal.compiled:
    from plughal_shm._ring import with_messages

_MOST_CALLERS = 128
_CORES = len(os.sched_getaffinity(0))
_RECENT_MESSAGES = 64 * _CORES
#: While its rings keep it busy, how often it asks the kernel for new clients and for deaths.
_KERNEL_SECONDS = 0.001


class Listener(Endpoint):
    """Its poller also watches the processes that are connecting, and its channels."""

    def __init__(self, address: str) -> None:
        self.address = address
        #: They have connected, but have yet to send their lanes.
        self._callers: list[Channel] = []
        #: By descriptor. None stands for the listener, which must be freed once it is dropped.
        self._watched: dict[int, Channel | None] = {}
        self._channels: list[Channel] = []
        #: Those of its channels that have rings, and their rings.
        self._ringed: list[Channel] = []
        self._rings: list[Any] = []
        self._patience, self._paid, self._kernel_due = lanes.SPIN_SECONDS, 0, 0.0
        #: The channels of the latest messages, from which it tells how many clients are calling.
        self._recent: list[int] = []
        self._is_crowded = False
        super().__init__()
        # An abstract address goes with its socket, so a crash leaves no file behind.
        self.socket.bind("\0" + address)
        self.socket.listen(_MOST_CALLERS)
        self._watched[self.socket.fileno()] = None

    def accept(self, pid: int | None) -> Channel | None:
        with contextlib.suppress(BlockingIOError):
            caller = Channel(self.socket.accept()[0])
            if (found := caller.peer_pid()) is not None and pid in (None, found):
                self._callers.append(caller)
                self._watch(caller, None)
                if len(self._callers) > _MOST_CALLERS:
                    self._callers.pop(0).close()
            else:
                caller.close()
        for caller in [each for each in self._callers if each.sleep(0)]:
            self._callers.remove(caller)
            try:
                if caller.accept_lane():
                    self._watch(caller, caller)
                    self._note_channels([*self._channels, caller])
                    return caller
            except (ClosedError, CorruptDataError, ProcessLookupError):
                pass
            except BaseException:
                caller.close()
                raise
            caller.close()
        return None

    def ready(self, timeout: float) -> list[Endpoint]:
        found = self._look(0, asks_kernel=not timeout or monotonic() >= self._kernel_due)
        if not found and timeout:
            found = self._poll(min(timeout, self._patience))
            self._paid += bool(found)
            found = found or self._sleep(timeout)
        self._recent += map(id, found)
        if len(self._recent) >= _RECENT_MESSAGES:
            has_crowded_client = any(channel.lane.is_crowded for channel in self._channels)
            self._note_crowd(has_crowded_client or len(set(self._recent)) > _CORES)
        return found

    def close(self) -> None:
        while self._callers:
            self._callers.pop().close()
        for channel in self._channels:
            channel.on_close = None
        self._note_channels([])
        while self._watched:
            self.poller.unregister(self._watched.popitem()[0])
        super().close()

    def _poll(self, seconds: float) -> list[Endpoint]:
        if len(self._rings) < len(self._channels):  # only the kernel can see into a pipe
            return lanes.spin(lambda: self._look(0, True), seconds, self._is_crowded) or []
        return self._look(seconds, False)

    def _look(self, seconds: float, asks_kernel: bool) -> list[Endpoint]:
        found: list[Endpoint] = []
        if self._rings:
            found += map(
                self._ringed.__getitem__, with_messages(self._rings, seconds, self._is_crowded)
            )
        if asks_kernel or (not seconds and len(self._rings) < len(self._channels)):
            return self._with_events(found, self.poller.poll(0))
        return found

    def _sleep(self, timeout: float) -> list[Endpoint]:
        self._patience, self._paid = self.backoff.after_sleep(self._paid, self._is_crowded), 0
        events = self.sleep(timeout if all([ring.doze() for ring in self._rings]) else 0)  # noqa: C419
        for ring in self._rings:
            ring.wake()
        return self._with_events(self._look(0, False) if self._rings else [], events)

    def _with_events(self, found: list[Endpoint], events: list[tuple[int, int]]) -> list[Endpoint]:
        self._kernel_due = monotonic() + _KERNEL_SECONDS
        for number, _ in events:
            if (channel := self._watched[number]) is not None and number == channel.bell:
                channel.lane.hush()
            found.append(channel or self)
        return list(dict.fromkeys(found)) if len(found) > 1 else found

    def _note_crowd(self, is_crowded: bool) -> None:
        if is_crowded or self._is_crowded:
            for channel in self._channels:
                channel.lane.says_crowded = is_crowded
        self._is_crowded, self._recent = is_crowded, []

    def _note_channels(self, channels: list[Channel]) -> None:
        ringed = [each for each in channels if not isinstance(each.lane, lanes.Pipes)]
        self._channels, self._ringed, self._rings = channels, ringed, [each.lane for each in ringed]

    def _watch(self, channel: Channel, reported: Channel | None) -> None:
        channel.on_close = self._forget
        for number, events in channel.events.items():
            self.poller.register(number, events)
            self._watched[number] = reported

    def _forget(self, channel: Channel) -> None:
        self._note_channels([each for each in self._channels if each is not channel])
        for number in channel.events:
            if self._watched.pop(number, self) is not self:
                self.poller.unregister(number)
