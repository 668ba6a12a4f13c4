"""The bound on the shared memory that a named server holds for its replies, and takes in a call."""

from collections.abc import Callable

from hal._locks import RLock
from hal.errors import OutOfMemoryError


class SlotPool:
    def __init__(self, name: str, nbytes: int, shed: Callable[[], None]) -> None:
        self.name, self.nbytes, self._shed = name, nbytes, shed
        self._lock = RLock()
        self.used = 0

    def share(self) -> "PoolShare":
        return PoolShare(self)

    def charge(self, share: "PoolShare", nbytes: int) -> None:
        for is_last_try in (False, True):
            with self._lock:
                # A client that has stopped reading must leave room for the others.
                is_greedy = share.used and share.used + nbytes > self.nbytes // 2
                if not is_greedy and self.used + nbytes <= self.nbytes:
                    self.add(share, nbytes)
                    return
            if not is_last_try:
                self._shed()
        raise OutOfMemoryError(
            f"The reply needs {nbytes:,} bytes, but server {self.name!r} has a pool of "
            f"{self.nbytes:,}. Unread replies hold {self.used:,}, of which {share.used:,} are "
            "this client's. Call again once they are read, or raise the server's pool_bytes."
        )

    def add(self, share: "PoolShare", nbytes: int) -> None:
        with self._lock:
            self.used += nbytes
            share.used += nbytes


class PoolShare:
    """One client's part."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool, self.used = pool, 0

    def charge(self, nbytes: int) -> None:
        self._pool.charge(self, nbytes)

    def check_request(self, nbytes: int) -> None:
        if nbytes > (pool := self._pool).nbytes:
            raise OutOfMemoryError(
                f"The arguments take {nbytes:,} bytes, but server {pool.name!r} takes "
                f"{pool.nbytes:,} in one call. Send less at a time, or raise its pool_bytes."
            )

    def refund(self, nbytes: int) -> None:
        self._pool.add(self, -nbytes)
