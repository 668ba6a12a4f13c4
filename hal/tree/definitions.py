"""Functions and classes that the receiver cannot import, such as a script's, which go by value.

cloudpickle takes them apart. Left to itself, it gives each pickle's functions globals of their own,
and sets a class's attributes again whenever an instance arrives. Here a script's functions share
one namespace in each receiver, and a class is set up once.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

#: What `__reduce__` returns.
Reduced: TypeAlias = tuple[Any, ...]

#: Names this program to other processes.
ORIGIN = os.urandom(8).hex()
next_number = itertools.count(int(ORIGIN[:12], 16)).__next__
_KEY = "__hal_namespace__"


class Namespace:
    """The globals of a script: this process's own, or the stand-in for another's."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.names: dict[str, Any] = {_KEY: self}
        #: For each name, the value that was last sent, and the version that it was sent as.
        self._sent: dict[str, tuple[Callable[[], Any], int]] = {}
        self._received: dict[str, int] = {}

    def version_of(self, name: str, value: Any) -> int:
        sent = self._sent.get(name)
        if sent is None or sent[0]() is not value or (value is None and sent[0] is not _none):
            self._sent[name] = sent = watch(value), next_number()
        return sent[1]

    def receive(self, name: str, value: Any, version: int) -> None:
        """What this process has put there stays, until the sender binds the name afresh."""
        if name not in self.names or self._received.get(name, version) != version:
            self.names[name] = value
        self._received[name] = version


_own = Namespace(ORIGIN)
#: Each lives for as long as a function that has it does.
_namespaces = weakref.WeakValueDictionary[str, Namespace]()
#: Each class that has gone or come by value, with the program that defined it, and its number.
_names = weakref.WeakKeyDictionary[type, tuple[str, int]]()
_classes = weakref.WeakValueDictionary[tuple[str, int], type]()


def namespace_of(origin: str) -> Namespace:
    return _namespaces.setdefault(origin, Namespace(origin))


def watch(value: Any) -> Callable[[], Any]:
    """Return what gives the value, and does not keep it alive if that can be helped."""
    try:
        return _none if value is None else weakref.ref(value)
    except TypeError:
        return lambda: value


def _none() -> None:
    return None


def globals_in(reduced: Reduced) -> dict[str, Any]:
    """The globals that a function uses, from cloudpickle's parts of it."""
    found: dict[str, Any] = reduced[2][1]["__globals__"]
    return found


def reduce_function(function: FunctionType, reduced: Reduced, receiver: str | None) -> Reduced:
    """`receiver` is the origin of the process that will read it, if that is known."""
    is_own = function.__globals__ is _main_names()
    namespace = _own if is_own else function.__globals__.get(_KEY)
    if namespace is None:
        return reduced
    _, (code, basics, _, _, closure), state, _, _, fill = reduced
    used = globals_in(reduced)
    values = [(name, value, namespace.version_of(name, value)) for name, value in used.items()]
    used.clear()
    state = fill, state, [] if namespace.origin == receiver else values
    return _new_function, (namespace.origin, basics, code, closure), state, None, None, _fill


def _new_function(origin: str, basics: dict[str, Any], code: Any, closure: Any) -> FunctionType:
    if origin == ORIGIN:
        return FunctionType(code, _main_names(), None, None, closure)
    names = namespace_of(origin).names
    names.update(basics)
    return FunctionType(code, names, None, None, closure)


def _fill(function: FunctionType, state: Any) -> None:
    fill, parts, values = state
    names = function.__globals__
    builtins = names.get("__builtins__")
    fill(function, parts)
    if builtins is not None:
        names["__builtins__"] = builtins
    if _KEY in names:
        for each in values:
            names[_KEY].receive(*each)


def reduce_class(cls: type, reduced: Reduced) -> Reduced:
    make, arguments, state, _, _, fill = reduced
    _classes[name := _names.setdefault(cls, (ORIGIN, next_number()))] = cls
    return make, arguments, (fill, state, name), None, None, _set_up


def _set_up(cls: type, state: Any) -> None:
    fill, parts, name = state
    if cls not in _names:
        fill(cls, parts)
        _names[cls] = name


def reduce_going_home(cls: type, receiver: str | None) -> Reduced | None:
    """The process that defined a class needs only its number."""
    name = _names.get(cls)
    return (_own_class, (name, cls.__qualname__)) if name and name[0] == receiver else None


def _own_class(name: tuple[str, int], label: str) -> type:
    if (cls := _classes.get(name)) is None:
        raise LookupError(f"the class {label} has been deleted or defined anew since it was sent")
    return cls


def _main_names() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})
