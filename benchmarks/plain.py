"""plughal's echo with HAL_COMPILED=0 on both sides.

A process uses all of the compiled core or none, so the caller is a helper process, which takes a
turn when it is asked to.
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import hal
from benchmarks import echoes
from benchmarks.timing import Racer

NAME = "plughal, HAL_COMPILED=0"


class _Helper:
    name = NAME

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def turn(self, repeats: int) -> float:
        self._pipe.send(repeats)
        return self._pipe.recv()


def _take_turns(pipe: Any, payload: Any, other: Any) -> None:
    if hal.compiled:
        raise AssertionError("the helper has the compiled core")
    with echoes.plughal() as echo:
        caller = echoes.contender(NAME, echo, payload, other)
        gc.freeze()
        pipe.send("ready")
        while True:
            pipe.send(caller.turn(pipe.recv()))


@contextlib.contextmanager
def contender(payload: Any, other: Any) -> Iterator[Racer]:
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, HAL_COMPILED="0"):
            pipe = stack.enter_context(echoes.server(_take_turns, payload, other))
        yield _Helper(pipe)
