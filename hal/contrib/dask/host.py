"""How the Dask workers that share a shared-memory folder come to have one copy of a bundle.

They agree through the folder itself, so nothing has to tell which workers are on one host. Two
tiny bundles do it. The *lock* is published by whoever is making a change, and so is free again if
that worker dies. The *label* says whose bundle has the name. Every worker is a reader of the label
and no task is, so the label is live for as long as any worker is left.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator
from typing import NamedTuple, Self

import numpy as np

from hal.contrib.dask.messages import Listing
from hal.errors import AlreadyExistsError, NotFoundError, OutOfMemoryError
from hal.plugin import Bytes
from hal.plugin.discovery import host_hooks
from hal.shared.bundles import Bundle, attach, publish, unlink

_PAUSE_SECONDS = 0.02


class _Label(NamedTuple):
    cluster: str
    token: str
    inode: int | None
    #: It takes an array to be a reader.
    anchor: Bytes


class Hold:
    """A worker's place among a bundle's readers, which keeps it if the one that fetched it dies."""

    def __init__(self, name: str, label: _Label, data: Bytes, own: Bundle | None = None) -> None:
        self._name, self.token, self._inode = name, label.token, label.inode
        self._kept, self._own = [label, data], own

    @classmethod
    async def take(cls, listing: Listing, chunks: AsyncIterator[Bytes]) -> Self:
        """Join the host's copy. `chunks` is read only if there is none."""
        name, replace = listing.name, listing.replace
        with await _lock(name):
            label, data = _find_label(name), host_hooks().hal_attach(name, False)
            if label is not None and data is not None and label.inode == _inode(data):
                if label.token == listing.token:
                    return cls(name, label, data)
                if label.cluster != listing.cluster and not replace:
                    raise AlreadyExistsError(
                        f"Another cluster has a bundle {name!r} on this host. "
                        "Choose another name, or pass replace=True."
                    )
                replace = True
            with contextlib.ExitStack() as undo:
                own = undo.enter_context(await _receive(listing, chunks, replace))
                if (data := host_hooks().hal_attach(name, False)) is None:
                    raise NotFoundError(f"Bundle {name!r} was unlinked as soon as it arrived.")
                label = _Label(listing.cluster, listing.token, _inode(data), np.zeros(1, np.uint8))
                with publish(_beside(name, "label"), tuple(label), replace=True) as written:
                    label = _Label(*written.attach())
                undo.pop_all()
                return cls(name, label, data, own)

    async def release(self) -> None:
        """The last worker to go removes the name.

        Being the last reader is not enough: a task may have kept an array, and a worker's process
        ends without letting go of those.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OutOfMemoryError):  # a full folder needs this all the more
                stack.enter_context(await _lock(self._name))
            self._kept.clear()
            if self._own is not None:
                self._own.close()
            if _find_label(self._name) is None:
                data = host_hooks().hal_attach(self._name, False)
                if data is not None and _inode(data) == self._inode:
                    unlink(self._name, missing_ok=True)


async def _receive(listing: Listing, chunks: AsyncIterator[Bytes], replace: bool) -> Bundle:
    hooks, offset = host_hooks(), 0
    draft = hooks.hal_create(listing.name, listing.nbytes, replace)
    try:
        async for chunk in chunks:
            hooks.hal_write(draft, offset, [chunk])
            offset += len(chunk)
        hooks.hal_commit(draft, False)
        if replace:
            hooks.hal_collect()  # or the old version would stay in memory, as a spare
    except BaseException:
        hooks.hal_release(draft)
        raise
    return Bundle(listing.name, listing.nbytes, draft)


async def _lock(name: str) -> Bundle:
    while True:
        try:
            return publish(_beside(name, "lock"), None)
        except AlreadyExistsError:
            await asyncio.sleep(_PAUSE_SECONDS)


def _find_label(name: str) -> _Label | None:
    try:
        return _Label(*attach(_beside(name, "label")))
    except NotFoundError:
        return None


def _beside(name: str, role: str) -> str:
    """A digest, since the name may be as long as a name can be."""
    return f"dask-{role}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _inode(data: Bytes) -> int | None:
    """Tells a bundle from one that another program has put in its place."""
    export = host_hooks().hal_refer(data)
    if export is None or export.descriptor is None:
        return None
    with export.descriptor as number:
        return os.fstat(number).st_ino
