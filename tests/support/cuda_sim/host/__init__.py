"""CUDA C, compiled for the host by g++ and loaded into this process."""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

from hal.plugin import KernelCache, Source

_HERE = Path(__file__).parent
_OPTIONS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fcf-protection=none", "-U_FORTIFY_SOURCE"]
#: A GPU wraps integers, and faults on a misaligned access.
_KERNEL_OPTIONS = [
    *("-Og", "-w", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing", "-fwrapv"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-Wno-narrowing"),
]
#: What C++ has no macro for: dynamic shared memory, a second `static`, and inline PTX.
_REWRITES = {
    r"\bextern\s+__shared__\s+(?:__align__\(\w+\))?([^;]*?)(\w+)\s*\[\s*\]\s*;": (
        r"\1* const \2 = (\1*)sim::dynamic_shared;"
    ),
    r"\bstatic\s+(?=(__device__\s+)?__shared__)": "",
    r"\basm\s*(volatile\s*)?\(": "SIM_PTX(",
}

IS_SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")


class _Entry(ctypes.Structure):
    _fields_ = (("call", ctypes.c_void_p), ("sizes", ctypes.POINTER(ctypes.c_int)))


class HostKernel:
    def __init__(self, library):
        entry = _Entry.in_dll(library, "sim_entry")
        sizes = list(itertools.takewhile(bool, map(entry.sizes.__getitem__, itertools.count())))
        self.address = entry.call
        self.parameter_sizes = list(map(abs, sizes))
        #: The positions of its pointers and spans.
        self.pointers = [position for position, size in enumerate(sizes) if size < 0]


@functools.cache
def runner():
    """It keeps the GIL, so that only one launch runs at a time."""
    source = Source(text=(_HERE / "runner.cpp").read_text(), name="runner.cpp")
    return _load(_compile(source, ["-O2"]), ctypes.RTLD_GLOBAL).sim_run


@functools.cache
def kernel(source, expression):
    """`expression` is the kernel's address. Raises ValueError if g++ refuses the source."""
    text = source.text
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    text += f"""
        extern "C" __attribute__((visibility("default")))
        const sim::Entry sim_entry = sim::entry<{expression}>({expression});"""
    options = [*_KERNEL_OPTIONS, "-include", str(_HERE / "device.h")]
    options += ["-g1", "-fsanitize=address"] * IS_SANITIZED
    runner()
    code = _compile(Source(text=text, name=source.name, include=source.include), options)
    return HostKernel(_load(code, ctypes.RTLD_LOCAL))


def _compile(source, options):
    from plughal_cuda.compiler import header_folders

    folders = *source.include, _HERE, *header_folders()
    command = ["g++", *_OPTIONS, *options, *(f"-I{folder}" for folder in folders)]

    def make():
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "source.cpp").write_text(source.text)
            # A sanitizer would only slow the compiler.
            arguments = ["env", "-u", "LD_PRELOAD", *command, "source.cpp", "-o", "out.so"]
            result = subprocess.run(arguments, cwd=scratch, capture_output=True, text=True)
            if result.returncode:
                raise ValueError(result.stderr)
            return Path(scratch, "out.so").read_bytes()

    headers = [path.read_text() for path in sorted(_HERE.glob("*.h"))]
    return KernelCache("cuda-sim").get((command, headers), make, source)


def _load(code, mode):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.PyDLL(file.name, mode)
