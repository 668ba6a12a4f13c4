"""From CUDA C to an image and a description of its parameters, through a cache on disk."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import tempfile
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from hal.errors import BackendUnavailableError
from plughal_cuda import api, errors

_log = logging.getLogger("hal.cuda")
_COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_ATTRIBUTES = re.compile(r"\b__\w+__\s*\((?:[^()]|\([^()]*\))*\)")
_KERNELS = re.compile(r"\b__global__\b[\w\s]*?(\w+)\s*\(")
_POSTLUDE = """
#line 1 "HAL_BLOCK"
#ifndef HAL_BLOCK
#define HAL_BLOCK 0
#endif
using hal_block = hal::detail::block<HAL_BLOCK>;
"""
_DIGEST_BYTES = 32


class Compiled(NamedTuple):
    image: bytes
    #: The kernel's mangled name.
    symbol: str
    #: What `HAL_BLOCK` gave, or None.
    block: tuple[int, int, int] | None
    #: A code for each parameter, as prelude.cuh defines it.
    parameters: list[int]


def packaged(name: str) -> str:
    return resources.files("plughal_cuda").joinpath(name).read_text()


def only_kernel(source: str) -> str:
    names = set(_KERNELS.findall(_ATTRIBUTES.sub(" ", _COMMENTS.sub(" ", source))))
    if len(names) != 1:
        found = ", ".join(sorted(names)) or "none that is written out"
        raise ValueError(
            f"The CUDA source must have one __global__ function, and has {found}. "
            "Name one with entry=."
        )
    return str(names.pop())


def compile_kernel(source: str, entry: str, architecture: int) -> Compiled:
    if "\0" in source + entry:
        raise ValueError("The CUDA source has a NUL in it. Give text, not a compiled image.")
    version, supported = api.compiler_version()
    target = max((each for each in supported if each <= architecture), default=None)
    if target is None:
        raise BackendUnavailableError(
            f"NVRTC {version[0]} does not compile for this GPU, sm_{architecture}. {errors.INSTALL}"
        )
    as_ptx = target != architecture  # the driver then finishes the job
    options = [
        f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{target}",
        "--std=c++17",
        "--no-source-include",  # or the working directory would decide what a header is
        *(f"--include-path={folder}" for folder in _header_folders()),
    ]
    source = source.removeprefix("\ufeff")
    text = f'{packaged("prelude.cuh")}#line 1 "kernel.cu"\n{source}\n{_POSTLUDE}'
    parameters = f"decltype(hal::detail::parameters(&{entry}))"
    expressions = [f"&{entry}", f"&hal::detail::described<hal_block, {parameters}>"]
    key = hashlib.sha256(repr((version, options, text, expressions)).encode()).hexdigest()
    if (content := _recall(key)) is None:
        image, names = api.compile_program(text, options, expressions, as_ptx)
        _keep(key, content := b"\n".join([*map(str.encode, names), image]))
    symbol, description, image = content.split(b"\n", 2)
    # In a mangled name, a long long is Lx, n for a minus, its digits and E.
    numbers = [int(n.replace(b"n", b"-")) for n in re.findall(rb"Lx(n?\d+)E", description)]
    x, y, z, *codes = numbers
    return Compiled(image, symbol.decode(), None if (x, y, z) == (0, 1, 1) else (x, y, z), codes)


@functools.cache
def _header_folders() -> list[str]:
    """Where cuda_fp16.h, <cuda/std/...> and the like are, as far as they are installed."""
    from cuda import pathfinder  # CuPy finds NVRTC with it

    return [
        found
        for name in ("cudart", "cccl")
        if (found := pathfinder.find_nvidia_header_directory(name))
    ]


def _cache_folder() -> Path:
    if named := os.environ.get("HAL_CUDA_CACHE", "").strip():
        return Path(os.path.expanduser(named))
    home = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")
    return Path(home, "plughal", "cuda")


def _recall(key: str) -> bytes | None:
    """A driver may crash on a damaged image, so each file starts with its content's hash."""
    with contextlib.suppress(OSError):
        stored = (_cache_folder() / key).read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return content
    return None


def _keep(key: str, content: bytes) -> None:
    folder = _cache_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(folder / key)
    except OSError as error:
        _log.info("Not caching a kernel: %s. Set HAL_CUDA_CACHE to another folder.", error)
