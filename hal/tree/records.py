"""The classes of a tree's containers: naming one, finding it again, making instances."""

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
from hal.tree.kinds import BY_FORM, Pickled, Registered, StandIn, registered, registered_kind

#: The forms that every version of the bundle format has. Of the later ones, a "mapping" is a
#: dataclass that is also a dict.
FIRST_FORMS = ("namedtuple", "dataclass")
_FORMS = (*FIRST_FORMS, "mapping", Registered.form, *BY_FORM)
_NOT_INSTANTIABLE = 1 << 7

# A class that its name does not lead to, such as a function's local one, is known by a token.
_by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


class NeedsCodeError(HalError):
    """A tree cannot be built without a pickle, or a class that has not been registered."""


def describe_class(cls: type, pickled: bool) -> dict[str, Any]:
    description: dict[str, Any] = {
        "module": cls.__module__,
        "name": cls.__qualname__,
        "form": _form(cls),
        "fields": _fields(cls),
    }
    if issubclass(cls, StandIn) and not issubclass(cls, Registered):
        return description | {"module": "", "name": ""}
    if not issubclass(cls, Registered) and look_up(cls.__module__, cls.__qualname__) is not cls:
        description["token"] = _remember(cls, os.urandom(12).hex())
    if pickled:
        from hal.tree.pickling import dumps

        try:
            data = dumps(cls.unflatten if issubclass(cls, Registered) else cls)
            description["pickle"] = binascii.b2a_base64(data).decode()
        except Exception as error:  # which matters only to a receiver that has to unpickle it
            description["unpicklable"] = str(error)
    return description


def check_class(description: Any) -> None:
    """For a description from outside."""
    module, name, form, fields = (description[key] for key in ("module", "name", "form", "fields"))
    words = module, name, description.get("token", ""), *fields
    if form not in _FORMS or set(map(type, words)) != {str}:
        raise ValueError("a class is described wrongly")
    if b"\0" in name.encode():  # which itself refuses a lone surrogate
        raise ValueError("no class has such a name")


def check_keys(description: dict[str, Any], keys: list[str | int]) -> None:
    if description["form"] == "namedtuple" and keys != description["fields"]:
        raise ValueError("a namedtuple's keys are not its fields")
    kind = (BY_FORM | {Registered.form: Registered}).get(description["form"])
    if kind is not None and tuple(keys) != kind.keys:
        raise ValueError("a container has the wrong keys")
    if len(set(keys)) != len(keys):
        raise ValueError("a key is repeated")


def resolve_class(description: dict[str, Any], allow_pickle: bool) -> Any:
    """Return the kind of node to build: the class itself if it is to be had, or a stand-in."""
    module, name, form, fields = (description[key] for key in ("module", "name", "form", "fields"))

    if form == Pickled.form and not allow_pickle:
        raise NeedsCodeError(
            "It holds a pickled object, and loading one can run any code. If you trust where it "
            "came from, pass allow_pickle=True on the receiving side too."
        )
    if form in BY_FORM:
        return BY_FORM[form]
    if form == Registered.form:
        return _find_registered(description, allow_pickle)

    def fits(cls: object) -> bool:
        return isinstance(cls, type) and _form(cls) == form and _fields(cls) == fields

    cls: Any
    token = description.get("token")
    if token is not None and fits(cls := _by_token.get(token)):
        return cls
    # In an executor's worker, the name may lead to a script's class that has been defined anew.
    is_sent = allow_pickle and "pickle" in description and look_up(module, "__hal_namespace__")
    if not is_sent and fits(cls := look_up(module, name)):
        return cls
    if allow_pickle and fits(cls := _load(description)):
        if token is not None:
            _remember(cls, token)
        return cls
    return _stand_in(module, name, tuple(fields)) if form == "namedtuple" else DICT


def maker_of(cls: Any, keys: Sequence[Any]) -> Maker:
    """As with pickle, no __init__ runs: it may take other arguments, or change the fields."""
    if issubclass(cls, StandIn):
        return cls.make  # type: ignore[no-any-return]
    if issubclass(cls, tuple):
        make: Maker = cls if hasattr(cls, "n_fields") else functools.partial(tuple.__new__, cls)
        return make
    if issubclass(cls, dict):
        return functools.partial(_make_mapping, cls, keys)

    # Nor does its __new__, unless it extends a built-in type, which needs its own.
    plain = all(base is object or base.__module__ != "builtins" for base in cls.__mro__)

    def make_dataclass(children: list[Any]) -> Any:
        record = object.__new__(cls) if plain else cls.__new__(cls)
        for name, child in zip(keys, children):
            object.__setattr__(record, name, child)
        return record

    return make_dataclass


def _make_mapping(cls: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    """Its fields mirror its items, and those that have none are None."""
    base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
    record, entries = base.__new__(cls), dict(zip(keys, children))
    for key, child in entries.items():
        base.__setitem__(record, key, child)
    for name in _fields(cls):
        base.__setattr__(record, name, entries.get(name))
    return record


def fields_of_tuple(cls: Any) -> Sequence[str] | None:
    """Those of a namedtuple, or of a struct sequence that its items are enough to make."""
    if not hasattr(cls, "n_fields"):
        return getattr(cls, "_fields", None)
    names = getattr(cls, "__match_args__", ())
    is_whole = len(names) == cls.n_fields and not cls.__flags__ & _NOT_INSTANTIABLE
    return names if is_whole else None


def _form(cls: type) -> str | None:
    if issubclass(cls, StandIn):
        return cls.form
    if issubclass(cls, tuple):
        return None if fields_of_tuple(cls) is None else "namedtuple"
    if not dataclasses.is_dataclass(cls):
        return None
    return "mapping" if issubclass(cls, dict) else "dataclass"


def _fields(cls: Any) -> list[str]:
    if issubclass(cls, StandIn):
        return list(cls.keys)
    if issubclass(cls, tuple):
        return list(fields_of_tuple(cls) or ())
    return [field.name for field in dataclasses.fields(cls)]


def _find_registered(description: dict[str, Any], allow_pickle: bool) -> type:
    module, name = description["module"], description["name"]
    if (module, name) not in registered and allow_pickle:
        loaded = _load(description)
        if "pickle" in description:
            return registered_kind(module, name, None, loaded)
    if (module, name) not in registered:
        raise NeedsCodeError(
            f"The class {module}.{name} was sent as a registered one. Call hal.register for it in "
            "the receiving process too."
        )
    return registered[module, name]


def _remember(cls: type, token: str) -> str:
    """Return the class's token, which is `token` unless it has one already."""
    token = _tokens.setdefault(cls, token)
    _by_token[token] = cls
    return token


def look_up(module: str, name: str) -> Any:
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
    return look_up(module, name)


@functools.lru_cache(maxsize=256)
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> type:
    make: Any = collections.namedtuple
    cls: type = make("Record", fields, rename=True, module=module)
    cls.__name__, cls.__qualname__ = name.rpartition(".")[2], name
    return cls
