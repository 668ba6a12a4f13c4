"""An object with generators, coroutines and batched methods, and every way to serve it."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np

import hal
from support.processes import background_python, wait_until
from support.service import Service


class Model(Service):
    """It reports through files in a folder, so that a stuck or dead process can be watched too."""

    def __init__(self, folder=None):
        super().__init__()
        if folder is not None and Path(folder, "broken").exists():
            raise RuntimeError("the weights are missing")
        self.made, self.ended, self.batches = 0, 0, []
        self.crowd = asyncio.Event(), []

    def count(self, stop=None, size=None):
        try:
            for number in itertools.islice(itertools.count(), stop):
                self.made += 1
                yield number if size is None else np.full(size, number)
        finally:
            self.ended += 1

    async def acount(self, stop=None, size=None):
        with contextlib.closing(self.count(stop, size)) as items:
            for item in items:
                yield item

    def recite(self, folder, lines):
        """Each line is an expression for the next item."""
        try:
            for line in lines:
                yield eval(line, {**globals(), "self": self, "folder": folder})
        finally:
            Path(folder, "finally").touch()

    async def arecite(self, folder, lines):
        try:
            for line in lines:
                item = eval(line, {**globals(), "self": self, "folder": folder})
                yield await item if asyncio.iscoroutine(item) else item
        finally:
            Path(folder, "finally").touch()

    def tidy(self, folder):
        try:
            yield from itertools.count()
        finally:
            time.sleep(0.3)
            Path(folder, "finally").touch()

    async def atidy(self, folder):
        try:
            while True:
                yield
        finally:
            await asyncio.sleep(0.3)
            Path(folder, "finally").touch()

    def doubles(self, tensor, times):
        for _ in range(times):
            tensor.write(tensor.numpy() * 2)
            yield tensor

    def returns(self):
        yield 1
        return "done"

    async def count_later(self, stop):
        return self.count(stop)

    def until_cancelled(self, folder):
        Path(folder, "started").touch()
        while not hal.cancelled():
            time.sleep(0.002)
        Path(folder, "cancelled").touch()
        return "stopped"

    async def auntil_cancelled(self, folder):
        Path(folder, "started").touch()
        while not hal.cancelled():
            await asyncio.sleep(0.002)
        Path(folder, "cancelled").touch()

    async def forever(self, folder):
        Path(folder, "started").touch()
        try:
            await asyncio.Event().wait()
        finally:
            Path(folder, "finally").touch()

    async def aevaluate(self, expression):
        await asyncio.sleep(0)
        return eval(expression)

    async def meet(self, size):
        """Returns once so many calls are in it together."""
        is_full, members = self.crowd
        members.append(place := len(members))
        if len(members) == size:
            is_full.set()
        await is_full.wait()
        return place

    @hal.batched(max_size=4, wait=600)
    def by_four(self, values, scale=1, *, offset=0):
        self.batches.append(values)
        return np.array(values) * scale + offset

    @hal.batched(max_size=100, wait=600)
    def by_hundred(self, values):
        return [len(values)] * len(values)

    @hal.batched(max_size=1000, wait=0.001)
    def soon(self, values):
        self.batches.append(len(values))
        return values

    @hal.batched(max_size=2, wait=600)
    def by_two(self, lines):
        return eval(lines[0], {**globals(), "self": self, "lines": lines})

    @hal.batched(max_size=2, wait=600)
    async def aby_two(self, values):
        await asyncio.sleep(0)
        return values[::-1]

    @hal.batched(max_size=2, wait=600)
    async def nap_together(self, seconds):
        await asyncio.sleep(max(seconds))
        return seconds

    @hal.batched(max_size=1000, wait=600)
    def never_full(self, values):
        return values

    def hog(self, folder):
        """Keeps the interpreter's lock, so that no other thread can answer for it."""
        Path(folder, "started").touch()
        ctypes.PyDLL(None).sleep(600)

    def die(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def served(options="", **connecting):
    """A server in another process, and a client of it. It is killed afterwards."""
    target = "Model" if "replicas" in options else "Model()"
    code = f"from support.models import Model; hal.serve({target}, 'model', {options})"
    with background_python(code) as process:
        client = hal.connect("model", timeout=60, **connecting)
        try:
            yield process, client
        finally:
            client.close(0)


@contextlib.contextmanager
def endpoint_of(way, **options):
    """ "local" and "threads" are servers in this process, and "fleet" is one with replicas."""
    with contextlib.ExitStack() as stack:
        if way in ("worker", "replicas"):
            endpoint = hal.spawn(Model, replicas=2 if way == "replicas" else None, **options)
        elif way in ("local", "threads"):
            threads = 3 if way == "threads" else 1
            stack.enter_context(hal.Server(Model(), "model", threads=threads, **options).start())
            endpoint = hal.connect("model")
        else:
            options = {"replicas": 2, **options} if way == "fleet" else options
            text = ", ".join(f"{key}={value!r}" for key, value in options.items())
            endpoint = stack.enter_context(served(text))[1]
        stack.callback(endpoint.close, 0)
        yield endpoint


def started(endpoint, method, folder, *args):
    """Submit a call that takes a folder, and return its future once it has begun."""
    folder.mkdir(exist_ok=True)
    future = endpoint.submit(method, str(folder), *args)
    wait_until((folder / "started").exists)
    return future
