"""A backend's stream, with enough bookkeeping to add a barrier or a wait only where one is due."""

import weakref
from typing import Any

from hal.plugin import HookSpecs

#: A wait in a driver may block signals, so it is cut up for Ctrl-C to get in.
SLICE_SECONDS = 0.02


class Timeline:
    """A backend's stream. Its commands are numbered from 1, and these counters refer to them."""

    def __init__(self, hooks: HookSpecs) -> None:
        self._hooks = hooks
        self.handle = hooks.hal_stream()
        self.queued = 0
        self._behind_barrier = 0
        self._finished = 0
        self._event: tuple[int, Any] = (-1, None)
        self._waited_for: weakref.WeakKeyDictionary[Timeline, int] = weakref.WeakKeyDictionary()

    def submit(self) -> None:
        """Record an event now, so that it covers no later commands."""
        self._event_for(self.queued)

    def _event_for(self, command: int) -> tuple[int, Any]:
        """Return an event that covers `command`, and the last command that it covers."""
        if self._event[0] < command:
            self._event = self.queued, self._hooks.hal_record(self.handle)
        return self._event

    def follow(self, other: "Timeline", command: int) -> None:
        """Order this stream's later commands after a command of `other`, which may be itself."""
        if command <= other._finished:
            return
        if other is self:
            if command > self._behind_barrier:
                self._hooks.hal_barrier(self.handle)
                self._behind_barrier = self.queued
        elif command > self._waited_for.get(other, 0):
            covered, event = other._event_for(command)
            self._hooks.hal_wait(self.handle, event)
            self._waited_for[other] = covered
            self.queued += 1

    def reached(self, command: int, timeout: float) -> bool:
        if command > self._finished:
            covered, event = self._event_for(command)
            if not self._hooks.hal_sync(event, timeout):
                return False
            self._finished = covered
        return True

    def finish(self, command: int) -> None:
        while not self.reached(command, SLICE_SECONDS):
            pass
