"""A device's memory pool, as users see it."""

from hal._checks import check_count
from hal.engine.allocator import Allocator
from hal.engine.memory import Engine
from hal.errors import HalError


class Pool:
    """`Device.pool`: the memory that a device holds for tensors and staging. Sizes are in bytes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def in_use(self) -> int:
        """The bytes that tensors take, each rounded up to a multiple of 256.

        A freed tensor counts for as long as queued work still uses it.
        """
        with self._engine.lock:
            return self._current().in_use

    @property
    def cached(self) -> int:
        """What the pool holds and nothing uses."""
        with self._engine.lock:
            allocator = self._current()
            return allocator.reserved - allocator.in_use

    @property
    def peak(self) -> int:
        """The most that has been in use at once."""
        return self._engine.allocator.peak

    @property
    def limit(self) -> int | None:
        """The most that the pool may hold, in use and cached. None leaves it to the device."""
        return self._engine.allocator.limit

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        with self._engine.lock:
            allocator = self._current()
            allocator.limit = limit = None if nbytes is None else check_count("limit", nbytes)
            if limit is not None and allocator.reserved > limit:
                allocator.shrink(0)

    @property
    def cache_limit(self) -> int:
        """The most that the pool keeps in wholly unused allocations."""
        return self._engine.allocator.cache_limit

    @cache_limit.setter
    def cache_limit(self, nbytes: int) -> None:
        with self._engine.lock:
            allocator = self._current()
            allocator.cache_limit = check_count("cache_limit", nbytes)
            allocator.shrink(allocator.cache_limit)

    def trim(self) -> None:
        """Give every wholly unused allocation back to the device, and unpin shared memory."""
        with self._engine.lock:
            self._engine.registered.clear()
            self._engine.arenas.clear()
            self._current()  # which frees those, and so drops the allocations under them
            self._current().shrink(0)

    def __repr__(self) -> str:
        try:
            sizes = f"{self.in_use:,} bytes in use, {self.cached:,} cached, {self.peak:,} at peak"
        except HalError:  # asking may be what finds that the device is lost
            return f"<hal.Pool of {self._engine.info.id}, closed>"
        return f"<hal.Pool of {self._engine.info.id}: {sizes}>"

    def _current(self) -> Allocator:
        self._engine.check_open()
        self._engine.drop_staging()
        self._engine.reap(poll=True)
        return self._engine.allocator
