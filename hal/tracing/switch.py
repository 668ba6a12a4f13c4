"""The three ways in which tracing starts. None loads the tracer until it is used."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal import _notices

if TYPE_CHECKING:
    from hal.plugin import Descriptor


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of the block to `path`, which https://ui.perfetto.dev opens.

    It shows the commands, waits, bundles and calls of this process, of its forks, and of the
    workers and servers that it calls. Raises ValueError if the file cannot be written, and
    AlreadyExistsError if another trace is being written to it.
    """
    from hal.tracing.tracer import begin

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace takes the path of a file, such as 'out.json', not {path!r}.")
    end = begin(os.fsdecode(path))
    try:
        yield
    finally:
        end()


def stand_by() -> None:
    """Act on HAL_TRACE now, and on a caller's trace when word of one comes."""
    _notices.listeners.append(_join_caller)
    if path := os.environ.get("HAL_TRACE", "").strip():
        from hal.tracing.tracer import trace_program

        trace_program(path)


def _join_caller(channel: object, key: int, descriptor: "Descriptor") -> None:
    from hal.tracing.tracer import join_caller

    join_caller(channel, key, descriptor)
