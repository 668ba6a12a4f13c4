"""Builds the compiled core if it can. Without it, the package installs and runs all the same.

It needs setuptools, Cython and a C compiler, and neither NumPy nor a network.
"""

import contextlib
import os
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SHM = Path("plugins/shm/plughal_shm")
NATIVE = Path("hal/_native")
#: Ordinary modules that are compiled too, with the types in their .pxd files.
TYPED = sorted(p.with_suffix(".py") for p in Path("hal").rglob("*.pxd") if p.parent != NATIVE)
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    # They read fields with no lock, such as a storage's block or a call's slot, while other threads
    # set them. Python makes that safe. With a cdef attribute and no GIL, it is a use after free.
    TYPED = []
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "binding": False,
    "freethreading_compatible": True,
}


class OptionalBuild(build_ext):
    """All of the extensions, or none."""

    def run(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        try:
            super().run()
        except Exception as error:
            self.warn(f"plughal's compiled core is left out, so it will be slower: {error}")
            for extension in self.extensions:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.get_ext_fullpath(extension.name))
            self.extensions = []

    def build_extensions(self) -> None:
        from Cython.Build import cythonize

        # Translating takes half a minute, which a machine with no compiler is spared.
        self.mkpath(self.build_temp)
        (probe := Path(self.build_temp, "probe.c")).write_text("#include <Python.h>\n")
        self.compiler.compile([str(probe)], output_dir=self.build_temp)
        for extension in self.extensions:
            # Cython must know a typed module by its own name, and not by where it is kept.
            (source,) = extension.sources
            name = ".".join(Path(source.removeprefix(f"{SHM.parent}/")).with_suffix("").parts)
            (translated,) = cythonize(
                Extension(name, [source]),
                build_dir=self.build_temp,
                compiler_directives=DIRECTIVES,
                quiet=True,
            )
            extension.sources = translated.sources
        super().build_extensions()


def extension(name: str, source: Path, *macros: tuple[str, str], depends=()) -> Extension:
    return Extension(
        name,
        [str(source)],
        define_macros=list(macros),
        depends=list(map(str, depends)),
        extra_compile_args=[
            "-g0",
            "-fno-plt",
            *([] if "-O" in os.getenv("CFLAGS", "") else ["-O3"]),
        ],
    )


def extensions() -> list[Extension]:
    ring, types = SHM / "_ring.pyx", [path.with_suffix(".pxd") for path in TYPED]
    sources = [*NATIVE.glob("*.p[xy][dix]"), *TYPED, *types, ring]
    checksums = " ".join(f"{path}:{zlib.crc32(path.read_bytes())}" for path in sorted(sources))
    core = NATIVE / "core.pyx"
    return [
        extension("hal._native.core", core, ("HAL_SOURCES", f'"{checksums}"'), depends=sources),
        extension("plughal_shm._ring", ring),
        *(extension(f"hal._native.{path.stem}", path) for path in TYPED),
    ]


setup(
    packages=["hal", *(f"hal.{name}" for name in find_packages("hal")), "plughal_shm"],
    ext_modules=extensions(),
    cmdclass={"build_ext": OptionalBuild},
    options={"build": {"build_base": os.getenv("PLUGHAL_BUILD_DIR", "build")}},  # for tox
)
