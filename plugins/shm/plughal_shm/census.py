"""Noticing that this process and the peers that it is calling have too few cores between them."""

import contextlib
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from hal.errors import ClosedError

_INTERVAL_SECONDS = 0.005
#: If the sending thread changes this often in one interval, the process counts as crowded.
_MANY_TURNS = 16


class Census:
    def __init__(self) -> None:
        self._due = 0.0

    def take(self, channels: Callable[[], list[Any]]) -> None:
        """Tell each channel that has been sent on since the last time whether there is a crowd."""
        if (now := monotonic()) < self._due:
            return
        self._due, lanes, cores = now + _INTERVAL_SECONDS, [], os.sched_getaffinity(0)
        has_many_threads = False
        for channel in channels():
            with contextlib.suppress(ClosedError, OSError):  # its peer has gone
                if (lane := channel.lane).turns:
                    has_many_threads |= lane.turns >= _MANY_TURNS
                    lane.sender = lane.turns = 0
                    lanes.append(lane)
                    cores |= os.sched_getaffinity(channel.pid)
        for lane in lanes:
            lane.says_crowded = has_many_threads or len(lanes) >= len(cores)
