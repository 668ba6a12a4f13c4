"""Counting what the core does, so that no test need time it."""

import collections
import contextlib
import sys
from collections.abc import Generator, Iterator
from typing import Any

from hal.plugin import hookimpl, wrap


@contextlib.contextmanager
def hook_calls(*names: str) -> Iterator[list[str]]:
    """Collect the calls of some hooks, given without their prefix."""
    seen: list[str] = []

    def watcher(name: str) -> Any:
        def watch(self: object) -> Generator[None, Any, Any]:
            seen.append(name)
            return (yield)

        def watch_pool(self: object, exportable: bool) -> Generator[None, Any, Any]:
            if not exportable:  # or the slots of an isolated device's calls would count
                seen.append(name)
            return (yield)

        return hookimpl(wrapper=True)(watch_pool if name == "alloc" else watch)

    with wrap(type("Watcher", (), {f"hal_{name}": watcher(name) for name in names})()):
        yield seen


@contextlib.contextmanager
def function_calls() -> Iterator[collections.Counter[str]]:
    """Count this thread's calls and returns."""
    events: collections.Counter[str] = collections.Counter()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        yield events
    finally:
        sys.setprofile(None)
