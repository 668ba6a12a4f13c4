"""The wrapper of the channel hooks, which finds calls in the signals that pass.

Before its first request on a channel, a caller sends a notice, with the file. That is how a worker
or a server comes to join the trace, whenever it was started.
"""

import os
import threading

from hal.ipc.wire.signals import (
    CALL,
    CALL_ON,
    ERROR,
    FAILED,
    PONG,
    RESULT,
    START,
    WITHDRAWN,
    heading_of,
    trace_notice,
)
from hal.plugin import hookimpl
from hal.plugin.discovery import host_hooks
from hal.tracing.file import Appender
from hal.tracing.tracks import Around, Lanes, Tracks

_REQUESTS = START, CALL, CALL_ON
_REPLIES = {
    RESULT: {},
    ERROR: {"outcome": "raised"},
    FAILED: {"outcome": "failed"},
    WITHDRAWN: {"outcome": "withdrawn"},
}
_NO_REPLY = {"outcome": "no reply"}
_OUT, _IN = '"flow_out":true,', '"flow_in":true,'


class Calls:
    def __init__(self, tracks: Tracks, appender: Appender) -> None:
        self._tracks, self._appender = tracks, appender
        #: A call is known by its channel's id, and its number.
        self._made = Lanes[tuple[int, int]](tracks, "calls made")
        self._served = Lanes[tuple[int, int]](tracks, "calls served")
        #: By id: each channel whose caller is in this trace, kept so that its id is not reused, and
        #: what both of its ends know it by.
        self._keys: dict[int, tuple[object, int]] = {}

    def meet(self, channel: object, key: int) -> None:
        """Act on a caller's notice."""
        self._keys[id(channel)] = channel, key
        self._tracks.name_process()

    @hookimpl(wrapper=True)
    def hal_send(self, channel: object, data: bytes) -> Around:
        # All is written first: the other side may end the trace as soon as it has the message.
        kind, number, method = heading_of(data)
        call = id(channel), number
        if kind in _REQUESTS:
            if id(channel) not in self._keys:
                self._invite(channel)
            details = {"thread": threading.current_thread().name}
            track = self._made.begin(call, _name(kind, method), details)
            track.moment("request", self._arrow(call, _OUT))
        elif kind in _REPLIES:
            self._served.end(call.__eq__, _REPLIES[kind])
            if number == 0:  # a worker has been made, and knows what it is
                self._tracks.name_process()
        return (yield)

    @hookimpl(wrapper=True)
    def hal_recv(self, channel: object) -> Around:
        if (received := (yield)) is None:
            return None
        kind, number, method = heading_of(received[0])
        call = id(channel), number
        if kind in _REQUESTS:
            self._served.begin(call, _name(kind, method), {}, self._arrow(call, _IN + _OUT))
        elif kind in _REPLIES:
            self._made.end(call.__eq__, _REPLIES[kind], self._arrow(call, _IN))
        elif kind == PONG and method.isdigit():
            # It names the oldest call that is unanswered. Any before that were lost to Ctrl-C.
            self._made.end(lambda other: other[0] == call[0] and other[1] < int(method), _NO_REPLY)
        return received

    @hookimpl(wrapper=True)
    def hal_hang_up(self, endpoint: object) -> Around:
        self._keys.pop(id(endpoint), None)
        for lanes in (self._made, self._served):
            lanes.end(lambda call: call[0] == id(endpoint), _NO_REPLY)
        return (yield)

    def _invite(self, channel: object) -> None:
        if (descriptor := self._appender.descriptor) is not None:
            key = int.from_bytes(os.urandom(4)) >> 1
            # If the peer has gone, this raises what the request would have.
            host_hooks().hal_send(channel, trace_notice(key), [descriptor])
            self._keys[id(channel)] = channel, key

    def _arrow(self, call: tuple[int, int], ends: str) -> str:
        """The fields that join a slice to the others of its call."""
        known = self._keys.get(call[0])
        return "" if known is None else f'"bind_id":"0x{known[1] << 32 ^ call[1]:x}",{ends}'


def _name(kind: int, method: bytes) -> str:
    return "__init__" if kind == START else method.decode(errors="replace")
