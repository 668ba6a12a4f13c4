"""Khronos's compiler and validator, where they are installed."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from hal.errors import BackendUnavailableError


def find_compiler() -> str | None:
    return shutil.which("glslang") or shutil.which("glslangValidator")


def compile_glsl(source: str) -> bytes:
    if (compiler := find_compiler()) is None:
        raise BackendUnavailableError(
            "A GLSL kernel needs glslang on the PATH. Install it (glslang-tools on Debian and "
            "Ubuntu, glslang elsewhere), or give the compiled kernel as spirv=."
        )
    return _compile(compiler, source)


@functools.lru_cache(maxsize=256)
def _compile(compiler: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="plughal-") as folder:
        Path(folder, "kernel.comp").write_text(source.lstrip("\ufeff"), "utf-8")
        command = [
            compiler,
            "--target-env",
            "vulkan1.2",
            "--quiet",
            "-o",
            "kernel.spv",
            "kernel.comp",
        ]
        result = subprocess.run(command, cwd=folder, capture_output=True)
        if result.returncode:
            raise ValueError(f"The GLSL does not compile:\n{_log_of(result)}")
        return Path(folder, "kernel.spv").read_bytes()


def validate(code: bytes, version: tuple[int, int]) -> None:
    """Check every rule of the format, if spirv-val is installed."""
    if validator := shutil.which("spirv-val"):
        _validate(validator, code, "vulkan1.2" if version <= (1, 5) else "vulkan1.3")


@functools.lru_cache(maxsize=256)
def _validate(validator: str, code: bytes, target: str) -> None:
    command = [validator, "--target-env", target, "--scalar-block-layout", "-"]
    result = subprocess.run(command, input=code, capture_output=True)
    if result.returncode:
        raise ValueError(f"The SPIR-V is malformed:\n{_log_of(result)}")


def _log_of(result: "subprocess.CompletedProcess[bytes]") -> str:
    log = (result.stdout + result.stderr).decode(errors="replace").strip()
    return log or f"{result.args[0]} ended with status {result.returncode}."
