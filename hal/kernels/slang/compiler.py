"""Slang's compiler, through the C functions of the library that the slangpy wheel holds."""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from hal._locks import RLock
from hal.errors import BackendUnavailableError
from hal.plugin import Source

#: Matrices and structs lie as in NumPy and C, whatever the target.
OPTIONS = {
    "spirv": ("-profile", "spirv_1_5", "-O0", "-fvk-use-c-layout", "-fvk-use-entrypoint-name"),
    None: ("-matrix-layout-row-major",),
}
#: Reports are cached, so this changes with what is added to them.
REPORT_VERSION = 2
_SLANG, _COMPUTE, _SPIRV_DIRECTLY, _COLUMN_MAJOR = 1, 6, 1 << 10, 2
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "spCreateSession": (c_void_p, c_void_p),
    "spCreateCompileRequest": (c_void_p, c_void_p),
    "spDestroyCompileRequest": (None, c_void_p),
    "spProcessCommandLineArguments": (c_int, c_void_p, c_void_p, c_int),
    "spSetTargetFlags": (None, c_void_p, c_int, c_uint),
    "spAddSearchPath": (None, c_void_p, c_char_p),
    "spAddPreprocessorDefine": (None, c_void_p, c_char_p, c_char_p),
    "spAddTranslationUnit": (c_int, c_void_p, c_int, c_char_p),
    "spAddTranslationUnitSourceString": (None, c_void_p, c_int, c_char_p, c_char_p),
    "spAddEntryPoint": (c_int, c_void_p, c_int, c_char_p, c_int),
    "spCompile": (c_int, c_void_p),
    "spGetDiagnosticOutput": (c_char_p, c_void_p),
    "spGetEntryPointCode": (c_void_p, c_void_p, c_int, c_void_p),
    "spGetReflection": (c_void_p, c_void_p),
    "spReflection_ToJson": (c_int, c_void_p, c_void_p, c_void_p),
    "spReflection_GetParameterByIndex": (c_void_p, c_void_p, c_uint),
    "spReflection_getEntryPointByIndex": (c_void_p, c_void_p, c_size_t),
    "spReflectionEntryPoint_getParameterByIndex": (c_void_p, c_void_p, c_uint),
    "spReflectionVariableLayout_GetTypeLayout": (c_void_p, c_void_p),
    "spReflectionTypeLayout_GetFieldByIndex": (c_void_p, c_void_p, c_uint),
    "spReflectionTypeLayout_GetElementTypeLayout": (c_void_p, c_void_p),
    "spReflectionTypeLayout_GetMatrixLayoutMode": (c_int, c_void_p),
}
_LANGUAGES = {"spirv": "SPIR-V", "cpp": "C++", "cuda": "CUDA"}
_NOWHERE = "/dev/null/"
#: A session serves one thread at a time.
_lock = RLock()


class TargetError(ValueError):
    """The source is sound, but uses what this target lacks."""


def find_library() -> str:
    # The package itself is not imported: that is slow, and loads a graphics runtime.
    spec = importlib.util.find_spec("slangpy")
    for folder in (spec and spec.submodule_search_locations) or ():
        for name in os.listdir(folder):
            if name.startswith("libslang-compiler."):
                return os.path.join(folder, name)
    raise BackendUnavailableError(
        "A Slang kernel needs Slang's compiler, from slangpy 0.43 or later. Install the extra: "
        'pip install ".[slang]"'
    )


def compile_source(
    source: Source, target: str, entry: str | None, is_entry_shared: bool
) -> tuple[dict[str, Any], bytes]:
    """Return the compiler's report on the entry point, and its code."""
    with _lock:
        marked = _entry_points(source)
        if entry is None or (is_entry_shared and len(marked) == 1):
            if len(marked) > 1:
                raise ValueError(f"The Slang has the entry points {marked}. Pick one with entry=.")
            if not marked:
                raise ValueError(
                    'The Slang has no entry point. Mark one [shader("compute")], or give entry=.'
                )
            (entry,) = marked
        try:
            return _generate(source, target, entry)
        except ValueError as error:
            if target != "spirv":
                _generate(source, "spirv", entry)  # which raises if the fault is the source's own
            elif "E36107" not in str(error):
                raise
            raise TargetError(
                f"Slang cannot compile this kernel to {_LANGUAGES[target]}"
                + ", which has no barriers, wave operations or Interlocked functions. Give a "
                "python= form beside it"
                * (target == "cpp")
                + f".\n{str(error).partition(':')[2].strip()}"
            ) from None


