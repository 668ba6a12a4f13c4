"""Khronos's compiler and validator, where they are installed."""

import functools
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from hal.errors import BackendUnavailableError
from hal.plugin import KernelCache, Source

_COMMENT = r"//[^\n]*|/\*.*?\*/"
#: A shader up to the end of its #version line. Only comments can come before that.
_VERSION = re.compile(rf"(?:\s|{_COMMENT})*+#[ \t]*version\b(?:{_COMMENT}|[^\n])*+", re.S)


def find_compiler() -> str | None:
    return shutil.which("glslang") or shutil.which("glslangValidator")


def compile_glsl(source: Source) -> bytes:
    if (compiler := find_compiler()) is None:
        raise BackendUnavailableError(
            "A GLSL kernel needs glslang on the PATH. Install it (glslang-tools on Debian and "
            "Ubuntu, glslang elsewhere), or give the compiled kernel as spirv=."
        )
    return KernelCache("glsl").get(
        KernelCache.identity_of(compiler), lambda: _compile(compiler, source), source
    )


def _compile(compiler: str, source: Source) -> bytes:
    text = source.text
    if "include" in text and (version := _VERSION.match(text)):
        # glslc, for which most shaders are written, turns this on by itself.
        line = text.count("\n", 0, version.end()) + 2
        switch = f"\n#extension GL_GOOGLE_include_directive : enable\n#line {line}"
        text = text[: version.end()] + switch + text[version.end() :]
    with tempfile.TemporaryDirectory(prefix="plughal-") as scratch:
        # It looks for includes beside the file first, so "../x" must lead nowhere from there.
        (folder := Path(scratch, *"deep")).mkdir(parents=True)
        (path := folder / "source.comp").write_text(text, "utf-8")
        options = [f"-I{each}" for each in source.include]
        options += [f"-D{name}={value}" for name, value in source.macros]
        command = [
            compiler,
            "--target-env",
            "vulkan1.2",
            "--quiet",
            *options,
            "-o",
            "out",
            str(path),
        ]
        if log := _run(command, b"", folder):
            log = log.removeprefix(f"{path}\n").replace(str(path), source.name)
            raise ValueError(f"The GLSL does not compile:\n{log}")
        return (folder / "out").read_bytes()


def validate(code: bytes, version: tuple[int, int]) -> None:
    """Check every rule of the format, if spirv-val is installed."""
    if validator := shutil.which("spirv-val"):
        target = "vulkan1.2" if version <= (1, 5) else "vulkan1.3"
        key = KernelCache.identity_of(validator), hashlib.sha256(code).digest()
        KernelCache("spirv").get(key, functools.partial(_validate, validator, code, target))


def _validate(validator: str, code: bytes, target: str) -> bytes:
    layouts = ["--scalar-block-layout", "--allow-localsizeid"]
    command = [validator, "--target-env", target, *layouts, "-"]
    if log := _run(command, code, None):
        raise ValueError(
            f"The SPIR-V is malformed, says {validator}:\n{log}\n"
            "If the module is newer than that tool, update the tool."
        )
    return b""


def _run(command: list[str], given: bytes, folder: Path | None) -> str | None:
    """Return what it printed, if it failed."""
    import subprocess  # which a cached kernel is spared

    result = subprocess.run(command, input=given, cwd=folder, capture_output=True)
    log = os.fsdecode(result.stdout + result.stderr).strip()
    return (
        (log or f"{command[0]} ended with status {result.returncode}.")
        if result.returncode
        else None
    )
