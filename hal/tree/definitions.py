"""Functions and classes that the receiver cannot import, such as a script's, which go by value.

cloudpickle takes them apart. Left to itself, it gives each pickle's functions globals of their own,
and sets a class's attributes again whenever an instance arrives. Here a script's functions share
one namespace in each receiver, and a class is set up once.
"""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

#: What `__reduce__` returns.
Reduced: TypeAlias = tuple[Any, ...]
#: A global's name, its value and its version.
_Entry: TypeAlias = tuple[str, Any, int]

_KEY = "__hal_namespace__"
_ABSENT, _DEAD = object(), object()
#: A global of one of these types belongs to one process's threads, so each receiver makes a new
#: one.
_PER_PROCESS: dict[type, Callable[[], Any]] = {
    type(make()): make for make in (threading.Lock, threading.RLock, threading.local)
}


class _Script(ModuleType):
    @property
    def __file__(self) -> str:  # type: ignore[override]
        raise AttributeError("__file__")  # or multiprocessing would run the script again


class Namespace:
    """The globals of a script: this process's own, or the stand-in for another's."""

    def __init__(self, origin: str) -> None:
        #: Names the script's process to others.
        self.origin = origin
        self.module = _Script("__main__")
        self.names = vars(self.module)
        self.names[_KEY] = self
        #: For each name, the value that was last sent, and the version that it was sent as.
        self._sent: dict[str, tuple[Callable[[], Any], int]] = {}
        self._received: dict[str, int] = {}

    def version_of(self, name: str, value: Any) -> int:
        sent = self._sent.get(name)
        if sent is None or sent[0]() is not value:
            self._sent[name] = sent = _watch(value), next_number()
        return sent[1]

    def receive(self, entries: list[_Entry]) -> None:
        """What this process has put there stays, until the sender binds the name afresh."""
        for name, value, version in entries:
            last = self._received.setdefault(name, version)
            if name not in self.names or version > last:
                self.names[name], self._received[name] = value, max(version, last)


def own_origin() -> str:
    return _own.origin


def next_number() -> int:
    """They rise, and are unlike any other process's."""
    return next(_numbers)


def namespace_of(origin: str) -> Namespace:
    return _namespaces.setdefault(origin, Namespace(origin))


def is_per_process(value: object) -> bool:
    return type(value) in _PER_PROCESS


def globals_in(reduced: Reduced) -> dict[str, Any]:
    """The globals that a function uses, from cloudpickle's parts of it."""
    found: dict[str, Any] = reduced[2][1]["__globals__"]
    return found


def watch_globals(function: FunctionType, reduced: Reduced) -> Callable[[], bool]:
    """Return what says whether a pickle that is made of it now is still good."""
    names, used, namespace = function.__globals__, globals_in(reduced), _namespace_for(function)
    absent = set(_names_in(function.__code__)).difference(names)
    seen = [
        (name, _watch(value), namespace and namespace.version_of(name, value))
        for name, value in used.items()
    ]

    def is_current() -> bool:
        for name, watched, version in seen:
            if (value := names.get(name, _ABSENT)) is not watched():
                return False
            if namespace is not None and namespace.version_of(name, value) != version:
                return False
        return names.keys().isdisjoint(absent)

    return is_current


def reduce_function(function: FunctionType, reduced: Reduced, receiver: str | None) -> Reduced:
    """`receiver` is the origin of the process that will read it, if that is known."""
    if (namespace := _namespace_for(function)) is None:
        return reduced
    _, (code, basics, _, _, closure), state, _, _, fill = reduced
    used = globals_in(reduced)
    entries = [] if namespace.origin == receiver else _entries(namespace, used)
    used.clear()
    arguments = namespace.origin, basics, code, closure
    return _new_function, arguments, (fill, state, entries), None, None, _fill


def reduce_aliases(pickled: Container[int]) -> Reduced:
    """Bind the script's names for the objects that a pickle holds, which are given by their ids.

    So an object is one in the receiver too, whether it is reached by an argument or by any name.
    """
    held = {
        name: value
        for name, value in list(_main_names().items())
        if id(value) in pickled and not name.startswith("__")
    }
    namespace = _main_names().get(_KEY, _own)
    return _receive, (namespace.origin, _entries(namespace, held))


def reduce_class(cls: type, reduced: Reduced) -> Reduced:
    make, arguments, state, _, _, fill = reduced
    _classes[name := _names.setdefault(cls, (_own.origin, next_number()))] = cls
    return make, arguments, (fill, state, name), None, None, _set_up


def reduce_going_home(cls: type, receiver: str | None) -> Reduced | None:
    """The process that defined a class needs only its number."""
    name = _names.get(cls)
    return (_own_class, (name, cls.__qualname__)) if name and name[0] == receiver else None


def _entries(namespace: Namespace, values: dict[str, Any]) -> list[_Entry]:
    return [
        (name, _Afresh(value) if is_per_process(value) else value, version)
        for name, value in values.items()
        for version in [namespace.version_of(name, value)]
    ]


class _Afresh:
    def __init__(self, value: object) -> None:
        self._make = _PER_PROCESS[type(value)]

    def __reduce__(self) -> Reduced:
        return self._make, ()


def _namespace_for(function: FunctionType) -> Namespace | None:
    names = function.__globals__
    found: Namespace | None = names.get(_KEY, _own if names is _main_names() else None)
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _watch(value: Any) -> Callable[[], Any]:
    """Return what gives the value, and does not keep it alive if that can be helped."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: _DEAD if (found := reference()) is None else found


def _main_names() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})


# What a pickle calls as it is loaded. Stored bundles have these names.


def _new_function(origin: str, basics: dict[str, Any], code: Any, closure: Any) -> FunctionType:
    if origin == _own.origin:
        return FunctionType(code, _main_names(), None, None, closure)
    names = namespace_of(origin).names
    names.update(basics)
    return FunctionType(code, names, None, None, closure)


def _fill(function: FunctionType, state: Any) -> None:
    fill, parts, entries = state
    names = function.__globals__
    builtins = names.get("__builtins__")
    fill(function, parts)
    if builtins is not None:
        names["__builtins__"] = builtins
    if _KEY in names:
        names[_KEY].receive(entries)


def _receive(origin: str, entries: list[_Entry]) -> None:
    if origin != _own.origin:
        namespace_of(origin).receive(entries)


def _set_up(cls: type, state: Any) -> None:
    fill, parts, name = state
    if cls not in _names:
        fill(cls, parts)
        _names[cls] = name


def _own_class(name: tuple[str, int], label: str) -> type:
    if (cls := _classes.get(name)) is None:
        raise LookupError(f"the class {label} has been deleted or defined anew since it was sent")
    return cls


def _begin() -> None:
    """A fork is another program from then on."""
    global _own, _numbers
    _own, _numbers = Namespace(os.urandom(8).hex()), itertools.count(int.from_bytes(os.urandom(7)))


_own: Namespace
_numbers: Iterator[int]
#: Each lives for as long as a function that has it does.
_namespaces = weakref.WeakValueDictionary[str, Namespace]()
#: Each class that has gone or come by value, with the program that defined it, and its number.
_names = weakref.WeakKeyDictionary[type, tuple[str, int]]()
_classes = weakref.WeakValueDictionary[tuple[str, int], type]()
_begin()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin)
