"""One process's side in the tests of channels and the store."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.errors import ClosedError, HalError
from hal.plugin import Bytes, Descriptor, Export
from hal.plugin.discovery import Host, hooks_as_host

#: For what is sure to happen, so that a faulty backend fails a test instead of hanging it.
PATIENCE_SECONDS = 30.0


class Party:
    """Calls the hooks, and keeps their handles until the test ends.

    As a worker it cannot return handles, so some of its methods act on the latest that it made.
    """

    def begin(self, host: tuple[str, ...], environment: dict[str, str] | None) -> None:
        if environment is not None:
            os.environ.clear()
            os.environ.update(environment)
        self.hooks = hooks_as_host(Host(*host))
        self._endpoints: list[Any] = []
        self._drafts: list[Any] = []
        self._arrays: list[Bytes] = []
        self._names: set[str] = set()

    def end(self) -> None:
        while self._endpoints:
            self.hang_up(self._endpoints[-1])
        self._arrays.clear()
        self.release_all()
        for name in self._names:
            self.hooks.hal_unlink(name)

    def pid(self) -> int:
        return os.getpid()

    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def fork(self, runs_handlers: bool) -> int:
        """Leave a child that sleeps until it is killed. A C library's fork runs no handlers."""
        libc = ctypes.PyDLL(None)
        reader, writer = os.pipe()
        child: int = os.fork() if runs_handlers else libc.fork()
        if child == 0:
            os.write(writer, b"!")
            libc.sleep(int(4 * PATIENCE_SECONDS))
            libc["_exit"](0)
        os.read(reader, 1)  # its handlers have run
        os.close(reader)
        os.close(writer)
        return child

    def attempt(self, method: str, *arguments: Any) -> str | None:
        """Return the name of the error that a method raises, which a call would hide in another."""
        try:
            getattr(self, method)(*arguments)
        except HalError as error:
            return type(error).__name__
        return None

    # Channels

    def listen(self, name: str | None = None) -> tuple[Any, str]:
        listener, address = self.hooks.hal_listen(name)
        self._endpoints.append(listener)
        return listener, address

    def hold_name(self, name: str) -> str:
        return self.listen(name)[1]

    def locate(self, name: str) -> tuple[str, int] | None:
        return self.hooks.hal_locate(name)

    def accept(self, listener: Any, pid: int | None, timeout: float) -> Any:
        if (channel := self.hooks.hal_accept(listener, pid, timeout)) is not None:
            self._endpoints.append(channel)
        return channel

    def connect(self, address: str) -> None:
        self._endpoints.append(self.hooks.hal_connect(address))

    def hang_up(self, endpoint: Any = None) -> None:
        endpoint = self._endpoints[-1] if endpoint is None else endpoint
        self._endpoints = [each for each in self._endpoints if each is not endpoint]
        self.hooks.hal_hang_up(endpoint)

    def send(self, *messages: bytes) -> None:
        for message in messages:
            self.hooks.hal_send(self._endpoints[-1], message, ())

    def receive(self, count: int = 1) -> list[tuple[bytes, list[int]] | None]:
        """Return messages, each with its descriptors' inodes. None stands for ClosedError."""
        return [self._receive() for _ in range(count)]

    def echo(self, count: int) -> None:
        """Send messages back as they come, with their descriptors."""
        for _ in range(count):
            self.hooks.hal_send(self._endpoints[-1], *self._next())

    def _receive(self) -> tuple[bytes, list[int]] | None:
        with contextlib.suppress(ClosedError):
            data, descriptors = self._next()
            return bytes(data), [os.fstat(each.fileno()).st_ino for each in descriptors]
        return None

    def _next(self) -> tuple[bytes, Sequence[Descriptor]]:
        if (record := self.hooks.hal_recv(self._endpoints[-1], PATIENCE_SECONDS)) is None:
            raise HalError("No message came.")
        return record

    # The store

    def create(self, name: str, data: bytes, replace: bool = False) -> Any:
        self._names.add(name)
        self._drafts.append(draft := self.hooks.hal_create(name, len(data), replace))
        self.hooks.hal_write(draft, 0, [np.frombuffer(data, np.uint8)])
        return draft

    def draft(self, name: str, data: bytes) -> None:
        self.create(name, data)

    def publish(self, name: str, data: bytes, replace: bool = False, persist: bool = False) -> None:
        self.hooks.hal_commit(self.create(name, data, replace), persist)

    def release_all(self) -> None:
        while self._drafts:
            self.hooks.hal_release(self._drafts.pop())

    def read(self, name: str) -> bytes | None:
        """Return a bundle's bytes, and do not stay its reader."""
        array = self.hooks.hal_attach(name, False)
        return None if array is None else array.tobytes()

    def attach(self, name: str) -> None:
        """Become a reader, through a view alone."""
        array = self.hooks.hal_attach(name, False)
        assert array is not None
        self._arrays.append(array[:])

    def follow(self) -> None:
        """Become a reader from the next message, which has what `hal_refer` gave."""
        token, descriptors = self._next()
        self._arrays.append(self.hooks.hal_follow(Export(token, *descriptors)))

    def attached(self) -> list[bytes]:
        return [array.tobytes() for array in self._arrays]

    def detach(self) -> None:
        self._arrays.clear()
