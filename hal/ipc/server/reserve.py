"""File descriptors that a server keeps back, so that it can always tell a client of its limit."""

import os
import resource

from hal.plugin import Descriptor

#: Enough to take a connection.
_KEPT = 8
#: A client is taken only if this many more are left, for the slots of those that have been.
_LEFT_FREE = 8


class Reserve:
    def __init__(self) -> None:
        self._kept: list[Descriptor] = []

    def spend(self) -> None:
        self._kept.clear()

    def fill(self) -> bool:
        """Say whether the process has descriptors to spare."""
        try:
            for _ in range(len(self._kept), _KEPT + _LEFT_FREE):
                self._kept.append(Descriptor(os.open(os.devnull, os.O_RDONLY)))
        except OSError:
            return False
        finally:
            del self._kept[_KEPT:]
        return True

    @staticmethod
    def limit() -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
