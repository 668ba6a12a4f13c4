# mypy: disable-error-code="empty-body"
"""The hooks of a store, which keeps bundles: shared memory that has a name."""

from collections.abc import Sequence
from typing import Any

from hal.plugin.handles import BundleInfo, Bytes, Export, Mark
from hal.plugin.marks import hookspec

#: A backend implements all of a set or none.
SETS = (
    (
        *("create", "extend", "write", "map", "commit", "release"),
        *("attach", "refer", "follow", "unlink", "list", "collect"),
    ),
    ("mark", "watch"),
)
OPTIONAL = SETS[1]


class StoreSpecs:
    """Bundles use the host backend's, from many threads at once.

    A bundle begins as a *draft*, which is any object but None. The core checks names and ranges
    first. A failure raises an error from `hal.errors` and leaves nothing behind.
    """

    @hookspec
    def hal_create(self, name: str, nbytes: int, replace: bool) -> Any:
        """Return a draft of `nbytes`, which no other process can see yet.

        Raises OutOfMemoryError, after collecting dead bundles, or AlreadyExistsError if
        `hal_commit` would as things stand.
        """

    @hookspec
    def hal_extend(self, draft: Any, nbytes: int) -> None:
        """Grow a draft to `nbytes` with zeros, or cut it back. Raises OutOfMemoryError."""

    @hookspec
    def hal_map(self, draft: Any, offset: int, nbytes: int) -> Bytes:
        """Return a writable array over a part of a draft. Raises OutOfMemoryError.

        It stays valid for as long as it lives. After `hal_commit`, writing to it changes only it.
        """

    @hookspec
    def hal_write(self, draft: Any, offset: int, pieces: Sequence[Any]) -> None:
        """Write C-contiguous NumPy arrays end to end. Raises OutOfMemoryError."""

    @hookspec
    def hal_commit(self, draft: Any, persist: bool) -> None:
        """Give the draft its name, in one step. This process then holds it until `hal_release`.

        Raises AlreadyExistsError if the name's bundle persists or is held by its publisher, unless
        the draft was created with `replace`. A forked child holds nothing.
        """

    @hookspec
    def hal_release(self, draft: Any) -> None:
        """Discard a draft, or stop holding a committed one. May be called twice."""

    @hookspec
    def hal_attach(self, name: str, private: bool) -> "Bytes | None":
        """Map a live bundle, page-aligned, or return None if there is none.

        The array is read-only, or copy-on-write if `private`. This process is a reader until the
        array and all that were made from it are gone.
        """

    @hookspec
    def hal_refer(self, array: Bytes) -> Export | None:
        """Describe a read-only result of `hal_attach` or `hal_follow` for another process.

        It means that memory, whatever has become of the name. Returns None if it cannot be done.
        """

    @hookspec
    def hal_follow(self, export: Export) -> Bytes:
        """Like `hal_attach`, from what `hal_refer` gave. Raises CorruptDataError if it is wrong."""

    @hookspec
    def hal_unlink(self, name: str) -> bool:
        """Remove the name, and say whether a live bundle had it. Readers keep their memory."""

    @hookspec
    def hal_list(self, most: int | None) -> list[BundleInfo]:
        """List the named listeners, and the bundles that persist or have a publisher or reader.

        With `most`, it looks at no more than that many names.
        """

    @hookspec
    def hal_collect(self) -> int:
        """Remove the bundles that are not live, and return their total size."""

    # Versions. Without these, `hal.watch` polls `hal_list` for a change of `created`.

    @hookspec
    def hal_mark(self, array: Bytes) -> Mark | None:
        """Return the mark of a result of `hal_attach`. Each version of a name has a later time.

        None if there is no telling, as for an array that a wrapper has put in its place.
        """

    @hookspec
    def hal_watch(self, name: str, seen: Mark | None, timeout: float) -> Mark | None:
        """Return the mark of the name's bundle, or None if it has none, once that is not `seen`.

        After `timeout` it returns `seen`. Ctrl-C interrupts the wait, which uses no CPU. The bundle
        need not be live.
        """
