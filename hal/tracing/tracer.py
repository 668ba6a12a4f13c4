"""Beginning a trace, joining another process's, and ending either."""

import atexit
import contextlib
import errno
import functools
import logging
import os
from collections.abc import Callable

from hal._waiting import poll
from hal.config import SWITCHES
from hal.errors import AlreadyExistsError, ConfigError
from hal.plugin import Descriptor
from hal.plugin.dispatch import wrap, wrap_each
from hal.tracing.bundles import Bundles
from hal.tracing.calls import Calls
from hal.tracing.devices import Devices
from hal.tracing.file import Appender, Original
from hal.tracing.tracks import Tracks

_log = logging.getLogger("hal")
#: Holds the value of HAL_TRACE that an ancestor has acted on already.
_BEGUN = "_HAL_TRACE_BEGUN"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
#: For a process that has just taken the file to write its first line.
_JOIN_SECONDS = 1.0

#: This process's part in each trace, by the trace's identity.
_tracers: dict[bytes, "_Tracer"] = {}
_originals: set[Original] = set()


class _Tracer:
    def __init__(self, appender: Appender) -> None:
        self.appender = appender
        self._wrappers = contextlib.ExitStack()
        tracks = Tracks(self._write)
        self.calls = Calls(tracks, appender)
        self._wrappers.enter_context(wrap(self.calls))
        self._wrappers.enter_context(wrap(Bundles(tracks)))
        self._wrappers.enter_context(wrap_each(Devices(tracks).wrapper_for))
        _tracers[appender.identity] = self

    def stop(self) -> None:
        self.appender.descriptor = None
        if _tracers.get(self.appender.identity) is self:
            _tracers.pop(self.appender.identity, None)
        with contextlib.suppress(IndexError):  # another thread has taken the last wrapper off
            self._wrappers.close()

    def _write(self, event: str) -> None:
        # This is how a process that has joined a trace learns that it is over.
        if not self.appender.append(event):
            self.stop()


def begin(path: str) -> Callable[[], None]:
    """Begin a trace, and return the function that ends it."""
    try:
        original = Original(_resolved(path))
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise ValueError(
                f"A trace cannot be written to {path!r}: {error.strerror}. "
                "Name a file in a folder that exists, and that you may write to."
            ) from None
        _log.warning("Nothing is traced, since %s cannot be written: %s", path, error)
        return lambda: None
    _originals.add(original)
    _join(original.appender)
    return functools.partial(_end, original)


def trace_program(path: str) -> None:
    """Trace until the program ends. Processes that inherit the setting add to the same file."""
    if os.environ.get(_BEGUN) == path:
        _join(Appender.at(path))
        return
    if path.lower() in SWITCHES:
        if not SWITCHES[path.lower()]:
            return
        raise ConfigError(f"HAL_TRACE names a file, and {path!r} is none. Set it to out.json, say.")
    try:
        atexit.register(begin(path))
    except ValueError as error:
        raise ConfigError(f"HAL_TRACE is wrong. {error}") from None
    except AlreadyExistsError:
        _join(poll(lambda: Appender.at(_resolved(path)), _JOIN_SECONDS))
    os.environ["HAL_TRACE"] = os.environ[_BEGUN] = _resolved(path)


def join_caller(channel: object, key: int, descriptor: Descriptor) -> None:
    if (tracer := _join(Appender.of(descriptor))) is not None:
        tracer.calls.meet(channel, key)


def _join(appender: Appender | None) -> _Tracer | None:
    return None if appender is None else _tracers.get(appender.identity) or _Tracer(appender)


def _end(original: Original) -> None:
    if (tracer := _tracers.get(original.appender.identity)) is not None:
        tracer.stop()
    if original in _originals:  # as it is not in a forked child
        _originals.remove(original)
        try:
            original.finish()
        except OSError as error:
            _log.warning("A trace is left without its closing bracket: %s", error)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _rejoin_all() -> None:
    """A forked child needs tracks of its own."""
    while _originals:
        _originals.pop().disown()
    for tracer in list(_tracers.values()):
        descriptor = tracer.appender.descriptor
        tracer.stop()
        if descriptor is not None:
            _join(Appender.of(descriptor))


os.register_at_fork(after_in_child=_rejoin_all)
