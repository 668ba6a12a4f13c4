"""The bound on the shared memory that a named server holds for its replies, and takes in a call."""

import threading
from collections.abc import Callable

from hal.errors import OutOfMemoryError


class SlotPool:
    def __init__(self, name: str, nbytes: int, shed: Callable[[], None]) -> None:
        self._name, self._nbytes, self._shed = name, nbytes, shed
        self._lock = threading.RLock()
        self.used = 0

    def share(self) -> "PoolShare":
        return PoolShare(self)

    def _charge(self, share: "PoolShare", nbytes: int) -> None:
        for is_last_try in (False, True):
            with self._lock:
                # A client that has stopped reading must leave room for the others.
                is_greedy = share.used and share.used + nbytes > self._nbytes // 2
                if not is_greedy and self.used + nbytes <= self._nbytes:
                    self._add(share, nbytes)
                    return
            if not is_last_try:
                self._shed()
        raise OutOfMemoryError(
            f"The reply needs {nbytes:,} bytes, but server {self._name!r} has a pool of "
            f"{self._nbytes:,}. Unread replies hold {self.used:,}, of which {share.used:,} are "
            "this client's. Call again once they are read, or raise the server's pool_bytes."
        )

    def _add(self, share: "PoolShare", nbytes: int) -> None:
        with self._lock:
            self.used += nbytes
            share.used += nbytes


class PoolShare:
    """One client's part."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool, self.used = pool, 0

    def charge(self, nbytes: int) -> None:
        self._pool._charge(self, nbytes)

    def check_request(self, nbytes: int) -> None:
        if nbytes > (pool := self._pool)._nbytes:
            raise OutOfMemoryError(
                f"The arguments take {nbytes:,} bytes, but server {pool._name!r} takes "
                f"{pool._nbytes:,} in one call. Send less at a time, or raise its pool_bytes."
            )

    def refund(self, nbytes: int) -> None:
        self._pool._add(self, -nbytes)
