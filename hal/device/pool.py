"""A device's memory pool, as users see it."""

from hal._checks import check_count
from hal.device.allocator import Allocator
from hal.device.context import Context
from hal.errors import HalError


class Pool:
    """`Device.pool`: the memory that a device holds for tensors and staging. Sizes are in bytes."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def in_use(self) -> int:
        """What tensors take, each rounded up to 256, and freed ones that queued work still uses."""
        with self._context.lock:
            return self._current().in_use

    @property
    def cached(self) -> int:
        """What the pool holds and nothing uses."""
        with self._context.lock:
            allocator = self._current()
            return allocator.reserved - allocator.in_use

    @property
    def peak(self) -> int:
        """The most that has been in use at once."""
        return self._context.allocator.peak

    @property
    def limit(self) -> int | None:
        """The most that the pool may hold, in use and cached. None leaves it to the device."""
        return self._context.allocator.limit

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        with self._context.lock:
            allocator = self._current()
            allocator.limit = limit = None if nbytes is None else check_count("limit", nbytes)
            if limit is not None and allocator.reserved > limit:
                allocator.shrink(0)

    @property
    def cache_limit(self) -> int:
        """The most that the pool keeps in wholly unused allocations."""
        return self._context.allocator.cache_limit

    @cache_limit.setter
    def cache_limit(self, nbytes: int) -> None:
        with self._context.lock:
            allocator = self._current()
            allocator.cache_limit = check_count("cache_limit", nbytes)
            allocator.shrink(allocator.cache_limit)

    def trim(self) -> None:
        """Give every wholly unused allocation back to the device, and unpin shared memory."""
        with self._context.lock:
            self._context.registered.clear()
            self._context.arenas.clear()
            self._current()  # which frees those, and so drops the allocations under them
            self._current().shrink(0)

    def __repr__(self) -> str:
        try:
            sizes = f"{self.in_use:,} bytes in use, {self.cached:,} cached, {self.peak:,} at peak"
        except HalError:  # asking may be what finds that the device is lost
            return f"<hal.Pool of {self._context.info.id}, closed>"
        return f"<hal.Pool of {self._context.info.id}: {sizes}>"

    def _current(self) -> Allocator:
        self._context.check_open()
        self._context.put_tray_away()
        self._context.reap(poll=True)
        return self._context.allocator
