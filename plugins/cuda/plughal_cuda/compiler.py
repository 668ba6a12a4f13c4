"""From CUDA C to an image and a description of its parameters, through a cache on disk."""

import functools
import os
import re
from importlib import resources
from typing import NamedTuple

from hal.errors import BackendUnavailableError
from hal.plugin import KernelCache, Source
from plughal_cuda import api, errors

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


class Compiled(NamedTuple):
    image: bytes
    #: The kernel's mangled name.
    symbol: str
    #: What `HAL_BLOCK` gave, or None.
    block: tuple[int, int, int] | None
    #: A code for each parameter, as prelude.cuh defines it.
    parameters: list[int]
    #: Each parameter's name, or None where the source does not spell it out.
    names: list[str | None]


def packaged(name: str) -> str:
    return resources.files("plughal_cuda").joinpath(name).read_text()


def _bare(source: str) -> str:
    return _ATTRIBUTES.sub(" ", _COMMENTS.sub(" ", source))


def only_kernel(source: str) -> str:
    names = set(_KERNELS.findall(_bare(source)))
    if len(names) != 1:
        found = ", ".join(sorted(names)) or "none that is written out"
        raise ValueError(
            f"The CUDA source must have one __global__ function, and has {found}. "
            "Name one with entry=."
        )
    return str(names.pop())


def _parameter_names(source: str, entry: str, count: int) -> list[str | None]:
    """The compiler reports only their types."""
    name = re.escape(entry.partition("<")[0].rpartition("::")[2].strip())
    for listed in re.findall(
        rf"\b__global__\b[\w\s]*?\b{name}\s*\(([^(){{}};#]*)\)\s*{{", _bare(source)
    ):
        while (simpler := re.sub(r"<[^<>]*>|\[[^\]]*\]|=[^,<]*", " ", listed)) != listed:
            listed = simpler
        if len(parts := listed.split(",")) == count:
            found = [re.search(r"\w[\s*&]+(\w+)\s*$", part) for part in parts]
            return [each and each[1] for each in found]
    return [None] * count


def compile_kernel(source: Source, entry: str, architecture: int) -> Compiled:
    if "\0" in entry:
        raise ValueError("The entry point's name has a NUL in it.")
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
        *(f"--include-path={folder}" for folder in (*source.include, *header_folders())),
    ]
    macros = "".join(f"#define {name} {value}\n" for name, value in source.macros)
    file = source.name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ")
    text = f'{packaged("prelude.cuh")}{macros}#line 1 "{file}"\n{source.text}\n{_POSTLUDE}'
    parameters = f"decltype(hal::detail::parameters(&{entry}))"
    expressions = [f"&{entry}", f"&hal::detail::described<hal_block, {parameters}>"]

    def make() -> bytes:
        image, names = api.compile_program(text, options, expressions, as_ptx)
        return b"\n".join([*map(str.encode, names), image])

    cache = KernelCache("cuda", os.environ.get("HAL_CUDA_CACHE", "").strip() or None)
    headers = list(map(KernelCache.identity_of, header_folders()))  # which pip may replace
    content = cache.get((version, headers, options, text, expressions), make, source)
    symbol, description, image = content.split(b"\n", 2)
    # In a mangled name, a long long is Lx, n for a minus, its digits and E.
    numbers = [int(n.replace(b"n", b"-")) for n in re.findall(rb"Lx(n?\d+)E", description)]
    x, y, z, *codes = numbers
    block = None if (x, y, z) == (0, 1, 1) else (x, y, z)
    names = _parameter_names(source.text, entry, len(codes))
    return Compiled(image, symbol.decode(), block, codes, names)


@functools.cache
def header_folders() -> list[str]:
    """Where cuda_fp16.h, <cuda/std/...> and the like are, as far as they are installed."""
    from cuda import pathfinder  # CuPy finds NVRTC with it

    find = pathfinder.find_nvidia_header_directory
    folders = [find("cudart"), find("cccl")]
    if folders[0] and not os.path.isdir(os.path.join(folders[0], "crt")):
        folders.append(find("nvcc"))  # CUDA 12's wheels keep that folder apart
    return [folder for folder in folders if folder]
