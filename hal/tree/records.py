"""The classes of namedtuples and dataclasses: naming one, finding it again, making instances."""

import binascii
import collections
import dataclasses
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from hal._native.terms import DICT, Maker
from hal.errors import HalError

# A class that its name does not lead to, such as a function's local one, is known by a token.
_by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


def describe_class(cls: type, pickled: bool) -> dict[str, Any]:
    description: dict[str, Any] = {
        "module": cls.__module__,
        "name": cls.__qualname__,
        "form": _form(cls),
        "fields": _fields(cls),
    }
    if _lookup(cls.__module__, cls.__qualname__) is not cls:
        description["token"] = _remember(cls, os.urandom(12).hex())
    if pickled:
        import cloudpickle

        try:
            description["pickle"] = binascii.b2a_base64(cloudpickle.dumps(cls)).decode()
        except Exception as error:  # which matters only to a receiver that has to unpickle it
            description["unpicklable"] = str(error)
    return description


def check_class(description: Any) -> None:
    """For a description from outside."""
    module, name, form, fields = (description[key] for key in ("module", "name", "form", "fields"))
    words = module, name, description.get("token", ""), *fields
    if form not in ("namedtuple", "dataclass") or set(map(type, words)) != {str}:
        raise ValueError("a class is described wrongly")
    if b"\0" in name.encode():  # which itself refuses a lone surrogate
        raise ValueError("no class has such a name")


def check_keys(description: dict[str, Any], keys: list[str | int]) -> None:
    if description["form"] == "namedtuple" and keys != description["fields"]:
        raise ValueError("a namedtuple's keys are not its fields")
    if len(set(keys)) != len(keys):
        raise ValueError("a key is repeated")


def resolve_class(description: dict[str, Any], allow_pickle: bool) -> Any:
    """Return the kind of node to build: the class itself if it is to be had, or a stand-in."""
    module, name, form, fields = (description[key] for key in ("module", "name", "form", "fields"))

    def fits(cls: object) -> bool:
        return isinstance(cls, type) and _form(cls) == form and _fields(cls) == fields

    token = description.get("token")
    if token is not None and fits(cls := _by_token.get(token)):
        return cls
    if fits(cls := _lookup(module, name)):
        return cls
    if allow_pickle and fits(cls := _load(description)):
        if token is not None:
            _remember(cls, token)
        return cls
    return _stand_in(module, name, tuple(fields)) if form == "namedtuple" else DICT


def maker_of(cls: Any, keys: Sequence[Any]) -> Maker:
    """As with pickle, no __init__ runs: it may take other arguments, or change the fields."""
    if issubclass(cls, tuple):
        return functools.partial(tuple.__new__, cls)

    # Nor does its __new__, unless it extends a built-in type, which needs its own.
    plain = all(base is object or base.__module__ != "builtins" for base in cls.__mro__)

    def make_dataclass(children: list[Any]) -> Any:
        record = object.__new__(cls) if plain else cls.__new__(cls)
        for name, child in zip(keys, children):
            object.__setattr__(record, name, child)
        return record

    return make_dataclass


def _form(cls: type) -> str | None:
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else None
    return "dataclass" if dataclasses.is_dataclass(cls) else None


def _fields(cls: Any) -> list[str]:
    if issubclass(cls, tuple):
        return list(getattr(cls, "_fields"))  # noqa: B009
    return [field.name for field in dataclasses.fields(cls)]


def _remember(cls: type, token: str) -> str:
    """Return the class's token, which is `token` unless it has one already."""
    token = _tokens.setdefault(cls, token)
    _by_token[token] = cls
    return token


def _lookup(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr: a module's __getattr__ may import things.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _load(description: dict[str, Any]) -> Any:
    module, name = description["module"], description["name"]
    if "unpicklable" in description:
        raise TypeError(
            f"The class {name} cannot be sent to another process: {description['unpicklable']}. "
            "Define it in a module that can be imported."
        )
    try:
        if "pickle" in description:
            import pickle

            return pickle.loads(binascii.a2b_base64(description["pickle"]))
        importlib.import_module(module)
    except Exception as error:
        raise HalError(
            f"The class {module}.{name} could not be loaded: {type(error).__name__}: {error}. "
            "Make its module importable in this process."
        ) from error
    return _lookup(module, name)


@functools.lru_cache(maxsize=256)
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> type:
    make: Any = collections.namedtuple
    cls: type = make("Record", fields, rename=True, module=module)
    cls.__name__, cls.__qualname__ = name.rpartition(".")[2], name
    return cls
