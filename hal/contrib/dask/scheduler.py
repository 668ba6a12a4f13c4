"""The scheduler's side of `dask_publish`: it keeps each bundle's bytes for the hosts to fetch."""

import asyncio
import pickle
from dataclasses import dataclass, field
from typing import Any

from distributed import SchedulerPlugin

from hal.contrib.dask.messages import Failure, Listing, failure_of
from hal.contrib.dask.worker import Follower
from hal.errors import AlreadyExistsError, HalError


@dataclass
class _Entry:
    listing: Listing
    #: The client that it goes with, or None if it persists.
    client: str | None
    #: As they arrived: a scheduler passes data on without opening it.
    chunks: list[object] = field(default_factory=list)


class Catalogue(SchedulerPlugin):  # type: ignore[misc]
    name = "plughal"
    idempotent = True

    def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        #: By token, and by name.
        self._uploads: dict[str, _Entry] = {}
        self._entries: dict[str, _Entry] = {}
        #: Held from a change until the workers have followed it, since it may be taken back.
        self._changing = asyncio.Lock()
        for handler in (self.begin, self.append, self.commit, self.remove, self.listed, self.fetch):
            scheduler.handlers[f"plughal_{handler.__name__}"] = handler

    def remove_client(self, scheduler: Any, client: str) -> None:
        scheduler.loop.add_callback(self._forget, client)

    async def begin(self, listing: tuple[Any, ...], client: str) -> Failure | None:
        entry = _Entry(Listing(*listing)._replace(cluster=self._scheduler.id), client)
        self._uploads[entry.listing.token] = entry
        async with self._changing:
            return self._refusal(entry.listing) or await self._enlist_workers()

    def append(self, token: str, chunk: object) -> None:
        self._uploads[token].chunks.append(chunk)

    async def commit(self, token: str, persist: bool) -> Failure | None:
        async with self._changing:
            entry = self._uploads.pop(token)
            if refusal := self._refusal(entry.listing):
                return refusal
            if persist:
                entry.client = None
            name = entry.listing.name
            before, self._entries = self._entries, self._entries | {name: entry}
            if failure := await self._tell_workers(name):
                self._entries = before
                await self._tell_workers(name)
            return failure

    async def remove(self, name: str, token: str | None) -> bool:
        """With a token, only if the name has not gone to another bundle since."""
        async with self._changing:
            self._uploads.pop(token or "", None)
            if name not in self._entries or token not in (None, self._entries[name].listing.token):
                return False
            del self._entries[name]
            await self._tell_workers(name)
            return True

    def listed(self) -> list[tuple[Any, ...]]:
        return [tuple(entry.listing) for entry in self._entries.values()]

    def fetch(self, name: str, token: str, index: int) -> list[object]:
        """The chunk, in a list: within one process, Dask does not unwrap a bare one.

        Nothing once it has lost its name, so that a slow worker cannot bring an old one back.
        """
        entry = self._entries.get(name)
        return [entry.chunks[index]] if entry is not None and entry.listing.token == token else []

    async def _forget(self, client: str) -> None:
        async with self._changing:  # or a failed replacement could bring one of its bundles back
            entries = [*self._uploads.values(), *self._entries.values()]
        for entry in entries:
            if entry.client == client:
                await self.remove(entry.listing.name, entry.listing.token)

    def _refusal(self, listing: Listing) -> Failure | None:
        if listing.replace or listing.name not in self._entries:
            return None
        return failure_of(
            AlreadyExistsError(
                f"The cluster already has a bundle {listing.name!r}. Pass replace=True, or call "
                f"hal.dask_unlink(client, {listing.name!r}) first."
            )
        )

    async def _enlist_workers(self) -> Failure | None:
        """As `Client.register_plugin` does, but a worker that dies meanwhile is no error."""
        plugins = self._scheduler.worker_plugins
        if Follower.name in plugins:
            return None
        plugins[Follower.name] = plugin = pickle.dumps(Follower())
        replies = await self._broadcast(op="plugin-add", name=Follower.name, plugin=plugin)
        for address, reply in replies.items():
            if isinstance(reply, Exception):
                del plugins[Follower.name]  # or such a worker could no longer join
                advice = "Install plughal on every worker."
                return failure_of(
                    HalError(f"The worker {address} cannot join in: {reply}. {advice}")
                )
        return None

    async def _tell_workers(self, name: str) -> Failure | None:
        """Return the first reason why a worker does not have that bundle.

        One that is still joining has no handler and replies None. It will ask for the list itself.
        """
        for address, reply in (await self._broadcast(op="plughal_follow", name=name)).items():
            if reply is not None:
                kind, message = failure_of(reply) if isinstance(reply, Exception) else reply
                return kind, f"On the worker {address}: {message}"
        return None

    async def _broadcast(self, **message: Any) -> dict[str, Any]:
        """Each worker's reply or exception, but for those that have died."""
        replies = await self._scheduler.broadcast(msg=message, on_error="return")
        return {at: reply for at, reply in replies.items() if not isinstance(reply, OSError)}
