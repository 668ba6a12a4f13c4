"""The floor for an echo of an array, or a dict of equal ones: floor.c, built when it is needed."""

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.echoes import server
from benchmarks.timing import Racer, check_equal

NAME = "floor: C alone, the same copies"
#: As in plughal, a leaf of this size is read in place, and a thread copies at least so much.
_IN_PLACE_BYTES, _THREAD_BYTES, _MOST_THREADS = 128 << 10, 2 << 20, 4


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("bells", "request", "reply", "own")),
        *((name, ctypes.c_size_t) for name in ("leaves", "leaf_bytes", "threads")),
    )

    def __init__(self, path: str, leaves: int, leaf_bytes: int) -> None:
        self.memory = np.memmap(path, np.uint8)
        request, self.received = self.memory[mmap.PAGESIZE :].reshape(2, leaves, leaf_bytes)
        self.bells, self.request = self.memory.ctypes.data, request.ctypes.data
        self.reply = self.received.ctypes.data
        if leaf_bytes < _IN_PLACE_BYTES:
            self.received = np.zeros((leaves, leaf_bytes), np.uint8)
            self.own = self.received.ctypes.data
        self.leaves, self.leaf_bytes = leaves, leaf_bytes
        self.threads = min(leaf_bytes // _THREAD_BYTES, _MOST_THREADS, len(os.sched_getaffinity(0)))


class _Caller:
    name = NAME

    def __init__(self, library: str, side: _Side, payload: np.ndarray, other: np.ndarray) -> None:
        self._echo = ctypes.CDLL(library).echo
        self._echo.argtypes = ctypes.POINTER(_Side), ctypes.c_void_p, ctypes.c_size_t
        self._echo.restype = ctypes.c_double
        self._side, self._payload, self._other = side, payload, other

    def turn(self, repeats: int) -> float:
        seconds = self._checked(self._payload, repeats)
        self._checked(self._other, 1)  # so that the next turn cannot pass on what this one left
        return seconds / repeats

    def _checked(self, payload: np.ndarray, repeats: int) -> float:
        seconds = self._echo(self._side, payload.ctypes.data, repeats)
        check_equal(self._side.received, payload)
        return seconds


def _build(folder: str) -> str:
    library, source = f"{folder}/floor.so", Path(__file__).with_suffix(".c")
    command = ["cc", "-O2", "-shared", "-fPIC", "-pthread", "-o", library, source]
    subprocess.run(command, check=True, capture_output=True, text=True)
    return library


@functools.cache
def why_missing() -> str | None:
    if shutil.which("cc") is None:
        return "it needs a C compiler, and there is no `cc`."
    with tempfile.TemporaryDirectory() as folder:
        try:
            _build(folder)
        except subprocess.CalledProcessError as error:
            return f"`cc` could not build it. {error.stderr.strip()}"
    return None


def _rows(payload: Any) -> np.ndarray:
    leaves = list(payload.values()) if isinstance(payload, dict) else [payload]
    return np.stack(leaves).view(np.uint8)


def _serve(pipe: Any, library: str, path: str, leaves: int, leaf_bytes: int) -> None:
    serve, side = ctypes.CDLL(library).serve, _Side(path, leaves, leaf_bytes)
    pipe.send("ready")
    serve(ctypes.byref(side))


@contextlib.contextmanager
def contender(payload: Any, other: Any) -> Iterator[Racer]:
    rows = _rows(payload)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as file,
    ):
        library = _build(folder)
        os.posix_fallocate(file.fileno(), 0, mmap.PAGESIZE + 2 * rows.nbytes)
        with server(_serve, library, file.name, *rows.shape):
            yield _Caller(library, _Side(file.name, *rows.shape), rows, _rows(other))
