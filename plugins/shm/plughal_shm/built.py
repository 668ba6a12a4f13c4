"""Slang kernels: C++ that the system's compiler builds, and that runs on all of the cores."""

import ctypes
import functools
import math
import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from hal.errors import BackendUnavailableError
from hal.plugin import Binding, Interface, KernelCache
from plughal_shm import cores, system

_OPTIONS = (
    *("-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-rtti"),
    *("-fsanitize=integer-divide-by-zero,signed-integer-overflow", "-nodefaultlibs"),
    *("-Wl,-Bsymbolic", "-x", "c++", "-", "-lm", "-lc", "-lgcc"),
)
#: Waking another thread is worth it for this much work.
_SHARE_SECONDS = 50e-6
_STEPS_A_THREAD = 16
_FAULTS = {
    1: (IndexError, "{} used index {:,} of a buffer or an array of {:,} elements"),
    2: (IndexError, "{} used offset {:,} of a buffer of {:,} bytes"),
    3: (ZeroDivisionError, "{} divided an integer by zero"),
    4: (OverflowError, "{} divided the least integer by -1"),
}


class _Progress(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("next", "fault", "index", "count")]


class Built:
    def __init__(self, code: str, interface: Interface) -> None:
        self._name, self._workgroup = interface.entry, interface.workgroup
        self._pack = interface.scalars.pack
        self._pack_tensors = struct.Struct(f"={2 * len(interface.buffers)}Q").pack
        self._run = _load(_build(code))
        #: What a workgroup took last time, on one core.
        self._seconds = math.inf

    def pack(self, bindings: Sequence[Binding], scalars: Sequence[Any]) -> bytes:
        pairs = [n for each in bindings for n in ((each[0].address or 0) + each[1], each[2])]
        return self._pack_tensors(*pairs) + self._pack(*scalars)

    def run(self, size: tuple[int, int, int] | Binding, given: bytes, keeps: object) -> None:
        if isinstance(size, Binding):
            groups = np.ndarray(3, np.uint32, size.memory.view, size.offset).tolist()
        else:
            groups = [-(-total // each) for total, each in zip(size, self._workgroup)]
        if not (total := math.prod(groups)):
            return
        threads = int(min(cores.count(), total, 1 + total * self._seconds / _SHARE_SECONDS))
        step, progress = -(-total // (threads * _STEPS_A_THREAD)), _Progress()
        counts = struct.pack("=3I", *groups)
        work = functools.partial(self._run, given, counts, step, ctypes.byref(progress))
        start = time.perf_counter()
        cores.together(work, threads)
        self._seconds = (time.perf_counter() - start) * threads / total
        if progress.fault:
            error, message = _FAULTS[progress.fault]
            raise error(message.format(self._name, progress.index, progress.count))


def _build(code: str) -> bytes:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (compiler := shutil.which(command[0])) is None:
        raise BackendUnavailableError(
            f"A Slang kernel on shm needs a C++ compiler, and {command[0]} is not on the PATH. "
            "Install g++ or clang, name one in CXX, or give a python= form beside it."
        )
    before, after = (
        resources.files("plughal_shm").joinpath(name).read_text()
        for name in ("before.hpp", "after.hpp")
    )
    command, text = [compiler, *command[1:], *_OPTIONS], before + code + after

    def make() -> bytes:
        with tempfile.TemporaryDirectory(prefix="plughal-") as folder:
            library = Path(folder, "kernel.so")
            result = subprocess.run(
                [*command, "-o", library], input=text.encode(), capture_output=True
            )
            if result.returncode:
                raise BackendUnavailableError(
                    f"{compiler} did not build the C++ that Slang made:\n"
                    f"{os.fsdecode(result.stderr).strip()}\n"
                    "Name another compiler in CXX, or give a python= form beside the kernel."
                )
            return library.read_bytes()

    return KernelCache("cpp").get((KernelCache.identity_of(compiler), command, _cpu(), text), make)


@functools.cache
def _cpu() -> list[str]:
    """What -march=native depends on. Machines may share a cache."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return re.findall(r"^(?:flags|Features|model name|CPU part).*", first, re.M)


@functools.cache
def _load(library: bytes) -> Any:
    """From memory, since a temporary folder may forbid running its files. It stays loaded."""
    with system.memfd(b"hal-kernel") as descriptor:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(library)
        # The loader would take a name that it has seen for the library that had it.
        with tempfile.TemporaryDirectory(prefix="plughal-") as folder:
            os.symlink(f"/proc/self/fd/{descriptor}", path := os.path.join(folder, "kernel.so"))
            run = ctypes.CDLL(path).hal_run
    run.restype = None
    run.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_void_p
    return run
