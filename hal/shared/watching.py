"""Following a name from one version to the next."""

import contextlib
import os
import time
import weakref
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from hal._checks import check_name, check_timeout
from hal._locks import RLock
from hal.errors import ClosedError
from hal.plugin import Mark
from hal.shared.bundles import Bundle
from hal.shared.marks import mark_of, wait_for_mark
from hal.shared.reading import Key, Options, not_found, read_newest
from hal.shared.resident.placement import GoneError

if TYPE_CHECKING:
    from hal.device.device import Device

#: How long it may take a sleeping thread to learn that another has closed the watch.
_SLICE_SECONDS = 1.0


class _Version(NamedTuple):
    number: int
    mark: Mark | None
    tree: Any
    #: The bundle's bytes. While they are mapped, no other version can have its mark.
    data: object


_NONE = _Version(0, None, None, None)


class Watch:
    """The versions of one name, from `hal.watch`. It is a reader of the last that it returned.

    It is also an iterator, which calls `next` for ever. Thread-safe.
    """

    def __init__(self, name: str, options: Options, timeout: float) -> None:
        self._name, self._options, self._timeout = name, options._replace(memo={}), timeout
        self._lock, self._is_closed = RLock(), False
        self._last = _NONE
        #: What the name led to when it was last looked at, even if that was not live.
        self._seen: Mark | None = None
        _watches.add(self)

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int:
        """The version of the tree that was last returned, or 0 before the first.

        It is the `time.time_ns()` of that publish, so it only grows, and processes agree on it.
        """
        return self._last.number

    def latest(self) -> Any:
        """Return the newest tree: the same object as last time, unless a newer one has the name.

        With none so far, it waits for the watch's `timeout`, and then raises NotFoundError.
        """
        mark = wait_for_mark(self._name, None, 0)
        if mark != self._seen:
            self._take(mark)
        if (last := self._last) is _NONE and (last := self._wait(0, self._timeout)) is _NONE:
            raise not_found(self._name, self._timeout)
        return last.tree

    def next(self, timeout: float | None = None) -> Any:
        """Sleep until there is a newer tree than the one last returned, and return the newest.

        Raises TimeoutError after `timeout` seconds.
        """
        seconds, number = check_timeout("timeout", timeout), self._last.number
        if (last := self._wait(number, seconds)).number <= number:
            what = "has had no new version" if number else "has not been published"
            raise TimeoutError(f"Bundle {self._name!r} {what} in {seconds:g} s.")
        return last.tree

    def close(self) -> None:
        """Let go of the last version. The trees that have been returned stay valid."""
        with self._lock:
            self._is_closed, self._last = True, _NONE

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A watch cannot be pickled. Pass its .name, and call hal.watch there.")

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"version {self.version}"
        return f"<hal.Watch {self._name!r}, {state}>"

    def _wait(self, number: int, timeout: float) -> _Version:
        deadline = time.monotonic() + timeout
        while True:
            if self._is_closed:
                raise ClosedError(f"The watch on {self._name!r} is closed. Call hal.watch again.")
            seen = self._seen  # first, since another thread sets it last
            if (last := self._last).number > number or timeout < 0:
                return last
            self._take(wait_for_mark(self._name, seen, min(timeout, _SLICE_SECONDS)))
            timeout = deadline - time.monotonic() or -1

    def _take(self, mark: Mark | None) -> None:
        with self._lock:
            if mark == self._seen or self._is_closed:
                return
            last = self._last
            data = None if mark is None else self._options.map(self._name)
            if data is not None and mark is not None and mark_of(data, mark) != last.mark:
                with contextlib.suppress(GoneError):
                    data, tree = read_newest(self._name, data, self._options)
                    mark = mark_of(data, mark)
                    self._last = _Version(max(mark[0], last.number + 1), mark, tree, data)
            self._seen = mark


def watch(
    name: str | Bundle,
    *,
    key: Key = (),
    timeout: float | None = 0,
    framework: Literal["numpy", "torch"] = "numpy",
    allow_pickle: bool = False,
    device: "Device | None" = None,
) -> Watch:
    """Follow a name that is published again and again. It need not have a bundle yet.

    The options are `attach`'s. A reader may skip versions, and each that it gets is whole.
    """
    name = name.name if isinstance(name, Bundle) else name
    check_name("bundle", name)
    options = Options.checked(key, framework, allow_pickle, device)
    return Watch(name, options, check_timeout("timeout", timeout))


def _unlock_all() -> None:
    """In a forked child, which lacks the thread that may have been reading."""
    for each in list(_watches):
        each._lock = RLock()  # noqa: SLF001


_watches = weakref.WeakSet[Watch]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
