"""Echoes through another process, by plughal and by a pipe, and what all the ways have in common.

A way is a context manager that gives a function from a payload to its echo.
"""

import contextlib
import functools
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import hal
from benchmarks.timing import Contender, check_same

Echo = Callable[[Any], Any]
PIPE = "multiprocessing.Pipe"
_CONTEXT = multiprocessing.get_context("spawn")


class Mirror:
    def echo(self, payload: Any) -> Any:
        return payload

    def echo_keywords(self, ids: Any, *, mask: Any, options: Any) -> Any:
        return ids, mask, options

    def sleep(self) -> None:
        time.sleep(3600)


def contender(name: str, echo: Echo, payload: Any, other: Any) -> Contender:
    """`other` is like `payload`, with other values."""

    def finish(result: Any) -> None:
        check_same(echo(other), other)
        check_same(result, payload)  # and it has outlived the next call

    return Contender(name, lambda: echo(payload), finish)


@contextlib.contextmanager
def plughal() -> Iterator[Echo]:
    with hal.spawn(Mirror) as worker:
        yield worker.proxy.echo


@contextlib.contextmanager
def server(main: Callable[..., None], *args: Any) -> Iterator[Any]:
    """Run `main(pipe, *args)` in a process, and give the other end of the pipe once it is ready."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=main, args=(theirs, *args), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.terminate()
        process.join()
        ours.close()


def _pipe_server(pipe: Any) -> None:
    pipe.send("ready")
    mirror = Mirror()
    while True:
        pipe.send(mirror.echo(pipe.recv()))


def _pickle_5_server(pipe: Any) -> None:
    pipe.send("ready")
    mirror = Mirror()
    while True:
        pipe.send_bytes(pickle.dumps(mirror.echo(pickle.loads(pipe.recv_bytes())), 5))


@contextlib.contextmanager
def pipes() -> Iterator[dict[str, Echo]]:
    """A pipe as it is usually used, and one with `pickle` itself at protocol 5, often faster."""
    with server(_pipe_server) as usual, server(_pickle_5_server) as tuned:

        def by_send(payload: Any) -> Any:
            usual.send(payload)
            return usual.recv()

        def by_pickle_5(payload: Any) -> Any:
            tuned.send_bytes(pickle.dumps(payload, 5))
            return pickle.loads(tuned.recv_bytes())

        yield {PIPE: by_send, f"{PIPE}, pickle 5": by_pickle_5}


@contextlib.contextmanager
def pipe_contenders(payload: Any) -> Iterator[list[Contender]]:
    """What was unpickled cannot be overwritten, so they are spared a slow second call."""
    check = functools.partial(check_same, expected=payload)
    with pipes() as ways:
        yield [Contender(name, functools.partial(ways[name], payload), check) for name in ways]