def _entry_points(source: Source) -> list[str]:
    with _compiled(source, "spirv", None) as request:
        points = _report(request).get("entryPoints", [])
    return [each["name"] for each in points if each["stage"] == "compute"]


def _generate(source: Source, target: str, entry: str) -> tuple[dict[str, Any], bytes]:
    with _compiled(source, target, entry) as request:
        size = c_size_t()
        address = _library()[0].spGetEntryPointCode(request, 0, ctypes.byref(size))
        code = ctypes.string_at(address, size.value)
        _mark_matrices(report := _report(request), request)
        return report, code if target == "spirv" else code.replace(_NOWHERE.encode(), b"")


@contextlib.contextmanager
def _compiled(source: Source, target: str, entry: str | None) -> Iterator[int]:
    """Without an entry point, it is only checked."""
    slang, session = _library()
    request = slang.spCreateCompileRequest(session)
    try:
        options = ["-target", target, *OPTIONS.get(target, ()), *OPTIONS[None]]
        options += ["-no-codegen"] * (entry is None)
        packed = (c_char_p * len(options))(*map(str.encode, options))
        status = slang.spProcessCommandLineArguments(request, packed, len(options))
        slang.spSetTargetFlags(request, 0, _SPIRV_DIRECTLY)  # and code for each entry point
        for folder in source.include:
            slang.spAddSearchPath(request, os.fsencode(folder))
        for name, text in source.macros:
            slang.spAddPreprocessorDefine(request, name.encode(), text.encode())
        unit = slang.spAddTranslationUnit(request, _SLANG, b"hal_kernel")
        # The compiler looks beside the file first, and text has no folder to be in.
        path = os.path.join(_NOWHERE, source.name)
        slang.spAddTranslationUnitSourceString(
            request, unit, os.fsencode(path), source.text.encode()
        )
        if entry is not None:
            slang.spAddEntryPoint(request, unit, entry.encode(), _COMPUTE)
        if status < 0 or slang.spCompile(request) < 0:
            log = os.fsdecode(slang.spGetDiagnosticOutput(request)).replace(_NOWHERE, "")
            raise ValueError(f"The Slang does not compile:\n{log.strip()}")
        yield request
    finally:
        slang.spDestroyCompileRequest(request)


def _report(request: int) -> dict[str, Any]:
    slang, blob = _library()[0], c_void_p()
    slang.spReflection_ToJson(slang.spGetReflection(request), request, ctypes.byref(blob))
    methods = ctypes.cast(blob, ctypes.POINTER(ctypes.POINTER(c_void_p))).contents
    release, start, size = (ctypes.CFUNCTYPE(c_size_t, c_void_p)(methods[n]) for n in (2, 3, 4))
    try:
        report: dict[str, Any] = json.loads(ctypes.string_at(start(blob), size(blob)))
        return report
    finally:
        release(blob)


def _mark_matrices(report: dict[str, Any], request: int) -> None:
    """Add "isColumnMajor" to each matrix among the uniform data, which the report leaves out."""
    slang = _library()[0]

    def mark_each(variables: list[dict[str, Any]], find: Any, owner: int) -> None:
        for index, each in enumerate(variables):
            mark(each["type"], slang.spReflectionVariableLayout_GetTypeLayout(find(owner, index)))

    def mark(kind: dict[str, Any], layout: int) -> None:
        if kind["kind"] == "matrix":
            mode = slang.spReflectionTypeLayout_GetMatrixLayoutMode(layout)
            kind["isColumnMajor"] = mode == _COLUMN_MAJOR
        elif kind["kind"] == "struct":
            mark_each(kind["fields"], slang.spReflectionTypeLayout_GetFieldByIndex, layout)
        elif inner := kind.get("elementVarLayout", {}).get("type") or kind.get("elementType"):
            mark(inner, slang.spReflectionTypeLayout_GetElementTypeLayout(layout))

    program = slang.spGetReflection(request)
    point = slang.spReflection_getEntryPointByIndex(program, 0)
    own = report["entryPoints"][0].get("parameters", [])
    mark_each(report.get("parameters", []), slang.spReflection_GetParameterByIndex, program)
    mark_each(own, slang.spReflectionEntryPoint_getParameterByIndex, point)


@functools.cache
def _library() -> tuple[Any, int]:
    slang = ctypes.CDLL(find_library())
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(slang, name)
        function.restype, function.argtypes = result, arguments
    return slang, slang.spCreateSession(None)


def _start_afresh() -> None:
    global _lock
    if _lock.acquire(blocking=False):
        _lock.release()
    else:  # it is held by a thread that the fork left behind, in the middle of the session
        _lock = RLock()
        _library.cache_clear()


os.register_at_fork(after_in_child=_start_afresh)
