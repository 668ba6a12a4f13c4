"""Readings of a queue's clock. Each is a query, in a pool that lasts as long as the device."""

from collections import deque
from typing import Any, TypeAlias

from hal.errors import HalError
from plughal_vulkan.api import ffi, lib, vk
from plughal_vulkan.device import Device
from plughal_vulkan.streams import Stream

_QUERIES_PER_POOL = 256
#: A pool, an index in it, and the stream and the value after which that was last written.
_Query: TypeAlias = tuple[Any, int, Stream | None, int]


class Stamp:
    """Dropping it calls nothing, since that may happen on any thread, or in a forked child."""

    def __init__(self, query: _Query, home: deque[_Query]) -> None:
        self.query, self._home = query, home

    def __del__(self) -> None:
        if hasattr(self, "_home"):  # unless Ctrl-C came while it was being made
            self._home.append(self.query)


class Stamps:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._bits = device.adapter.timestamp_bits
        self._unused: list[_Query] = []
        self._dropped: deque[_Query] = deque()

    def write(self, stream: Stream) -> Stamp:
        if not self._bits:
            raise HalError(f"{self._device.adapter.name} has no timestamps for its compute work.")
        pool, index, *_ = self._free_query()
        handle = stream.batch().handle
        stamp = Stamp((pool, index, stream, stream.note_stamp()), self._dropped)
        lib.vkCmdResetQueryPool(handle, pool, index, 1)
        lib.vkCmdWriteTimestamp(handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, index)
        return stamp

    def elapsed(self, earlier: Stamp, later: Stamp) -> float:
        half = 1 << self._bits - 1  # the clock wraps round
        ticks = (self._read(later) - self._read(earlier) + half) % (2 * half) - half
        return float(ticks * self._device.adapter.limits.timestampPeriod * 1e-9)

    def _free_query(self) -> _Query:
        if self._dropped:
            _, _, stream, value = self._dropped[0]
            if stream is None or stream.reached(value, 0):
                return self._dropped.popleft()
            self._dropped.rotate(-1)  # its stream may be held up for any time
        if not self._unused:
            kind, count = vk.VK_QUERY_TYPE_TIMESTAMP, _QUERIES_PER_POOL
            pool = self._device.keep("QueryPool", queryType=kind, queryCount=count)
            self._unused = [(pool, index, None, 0) for index in range(count)]
        return self._unused.pop()

    def _read(self, stamp: Stamp) -> int:
        (pool, index, *_), ticks = stamp.query, ffi.new("uint64_t *")
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = lib.vkGetQueryPoolResults(self._device.handle, pool, index, 1, 8, ticks, 8, flags)
        self._device.check_work(result, "read a timestamp")
        return int(ticks[0])
