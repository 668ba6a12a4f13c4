"""A publisher's hold on a name, with the spare file that its next version can be written to."""

import atexit
import contextlib
import os
from collections import OrderedDict
from itertools import islice

from hal.errors import HalError
from hal.plugin import new_lock
from plughal_shm import locks
from plughal_shm.folder import Folder, Loose

_REVIEWED_AT_A_TIME = 4
#: A name that has a spare takes three descriptors.
_MOST_SPARES = 32

#: Held while files are open, so that no forked child is born with one, or with its locks.
no_fork = new_lock()
held: OrderedDict[tuple[str, bytes], "Hold"] = OrderedDict()
_recycling: set["Hold"] = set()


class Hold:
    """It keeps a bundle live by a pin, or by a descriptor once the name has had a version before.

    It does not keep one that persists, whose memory would then outlast another process's `unlink`.
    """

    _pin: int | None = None
    _loose: Loose | None = None
    _spare: Loose | None = None
    #: Kept open along with a spare.
    _folder: Folder | None = None

    def __init__(
        self, path: str, file: bytes, status: os.stat_result, nbytes: int, persists: bool
    ) -> None:
        self.path, self.file, self.status, self.persists = path, file, status, persists
        self.nbytes = nbytes

    def name(self, loose: Loose, replace: bool, recycles: bool) -> None:
        """Under `no_fork`, give a file the name, and take it over."""
        previous = held.get((self.path, self.file))
        has_room = previous in _recycling or len(_recycling) < _MOST_SPARES
        if previous is not None and replace and recycles and has_room:
            self._spare, self._folder = previous.give_way(loose)
        if self._spare is None:
            if not self.persists:
                self._pin = locks.pin(loose.descriptor.fileno(), inheritable=False)
            with Folder(self.path) as folder:
                folder.link(loose, self.file, replace)
        else:
            _recycling.add(self)
        if self._spare is None or self.persists:
            loose.discard()
        else:
            self._loose = loose
        if previous is not None:
            previous.release()
        held[self.path, self.file] = self
        if self._folder is not None and len(held) > 1:
            review_holds(self._folder)

    def give_way(self, loose: Loose) -> tuple[Loose, Folder] | tuple[None, None]:
        """Return this file as a spare, unless it had lost the name already."""
        folder, own = self._folder or Folder(self.path), self._loose
        if own is None:
            opened = folder.open(self.file)
            if opened is None or not os.path.samestat(os.fstat(opened.fileno()), self.status):
                return None, None
            (own := Loose(self.path)).descriptor = opened
            locks.try_lock(opened.fileno(), locks.PUBLISHER)
        if not folder.swap(loose, self.file, own, self.status):
            return None, None
        self._loose = None
        return own, folder

    def take_spare(self) -> tuple[Loose, os.stat_result] | None:
        """Under `no_fork`, give up the spare if nothing else has it.

        No reader can come to have it: each checks the name after it has locked the file.
        """
        if (spare := self._spare) is None or not locks.is_unused(spare.descriptor.fileno()):
            return None
        self._spare, status = None, os.fstat(spare.descriptor.fileno())
        return (spare, status) if status.st_nlink == 1 else None  # a user may have linked to it

    def drop_spare(self) -> int:
        """Return the bytes that this frees."""
        found, self._spare = self.take_spare(), None
        return 0 if found is None else found[1].st_size

    def release(self) -> None:
        with no_fork:
            if held.get((self.path, self.file)) is self:
                del held[self.path, self.file]
            _recycling.discard(self)
            spare, pin, loose = self._spare, self._pin, self._loose
            self.disown()
            if spare is not None:
                spare.discard()
            if loose is not None:
                loose.discard()
            if pin is not None or loose is not None:
                let_go(pin, self.path, self.file, self.status)

    def disown(self) -> None:
        """All that a forked child need do, since it does not inherit the pin."""
        self._spare = self._pin = self._loose = self._folder = None


def let_go(pin: int | None, path: str, file: bytes, status: os.stat_result) -> None:
    """Stop using a bundle, and remove it if nobody else does."""
    # This runs in finalizers, and what it fails to remove is collected later.
    with no_fork, contextlib.suppress(OSError, HalError):
        if pin is not None:
            locks.unpin(pin)
        if os.stat(b"%s/%s" % (os.fsencode(path), file)).st_ino != status.st_ino:
            return  # it has been replaced
        with Folder(path, make=False) as folder:
            if (opened := folder.open(file)) is not None:
                with opened as descriptor:
                    folder.collect(file, descriptor)


def release_if_displaced(folder: Folder, file: bytes) -> int:
    """Let go of a bundle of ours that has lost its name, and return its size."""
    hold = held.get((folder.path, file))
    if hold is None or folder.leads_to(file, hold.status):
        return 0
    freed = hold.drop_spare() + (0 if hold.persists else hold.nbytes)
    hold.release()
    return freed


def review_holds(folder: Folder) -> None:
    """Look at a few of our bundles in turn, in case other processes are unlinking them."""
    for key in list(islice(held, _REVIEWED_AT_A_TIME)):
        release_if_displaced(folder, key[1])
        if key in held:
            held.move_to_end(key)


def sweep(path: str) -> int:
    """Free all the dead memory in a folder, and return its size."""
    with no_fork, Folder(path) as folder:
        freed = sum(release_if_displaced(folder, file) for _, file in list(held))
        freed += sum(folder.collect(file, descriptor) for file, descriptor in folder.files())
    if freed:
        import logging  # which a worker's start does without

        logging.getLogger("hal.shm").info("Collected %d bytes of dead bundles in %s", freed, path)
    return freed


def make_room(path: str) -> int:
    """Like `sweep`, and give up this process's spares too."""
    with no_fork:
        return sum(hold.drop_spare() for hold in list(_recycling)) + sweep(path)


@atexit.register
def _release_all() -> None:
    for hold in list(held.values()):
        hold.release()


def _disown_all() -> None:
    for hold in held.values():
        hold.disown()
    held.clear()
    _recycling.clear()
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_disown_all
)
