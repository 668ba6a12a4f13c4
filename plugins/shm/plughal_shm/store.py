"""Named memory: the hooks behind bundles."""

import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.plugin import BundleInfo, Bytes, hookimpl
from plughal_shm import locks, system
from plughal_shm.draft import Draft, let_go, no_fork, release_if_displaced, review_holds, sweep
from plughal_shm.folder import BUNDLE_SUFFIX, Folder, bundle_name, file_name, folder_path, is_live

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)

#: The folders that each process has swept, by process id so that a forked child counts as new.
_swept: set[tuple[int, str]] = set()


class StoreHooks:
    @hookimpl
    def hal_create(self, name: str, nbytes: int, replace: bool) -> Draft:
        file = file_name(name)
        with (
            system.explained(f"create bundle {name!r}", nbytes),
            no_fork,
            Folder(folder_path()) as folder,
        ):
            if (os.getpid(), folder.path) not in _swept:
                sweep(folder.path)
                _swept.add((os.getpid(), folder.path))
            review_holds(folder)
            if (opened := folder.open(file)) is not None:
                with opened as descriptor:
                    if not replace:
                        folder.refuse_if_taken(file, descriptor)
                    folder.collect(file, descriptor)
            draft = Draft(folder, file, nbytes, replace)
            try:
                draft.reserve()
            except BaseException:
                draft.release()
                raise
            return draft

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
            while (opened := folder.open(file)) is not None:
                with opened as descriptor:
                    # Look before locking, or two readers could revive a dead bundle together.
                    joined = is_live(descriptor) and locks.try_lock(descriptor, locks.READER)
                    if not folder.leads_to(file, os.fstat(descriptor)):
                        continue  # replaced meanwhile
                    return _map(folder.path, file, descriptor, private) if joined else None
        return None

    @hookimpl
    def hal_unlink(self, name: str) -> bool:
        file = file_name(name)
        with system.explained(f"unlink bundle {name!r}"), no_fork, Folder(folder_path()) as folder:
            was_live = folder.unlink(file)
            release_if_displaced(folder, file)
            return was_live

    @hookimpl
    def hal_list(self) -> list[BundleInfo]:
        with system.explained("list bundles"), no_fork, Folder(folder_path()) as folder:
            return [
                BundleInfo(bundle_name(file), os.fstat(descriptor).st_size)
                for file, descriptor in folder.files()
                if file.endswith(BUNDLE_SUFFIX) and is_live(descriptor)
            ]

    @hookimpl
    def hal_collect(self) -> int:
        with system.explained("collect dead bundles"):
            return sweep(folder_path())


def _map(path: str, file: bytes, locked: int, private: bool) -> Bytes:
    nbytes = os.fstat(locked).st_size
    if not nbytes:
        return np.empty(0, np.uint8)
    protection = system.READ_WRITE if private else mmap.PROT_READ
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    # The data is mapped apart from the lock, so that at exit the reader can let go, and remove
    # the bundle if it is the last, while its arrays are still safe to use.
    with open(f"/proc/self/fd/{locked}", "rb", buffering=0) as data:
        mapping = system.Mapping(data.fileno(), nbytes, protection, flags)
    weakref.finalize(mapping, let_go, locks.pin(locked, inheritable=True), path, file)
    return mapping.array()
