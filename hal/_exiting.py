"""What is done as the interpreter exits, in an order that does not depend on the imports'."""

import atexit
import enum
from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[[], None])


class Stage(enum.IntEnum):
    EXECUTORS = enum.auto()
    #: Before the devices, since a device's work may be waiting for a tensor that is lent.
    CALLS = enum.auto()
    DEVICES = enum.auto()
    FUTURES = enum.auto()
    ISOLATED_PROCESSES = enum.auto()


_functions: dict[Stage, Callable[[], None]] = {}


def at_exit(stage: Stage) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _functions[stage] = function
        return function

    return register


@atexit.register
def _run_stages() -> None:
    for stage in sorted(_functions):
        _functions[stage]()
