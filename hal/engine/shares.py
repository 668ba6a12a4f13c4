"""The memory that other libraries can see, and so use behind the tracker's back."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hal.errors import DeviceLostError, HalError
from hal.plugin import HookSpecs


@dataclass(eq=False, slots=True)
class Share:
    """A range of a block."""

    start: int
    stop: int
    #: Names the stream on which that library queues its work, if it has streams.
    stream: Callable[[], int] | None
    #: For an export, the block, which outlasts even `close`. Borrowed memory is the library's.
    block: Any = None
    #: Once the library has let go: an event after the work that it left queued.
    event: Any = None


class Shares:
    def __init__(self, hooks: HookSpecs) -> None:
        self._hooks = hooks
        #: Empty nearly always, and then nothing else here is needed.
        self.live: set[Share] = set()
        #: The exports that have been dropped, and that queued work may still use.
        self.lapsed: deque[Share] = deque()
        #: The chunks that other processes may have open, which outlast `close` too.
        self.kept: set[Any] = set()

    def add(self, block: Any, share: Share) -> None:
        """Under the lock."""
        if block.shares is None:
            block.shares = {}
        block.shares[share] = None
        self.live.add(share)

    def drop(self, share: Share) -> None:
        """Safe in a finalizer."""
        if share.block is not None and share.stream is not None:
            self.lapsed.append(share)
        else:
            self._end(share)

    def review(self, timeout: float) -> None:
        """Under the lock, end the lapsed shares whose work is over."""
        for share in self.lapsed.copy():
            assert share.stream is not None
            try:
                if share.event is None:
                    share.event = self._hooks.hal_outside(share.stream())
                if not self._hooks.hal_sync(share.event, timeout):
                    continue
            except DeviceLostError:
                pass  # it runs nothing more
            except HalError:
                share.event = None
                if not timeout:  # only closing cannot try again later
                    continue
            self.lapsed.remove(share)
            self._end(share)

    def _end(self, share: Share) -> None:
        self.live.discard(share)
        block, share.block = share.block, None
        if block is not None:
            del block.shares[share]
