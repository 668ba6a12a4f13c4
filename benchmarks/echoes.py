"""The ways to echo arrays through another process.

Each is a context manager that gives a function from a payload to its echo. A payload is an array
or a dict of them. The servers of the floor and of iceoryx2 use the argument in place, which spares
them a copy: unlike a plughal worker, they could not keep it.
"""

import contextlib
import io
import mmap
import multiprocessing
import os
import select
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hal

Echo = Callable[[Any], Any]
_CONTEXT = multiprocessing.get_context("spawn")


class Mirror:
    def echo(self, payload: Any) -> Any:
        return payload

    def sleep(self) -> None:
        time.sleep(3600)


@contextlib.contextmanager
def plughal(payload: Any) -> Iterator[Echo]:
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


class Layout:
    def __init__(self, payload: Any) -> None:
        self.keys = list(payload) if isinstance(payload, dict) else None
        self.specs = []
        self.nbytes = 0
        for array in self.leaves(payload):
            self.specs.append((array.shape, array.dtype, self.nbytes))
            self.nbytes += array.nbytes

    def leaves(self, payload: Any) -> Any:
        return (payload,) if self.keys is None else payload.values()

    def tree(self, leaves: list[np.ndarray]) -> Any:
        return leaves[0] if self.keys is None else dict(zip(self.keys, leaves))

    def views(self, buffer: Any) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, buffer, at) for shape, dtype, at in self.specs]

    def write(self, views: list[np.ndarray], payload: Any) -> None:
        for view, array in zip(views, self.leaves(payload)):
            view[...] = array

    def copy(self, views: list[np.ndarray]) -> Any:
        return self.tree([view.copy() for view in views])


# multiprocessing.Pipe


def _pipe_server(pipe: Any) -> None:
    pipe.send("ready")
    mirror = Mirror()
    while True:
        pipe.send(mirror.echo(pipe.recv()))


@contextlib.contextmanager
def pipe(payload: Any) -> Iterator[Echo]:
    with server(_pipe_server) as connection:

        def echo(payload: Any) -> Any:
            connection.send(payload)
            return connection.recv()

        yield echo


# The floor: fixed shared blocks, one byte in a pipe, a spin before sleeping, and no safety

_FLOOR_BLOCKS = 4


def _blocks(path: str, nbytes: int) -> list[memoryview]:
    with open(path, "r+b") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0))
    return [data[i * nbytes : (i + 1) * nbytes] for i in range(_FLOOR_BLOCKS)]


def _waiter(descriptor: int) -> Callable[[], bytes]:
    os.set_blocking(descriptor, False)
    read = io.FileIO(descriptor, closefd=False).read

    def wait() -> bytes:
        end = time.perf_counter() + 200e-6
        while (signal := read(1)) is None:
            if time.perf_counter() > end:
                select.select([descriptor], [], [])
        return signal

    return wait


def _floor_server(pipe: Any, requests: Any, replies: Any, path: str, layout: Layout) -> None:
    views = [layout.views(block) for block in _blocks(path, layout.nbytes)]
    descriptor, wait, mirror = replies.fileno(), _waiter(requests.fileno()), Mirror()
    pipe.send("ready")
    while block := wait():
        layout.write(views[block[0]], mirror.echo(layout.tree(views[0])))
        os.write(descriptor, block)


@contextlib.contextmanager
def floor(payload: Any) -> Iterator[Echo]:
    layout = Layout(payload)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(_FLOOR_BLOCKS * layout.nbytes)
        blocks = _blocks(file.name, layout.nbytes)
        views = [layout.views(block) for block in blocks]
        leases: dict[int, Callable[[], Any]] = dict.fromkeys(range(1, _FLOOR_BLOCKS), lambda: None)
        requests, replies = _CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False)
        with server(_floor_server, requests[0], replies[1], file.name, layout):
            descriptor, wait = requests[1].fileno(), _waiter(replies[0].fileno())

            def copying(payload: Any) -> Any:
                layout.write(views[0], payload)
                os.write(descriptor, b"\1")
                wait()
                return layout.copy(views[1])

            def leasing(payload: Any) -> Any:
                index = next(index for index, lease in leases.items() if lease() is None)
                layout.write(views[0], payload)
                os.write(descriptor, bytes((index,)))
                wait()
                lease = np.frombuffer(blocks[index], np.uint8)
                leases[index] = weakref.ref(lease)
                return layout.tree(layout.views(lease))

            yield leasing if layout.nbytes > 128 << 10 else copying
