"""A kernel's source as users give it: text or a file, with folders to include from, and macros."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hal.plugin import Source

_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.A)
_FILE_NAME = re.compile(r"[^\n;{}#]+\.\w{1,6}")


def source_of(form: str, given: Any, name: str, include: Any, defines: Any) -> Source:
    """`name` is what errors call text that comes from no file."""
    folders = _folders(include)
    if isinstance(given, os.PathLike):
        name = os.path.abspath(given)
        # Compilers take any bytes in a comment, and so must this.
        text = Path(name).read_text("utf-8-sig", errors="replace")
        folders.insert(0, os.path.dirname(name))
    elif not isinstance(given, str):
        raise TypeError(f"{form} must be source text or a Path, not {type(given).__name__}.")
    elif _FILE_NAME.fullmatch(given):
        raise ValueError(f"{form}={given!r} is a file's name. Give it as Path({given!r}).")
    else:
        text = given.lstrip("\ufeff")
    if "\0" in text:
        raise ValueError(
            f"{name} has a NUL in it, so it is compiled code, or is saved as UTF-16. "
            f"{form}= takes UTF-8 text."
        )
    return Source(text=text, name=name, include=tuple(folders), macros=_macros(defines))


def bytes_of(given: Any) -> bytes:
    if isinstance(given, os.PathLike):
        return Path(given).read_bytes()
    try:
        return memoryview(given).tobytes()
    except TypeError:
        raise TypeError(
            f"spirv must be the bytes of a module or a Path, not {type(given).__name__}."
        ) from None


def _folders(include: Any) -> list[str]:
    given = [include] if isinstance(include, str | os.PathLike) else include or ()
    folders = [os.path.abspath(folder) for folder in given]
    for folder in folders:
        if not os.path.isdir(folder):
            raise NotADirectoryError(f"include= takes folders, and {folder} is not one.")
    return folders


def _macros(defines: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(defines or {}, Mapping):
        raise TypeError(f"defines must be a dict of each macro's text, not {defines!r}.")
    macros = []
    for name, value in (defines or {}).items():
        if not (isinstance(name, str) and _MACRO.fullmatch(name)):
            raise ValueError(f"{name!r} cannot be the name of a macro.")
        if value is None or isinstance(value, bool | np.bool_):
            value = 1 if value is None else int(value)  # as `#if` needs it
        if not isinstance(value, str | int | float | np.number) or re.search(
            "[\r\n\0]", f"{value}"
        ):
            raise TypeError(f"The macro {name} must be a number or a line of text, not {value!r}.")
        macros.append((name, f"{value}"))
    return tuple(macros)
