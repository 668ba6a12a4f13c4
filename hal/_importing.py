"""Importing a module at its first use, which may be on any thread."""

import contextlib
import importlib
import os
from types import ModuleType

from hal._locks import RLock

#: The importing thread may run a finalizer, which may need a lock that the fork has taken.
_FORK_PATIENCE_SECONDS = 5

#: A child that is forked in the middle of an import would wait for ever for that module.
_lock = RLock()


def import_late(name: str) -> ModuleType:
    with _lock:
        return importlib.import_module(name)


def _release() -> None:
    with contextlib.suppress(RuntimeError):  # the fork lost patience
        _lock.release()


def _renew() -> None:
    global _lock
    _lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(timeout=_FORK_PATIENCE_SECONDS),
        after_in_parent=_release,
        after_in_child=_renew,
    )
