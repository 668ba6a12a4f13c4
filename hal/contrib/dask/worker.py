"""A worker's side of `dask_publish`: it holds the bundles that the scheduler lists."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from typing import Any

from distributed import WorkerPlugin, get_worker

from hal.contrib.dask.host import Hold
from hal.contrib.dask.messages import CHUNK_BYTES, Failure, Listing, failure_of, raise_failure
from hal.errors import HalError, NotFoundError
from hal.plugin import Bytes

_log = logging.getLogger("hal")


class Follower(WorkerPlugin):  # type: ignore[misc]
    name = "plughal"
    idempotent = True

    async def setup(self, worker: Any) -> None:
        """A worker that is joining takes no task until this has returned."""
        self._worker = worker
        self.holds: dict[str, Hold] = {}
        self._lock = asyncio.Lock()
        self._rounds: set[asyncio.Task[Any]] = set()
        self._is_closing = False
        worker.handlers["plughal_follow"] = self.follow
        for name, (_, reason) in (await self._round()).items():
            _log.warning("The worker %s lacks bundle %r: %s", worker.address, name, reason)

    async def teardown(self, worker: Any) -> None:
        self._is_closing = True
        for task in self._rounds:  # which may be waiting for a scheduler that has gone
            task.cancel()
        async with self._lock:
            await self._keep_only(set())

    async def follow(self, name: str) -> Failure | None:
        """Catch up with the scheduler, and return the reason if that bundle could not be had."""
        return (await self._round()).get(name)

    async def _round(self) -> dict[str, Failure]:
        if self._is_closing:
            return {}
        self._rounds.add(task := asyncio.create_task(self._reconcile()))
        task.add_done_callback(self._rounds.discard)
        await asyncio.wait([task])
        return {} if task.cancelled() else task.result()

    async def _reconcile(self) -> dict[str, Failure]:
        failures = {}
        async with self._lock:
            listings = list(map(Listing._make, await self._worker.scheduler.plughal_listed()))
            await self._keep_only({listing.name for listing in listings})
            for listing in listings:
                try:
                    await self._hold(listing)
                except (HalError, ValueError) as error:
                    failures[listing.name] = failure_of(error)
        return failures

    async def _hold(self, listing: Listing) -> None:
        old = self.holds.get(listing.name)
        if old is None or old.token != listing.token:
            # In this order, so that a running task never finds the name missing.
            self.holds[listing.name] = await Hold.take(listing, self._chunks(listing))
            if old is not None:
                await old.release()

    async def _keep_only(self, names: set[str]) -> None:
        for name in self.holds.keys() - names:
            await self.holds[name].release()
            del self.holds[name]

    async def _chunks(self, listing: Listing) -> AsyncIterator[Bytes]:
        fetch = self._worker.scheduler.plughal_fetch
        for index in range(math.ceil(listing.nbytes / CHUNK_BYTES)):
            found = await fetch(name=listing.name, token=listing.token, index=index)
            if not found:
                raise NotFoundError(f"Bundle {listing.name!r} was replaced or removed on its way.")
            yield found[0]


def catch_up(name: str) -> None:
    """In a task whose worker could not get the bundle when it joined: try again, or say why not."""
    try:
        worker = get_worker()
    except ValueError:
        return
    follower = worker.plugins.get(Follower.name)
    if follower is None or name in follower.holds:
        return
    try:
        asyncio.get_running_loop()  # an async task, which cannot wait for its own loop
    except RuntimeError:
        loop = worker.loop.asyncio_loop
        raise_failure(asyncio.run_coroutine_threadsafe(follower.follow(name), loop).result())
