"""Deciding whether this process uses the compiled core, and importing it if so.

Besides `core`, the build compiles a few ordinary modules of the call path, each with the types in
the .pxd file beside it. They are kept in this folder, where only `_Finder` looks for them. So such
a module's twin is its own source, and a process uses all of the compiled code or none.
A free-threaded build compiles none of those modules, for the reason that setup.py gives.
"""

import importlib
import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from typing import Any

from hal.config import switch

_HERE = os.path.dirname(__file__)
_ROOT = os.path.dirname(os.path.dirname(_HERE))
_REBUILD = "Install a C compiler and Python's headers, then install plughal again."
_IN_PLACE = "Start Python in another folder, or build it in the clone with `pip install -e .`."


class _Finder:
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._names:
            return None
        path = os.path.join(_HERE, name.rpartition(".")[2] + EXTENSION_SUFFIXES[0])
        spec = ModuleSpec(name, ExtensionFileLoader(name, path), origin=path)
        spec.has_location = True
        return spec


def load_core() -> str | None:
    """Return why the compiled core is not in use, with the remedy, or None if it is."""
    if switch("HAL_COMPILED") is False:
        return "HAL_COMPILED is 0. Unset it to use the core."
    try:
        core: Any = importlib.import_module("hal._native.core")
    except ModuleNotFoundError:
        if os.path.exists(os.path.join(_ROOT, "setup.py")):
            return f"it was not built in the clone that hal was imported from, {_ROOT}. {_IN_PLACE}"
        return f"it was not built for this Python. {_REBUILD}"
    except ImportError as error:
        return f"{error}. Install a release of plughal that fits."
    except AttributeError as error:
        return f"its sources have changed since it was built ({error}). Install plughal again."
    checksums = dict(entry.split(":") for entry in core.SOURCES.split())
    for path, checksum in checksums.items():
        if _checksum_of(path) not in (None, int(checksum)):
            return f"{path} has changed since it was built. Install plughal again."
    typed = {path.removesuffix(".py").replace("/", ".") for path in checksums if path[-3:] == ".py"}
    sys.meta_path.insert(0, _Finder(typed))
    return None


def _checksum_of(path: str) -> int | None:
    try:
        with open(os.path.join(_ROOT, path), "rb") as file:
            return zlib.crc32(file.read())
    except OSError:  # a wheel has no Cython sources
        return None
