"""Publishing a tree on every host of a Dask cluster: the client's side.

The scheduler keeps the bundle's bytes (`scheduler`). Each worker follows its list of bundles
(`worker`), and those that share a folder agree on which of them fetches one (`host`).
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hal._checks import check_name
from hal.contrib.dask.messages import CHUNK_BYTES, Listing, raise_failure
from hal.errors import ClosedError, NotFoundError
from hal.plugin import Bytes
from hal.shared.bundles import Bundle, pack
from hal.tree.arrays import Array


class _ClusterBundle(Bundle):
    """A bundle on a cluster. In place of a draft, it holds the client that published it."""

    def __init__(self, name: str, nbytes: int, token: str, client: Any = None) -> None:
        super().__init__(name, nbytes, client)
        self._token, self._pid = token, os.getpid()

    def attach(self, **options: Any) -> Any:
        from hal.contrib.dask.worker import catch_up

        catch_up(self.name)
        return super().attach(**options)

    def close(self) -> None:
        client: Any = self._draft
        self._draft = None
        if client is not None and client.status == "running" and os.getpid() == self._pid:
            _ask(client, "remove", name=self.name, token=self._token)

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask names a task by its pickled arguments. With no token, it would answer a task on a
        # new tree with the result for the one that this replaced.
        return _ClusterBundle, (self.name, self.nbytes, self._token)


def dask_publish(
    client: Any, name: str, tree: Any, *, replace: bool = False, persist: bool = False
) -> Bundle:
    """Send `tree` once to each host of a Dask cluster, now and as hosts join, and publish it there.

    It returns once every present host has the bundle. If one host fails, its error is raised, and
    the cluster is left as it was. The bundle lives until the handle or `client` is closed, or until
    `dask_unlink`. With `persist`, it lives until `dask_unlink` or the end of the cluster.
    """
    check_name("bundle", name)
    nbytes, parts = pack(tree)
    _prepare(client)
    from distributed.protocol import to_serialize

    token = os.urandom(12).hex()
    listing = Listing(name, token, nbytes, bool(replace))
    try:
        raise_failure(_ask(client, "begin", listing=tuple(listing), client=client.id))
        for chunk in _chunks(piece for _, pieces in parts for piece in pieces):
            # As bytes, it would be copied into and out of every message.
            _ask(client, "append", token=token, chunk=to_serialize(chunk))
        raise_failure(_ask(client, "commit", token=token, persist=bool(persist)))
    except BaseException:
        _ClusterBundle(name, nbytes, token, client).close()
        raise
    return _ClusterBundle(name, nbytes, token, None if persist else client)


def dask_unlink(client: Any, name: str, *, missing_ok: bool = False) -> None:
    """Remove what `dask_publish` put on a cluster's hosts. Its readers keep their arrays."""
    check_name("bundle", name)
    _prepare(client)
    if not _ask(client, "remove", name=name, token=None) and not missing_ok:
        raise NotFoundError(
            f"The cluster has no bundle {name!r}. One goes with the client that published it, "
            "unless it has persist=True."
        )


def _prepare(client: Any) -> None:
    """Check the client, and see that its scheduler runs our plugin."""
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("A cluster needs Dask: install plughal's `dask` extra.") from error
    from hal.contrib.dask.scheduler import Catalogue

    if not isinstance(client, Client):
        raise TypeError(f"client must be a distributed.Client, not a {type(client).__name__}.")
    if client.asynchronous:
        raise TypeError("The client is asynchronous, and this call blocks. Use a blocking Client.")
    if client.status != "running":
        raise ClosedError(f"The Dask client is {client.status}. Connect another.")
    client.register_plugin(Catalogue())


def _ask(client: Any, request: str, /, **arguments: Any) -> Any:
    return client.sync(getattr(client.scheduler, f"plughal_{request}"), **arguments)


def _chunks(pieces: Iterable[Array]) -> Iterator[Bytes]:
    """A copy of the same bytes, cut evenly, so that many small arrays take few messages."""
    chunk, filled = np.empty(CHUNK_BYTES, np.uint8), 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        while count := min(len(rest), CHUNK_BYTES - filled):
            chunk[filled : filled + count] = rest[:count]
            filled, rest = filled + count, rest[count:]
            if filled == CHUNK_BYTES:
                yield chunk
                chunk, filled = np.empty(CHUNK_BYTES, np.uint8), 0
    if filled:
        yield chunk[:filled].copy()  # a scheduler in this process would keep all of it
