"""A worker's log records, which reach its parent through a pipe, as lines of JSON.

They do not use the link, which nobody reads while the worker is idle.
"""

import contextlib
import json
import logging
import os
import sys
import threading
from typing import Any

from hal._threads import start_daemon

_READ_BYTES = 1 << 16
_DRAIN_SECONDS = 1.0


class _Forwarder(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.exc_info and not record.exc_text:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            written = list(filter(None, map(_destination, _handlers_of(record))))
            data = f"{json.dumps([fields, written], default=str, skipkeys=True)}\n".encode()
            self._write(data)
        except BrokenPipeError:
            pass
        except Exception:
            self.handleError(record)

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]


class _Unseen(list[logging.Handler]):
    """Handlers that `hasHandlers` does not count, so that a module still adds its own."""

    def __bool__(self) -> bool:
        return False


def forward(descriptor: int) -> None:
    """In the worker. The handler is above the root logger, so that `basicConfig` still works."""
    os.set_inheritable(descriptor, False)
    logging.root.parent = logging.Logger("parent")
    logging.root.parent.handlers = _Unseen([_Forwarder(descriptor)])


def adopt_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


class Inlet:
    """In the parent: one worker's pipe, and a thread that hands its records to the handlers."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Once the worker has its own copy of `writer`."""
        self._close_writer()
        self._thread = start_daemon("hal-logs", self._run)

    def close(self) -> None:
        """Once the worker has ended: wait for its last words."""
        self._close_writer()
        if self._thread is None:
            self._close_reader()
        else:
            self._thread.join(_DRAIN_SECONDS)

    def disown(self) -> None:
        self._close_writer()
        self._close_reader()

    def _run(self) -> None:
        pending = bytearray()
        try:
            while data := os.read(self._reader, _READ_BYTES):
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        with contextlib.suppress(Exception):  # a filter's, or a torn line
                            _handle(*json.loads(line))
        finally:
            self._close_reader()

    def _close_writer(self) -> None:
        writer, self.writer = self.writer, -1
        if writer >= 0:
            os.close(writer)

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, -1
        if reader >= 0:
            os.close(reader)


def _handle(fields: dict[str, Any], written: list[str]) -> None:
    """`written` is where the worker's own handlers have put it."""
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.disabled or logger.manager.disable >= record.levelno or not logger.filter(record):
        return
    if not written:
        logger.callHandlers(record)
        return
    for handler in _handlers_of(record):
        if _destination(handler) not in written:
            handler.handle(record)


def _handlers_of(record: logging.LogRecord) -> list[logging.Handler]:
    found: list[logging.Handler] = []
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        found += [each for each in logger.handlers if record.levelno >= each.level]
        logger = logger.parent if logger.propagate else None
    return found


def _destination(handler: logging.Handler) -> str | None:
    stream = getattr(handler, "stream", None)
    is_terminal = stream is not None and stream in (sys.stderr, sys.stdout)
    return "terminal" if is_terminal else getattr(handler, "baseFilename", None)
