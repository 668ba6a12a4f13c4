"""Named memory: the hooks behind bundles."""

import functools
import os
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from hal.errors import CorruptDataError
from hal.plugin import BundleInfo, Bytes, Export, Mark, hookimpl
from plughal_shm import locks, system
from plughal_shm.attachments import Attachment, attach, follow
from plughal_shm.draft import Draft
from plughal_shm.folder import (
    BUNDLE_SUFFIX,
    SERVER_SUFFIX,
    Folder,
    bundle_name,
    file_name,
    folder_path,
    is_live,
    persists,
)
from plughal_shm.holds import held, make_room, no_fork, release_if_displaced, review_holds, sweep
from plughal_shm.nameplates import describe_server
from plughal_shm.watching import mark_at, mark_of, wait_for_change

_TOKEN = b"bundle"

#: The folders that each process has swept, by process id so that a forked child counts as new.
_swept: set[tuple[int, str]] = set()


class StoreHooks:
    @hookimpl
    def hal_create(self, name: str, nbytes: int, replace: bool) -> Draft:
        path, file = folder_path(), file_name(name)
        with system.explained(f"create bundle {name!r}", nbytes), no_fork:
            hold = held.get((path, file)) if replace else None
            spare = hold and hold.take_spare()
            draft = Draft(path, file, replace, *spare) if spare else _new_draft(path, file, replace)
            try:
                draft.extend(nbytes)
            except BaseException:
                draft.release()
                raise
            return draft

    @hookimpl
    def hal_extend(self, draft: Draft, nbytes: int) -> None:
        with system.explained("extend a bundle", nbytes):
            draft.extend(nbytes)

    @hookimpl
    def hal_map(self, draft: Draft, offset: int, nbytes: int) -> Bytes:
        with system.explained("reserve a part of a bundle", nbytes):
            return draft.map(offset, nbytes)

    @hookimpl
    def hal_write(self, draft: Draft, offset: int, pieces: Sequence[Any]) -> None:
        with system.explained("write a bundle"):
            draft.write(offset, pieces)

    @hookimpl
    def hal_commit(self, draft: Draft, persist: bool) -> None:
        with system.explained("name a bundle"):
            draft.commit(persist)

    @hookimpl
    def hal_release(self, draft: Draft) -> None:
        draft.release()

    @hookimpl
    def hal_attach(self, name: str, private: bool) -> "Bytes | None":
        file = file_name(name)
        with system.explained(f"attach bundle {name!r}"), no_fork, Folder(folder_path()) as folder:
            return _join(folder, file, private)

    @hookimpl
    def hal_refer(self, array: Bytes) -> Export | None:
        with system.explained("pass a bundle on"), no_fork:
            descriptor = array.base.reopen() if isinstance(array.base, Attachment) else None
        return descriptor and Export(_TOKEN, descriptor)

    @hookimpl
    def hal_follow(self, export: Export) -> Bytes:
        if export.token != _TOKEN:
            raise CorruptDataError(
                "A bundle arrived from another store. Give both processes the same host backend."
            )
        if export.descriptor is None:
            raise CorruptDataError(
                "A bundle arrived without its descriptor. "
                "If this process has run out of them, raise `ulimit -n`."
            )
        with system.explained("map a bundle"), no_fork:
            return follow(export.descriptor.fileno())

    @hookimpl
    def hal_unlink(self, name: str) -> bool:
        file = file_name(name)
        with system.explained(f"unlink bundle {name!r}"), no_fork, Folder(folder_path()) as folder:
            was_live = folder.unlink(file)
            release_if_displaced(folder, file)
            return was_live

    @hookimpl
    def hal_list(self, most: int | None) -> list[BundleInfo]:
        with system.explained("list bundles"), no_fork, Folder(folder_path()) as folder:
            return list(filter(None, starmap(_describe, folder.files(most))))

    @hookimpl
    def hal_collect(self) -> int:
        with system.explained("collect dead bundles"):
            return make_room(folder_path())

    @hookimpl
    def hal_mark(self, array: Bytes) -> Mark | None:
        return mark_of(array.base.status) if isinstance(array.base, Attachment) else None

    @hookimpl
    def hal_watch(self, name: str, seen: Mark | None, timeout: float) -> Mark | None:
        path = _path_of(folder_path(), name)
        try:
            return wait_for_change(path, seen, timeout) if timeout else mark_at(path)
        except OSError as error:
            if error.errno is None:  # a signal handler's own
                raise
            raise system.explain(error, f"watch bundle {name!r}") from error


@functools.lru_cache(maxsize=256)
def _path_of(folder: str, name: str) -> bytes:
    return os.path.join(os.fsencode(folder), file_name(name))


def _new_draft(path: str, file: bytes, replace: bool) -> Draft:
    with Folder(path) as folder:
        if (os.getpid(), path) not in _swept:
            sweep(path)
            _swept.add((os.getpid(), path))
        review_holds(folder)
        if (opened := folder.open(file)) is not None:
            with opened as descriptor:
                if not replace:
                    folder.refuse_if_taken(file, descriptor)
                folder.collect(file, descriptor)
        return Draft.new(folder, file, replace)


def _join(folder: Folder, file: bytes, private: bool) -> "Bytes | None":
    while (opened := folder.open(file)) is not None:
        with opened as descriptor:
            before = os.fstat(descriptor)
            # Look before locking, or two readers could revive a dead bundle together.
            joined = is_live(descriptor) and locks.try_lock(descriptor, locks.READER)
            if (status := folder.leads_to(file, before)) is None:
                continue  # it was replaced meanwhile
            if joined:
                return attach(folder.path, file, descriptor, status, private)
            if mark_of(status) == mark_of(before):  # or it has the name again, as a later version
                return None
    return None


def _describe(file: bytes, descriptor: int) -> BundleInfo | None:
    if file.endswith(SERVER_SUFFIX):
        return describe_server(file, descriptor)
    if not (file.endswith(BUNDLE_SUFFIX) and is_live(descriptor)):
        return None
    status = os.fstat(descriptor)
    return BundleInfo(
        bundle_name(file),
        status.st_size,
        created=status.st_mtime,
        in_use=locks.has_users(descriptor),
        persists=persists(descriptor),
    )
