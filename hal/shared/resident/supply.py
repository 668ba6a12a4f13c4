"""What a process has of a bundle's memory: its exports, and the means to keep them good."""

import os
import sys
import weakref
from typing import Any

from hal._locks import RLock
from hal.errors import ClosedError, DeviceLostError, HalError
from hal.plugin import Export
from hal.plugin.discovery import host_hooks
from hal.shared.resident.desk import Desk, fetch
from hal.shared.resident.placement import Placement


class Supply:
    """The exports of one bundle. Its publisher, its holder and each of its readers have one.

    If the exports keep the memory alive by themselves, this process offers them to others at a
    desk. Otherwise they come from the holder alone, with a *tie*: a channel that keeps the holder
    running, and that closes if it dies.
    """

    desk: Desk | None = None
    _tie: Any = None

    def __init__(
        self, id: str, exports: list[Export], tie: Any = None, is_reader: bool = False
    ) -> None:
        self.exports, self._tie = exports, tie
        #: A reader's finalizer takes it too, and may run on the thread that has it.
        self._lock = RLock()
        if tie is None:
            try:
                self.desk = Desk(id, exports)
            except HalError:
                if not is_reader:  # who can do without, as when the folder is full
                    raise
        _supplies[id] = self

    @classmethod
    def find(cls, placement: Placement, subject: str, is_reader: bool = False) -> "Supply | None":
        if (supply := _supplies.get(placement.id)) is not None:
            return supply if supply.is_alive() else None
        if (found := fetch(placement.id, len(placement.sizes), subject)) is None:
            return None
        exports, channel = found
        if placement.is_mortal:
            return cls(placement.id, exports, channel)
        host_hooks().hal_hang_up(channel)
        return cls(placement.id, exports, is_reader=is_reader)

    def is_alive(self) -> bool:
        if self._tie is not None:
            try:
                with self._lock:
                    host_hooks().hal_recv(self._tie, 0)
            except ClosedError:
                return False
        return True

    def disown(self) -> None:
        """In a forked child, whose tensors need none of it."""
        if self.desk is not None:
            self.desk.disown()
        self.exports, self._lock = [], RLock()

    def __del__(self, _is_finalizing: Any = sys.is_finalizing) -> None:
        if _is_finalizing():
            return
        if self.desk is not None:
            self.desk.close()
        if self._tie is not None:
            host_hooks().hal_hang_up(self._tie)


def lost(subject: str, placement: Placement) -> DeviceLostError:
    return DeviceLostError(
        f"{subject} is lost: the process that held its memory on {placement.device} has ended. "
        "Publish it again with replace=True, and open the device again wherever it was attached."
    )


def _disown_all() -> None:
    for supply in list(_supplies.values()):
        supply.disown()
    _supplies.clear()


_supplies = weakref.WeakValueDictionary[str, Supply]()
os.register_at_fork(after_in_child=_disown_all)
