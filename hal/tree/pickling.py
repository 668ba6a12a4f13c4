"""Any object, as a pickle and the arrays that were taken out of it, which travel as leaves do."""

import functools
import io
import marshal
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from hal import _annotations
from hal._locks import RLock
from hal.tree import definitions
from hal.tree.arrays import Array, from_torch, is_torch, to_torch
from hal.tree.definitions import Reduced
from hal.tree.dtypes import dtype_text
from hal.tree.mappings import MOST_MAPPINGS, mapping_of

#: A smaller buffer stays in the pickle.
_BUFFER_BYTES = 512
#: A larger definition goes by reference, if it can.
_SHARED_BYTES = 32 << 10
_MOST_DEFINITIONS = 256
_CACHED_FUNCTION = type(functools.cache(len))
#: In a pickle, it stands for the script's names for all that came before it.
ALIASES = type("Aliases", (), {})()


class Parts(NamedTuple):
    data: bytes
    arrays: list[Any]
    #: Those of pickle's own protocol, as uint8.
    buffers: list[Any]


class Policy(NamedTuple):
    #: Do all arrays leave the pickle? If not, only those in shared memory do.
    takes_all: bool = True
    #: Says which other objects leave it as they are.
    is_leaf: Callable[[Any], bool] | None = None
    #: With it, a definition is pickled once. It copies a large one's bytes to shared memory.
    share: Callable[[bytes], Array | bytes] | None = None
    #: The origin of the process that will read it, if that is known.
    receiver: str | None = None


_FOR_DEFINITIONS = Policy(takes_all=False)


def dump(value: Any, policy: Policy | None) -> Parts:
    return _Pickler(policy).take_apart(value)


def dumps(value: Any) -> bytes:
    """With everything in the pickle, for `pickle.loads`."""
    return dump(value, None).data


def load(data: bytes, arrays: list[Any], buffers: list[Any]) -> Any:
    if not (arrays or buffers):
        return pickle.loads(data)
    outer = _reading.arrays
    try:
        _reading.arrays = arrays
        return pickle.loads(data, buffers=map(_as_numpy, buffers))
    finally:
        _reading.arrays = outer


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, policy: Policy | None) -> None:
        self._policy, self._file = policy, io.BytesIO()
        self._arrays: list[Any] = []
        self._buffers: list[Any] = []
        self._mappings: set[object] = set()
        #: For each function that went by value, whether its globals are still as they were.
        self.checks: list[Callable[[], bool]] = []
        self.globals_ref: dict[int, Any] = {}
        self.proto = 5
        take = _buffer_taker(self._buffers) if policy and policy.takes_all else None
        pickle.Pickler.__init__(self, self._file, 5, buffer_callback=take)

    def take_apart(self, value: Any) -> Parts:
        pickle.Pickler.dump(self, value)
        return Parts(self._file.getvalue(), self._arrays, self._buffers)

    def reducer_override(self, item: Any) -> Any:
        cls, policy = type(item), self._policy
        if cls is FunctionType or cls is ModuleType or issubclass(cls, type):
            return NotImplemented if _goes_by_name(item) else self._reduce_code(item)
        if (reduce := _REDUCERS.get(cls)) is not None:
            return reduce(item)
        if cls.__module__ == "multiprocessing.connection":
            raise TypeError("a multiprocessing connection means nothing in another process")
        if policy is None:
            return NotImplemented
        if cls is np.ndarray:
            return self._reduce_array(item, policy.takes_all)
        if item is ALIASES:
            return definitions.reduce_aliases(self.memo.copy())
        if policy.is_leaf is not None and policy.is_leaf(item):
            return self._leave(_leaf, item)
        if cls.__module__ == "torch" and policy.takes_all and _is_plain_tensor(item):
            return self._leave(_tensor, from_torch(item, {}), item.requires_grad)
        return NotImplemented

    def _reduce_array(self, array: Array, takes_all: bool) -> Any:
        if not takes_all:
            mapping = mapping_of(array)
            if not (mapping and mapping.export) or len(self._mappings | {mapping}) > MOST_MAPPINGS:
                return NotImplemented
            self._mappings.add(mapping)
        if not is_storable(array.dtype):
            return NotImplemented
        is_turned = array.flags.fnc
        return self._leave(_array, array.T if is_turned else array, is_turned)

    def _leave(self, find: Callable[..., Any], leaf: Any, *details: Any) -> Reduced:
        self._arrays.append(leaf)
        return find, (len(self._arrays) - 1, *details)

    def _reduce_code(self, item: Any) -> Any:
        policy, is_class = self._policy, isinstance(item, type)
        receiver = policy and policy.receiver
        if is_class and receiver and (brief := definitions.reduce_going_home(item, receiver)):
            return brief
        is_kept = policy and policy.share and not receiver and (is_class or is_bare_function(item))
        if is_kept and (known := _known(item)) is not None:
            return defined, known
        try:
            reduced = self._by_value(item)
        except NameError:  # in an annotation, which cloudpickle evaluates
            if type(item) is not FunctionType:
                raise
            reduced = self._by_value(_annotations.with_text_annotations(item))
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if is_kept:
            assert policy is not None
            return defined, define(item, policy)
        if is_class:
            _annotations.add_annotations(item, reduced[2][0])
            return definitions.reduce_class(item, reduced)
        if type(item) is FunctionType:
            if policy is _FOR_DEFINITIONS:  # no other pickle is kept
                self.checks.append(definitions.watch_globals(item, reduced))
            return definitions.reduce_function(item, reduced, receiver)
        return reduced

    def _by_value(self, item: Any) -> Any:
        """A module that is being imported must go by value, or the receiver would run it too."""
        is_module = type(item) is ModuleType
        module = _being_imported(item.__name__ if is_module else item.__module__)
        if module is None:
            return NotImplemented if is_module else super().reducer_override(item)
        reduce = self.dispatch_table[ModuleType] if is_module else super().reducer_override
        with _registering:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return reduce(item)
            try:
                cloudpickle.register_pickle_by_value(module)
                return reduce(item)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def _reduce_cached_function(function: Any) -> Any:
    module, name = (getattr(function, each, "") for each in ("__module__", "__qualname__"))
    if module != "__main__" and "<" not in name and _being_imported(module) is None:
        return NotImplemented
    return _cached, (function.__wrapped__, function.cache_parameters())


def _reduce_cached_property(member: Any) -> Reduced:
    return functools.cached_property, (member.func,), {"attrname": member.attrname}


#: For what cloudpickle cannot send, or sends without the name of its file.
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    _CACHED_FUNCTION: _reduce_cached_function,
    functools.cached_property: _reduce_cached_property,
    **_annotations.REDUCERS,
}


def is_bare_function(item: Any) -> bool:
    """Such a function has no state but its globals."""
    return type(item) is FunctionType and item.__closure__ is None


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Does an array leaf keep all that this dtype says?"""
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return True
    try:
        return bool(dtype_text(dtype)) and dtype.metadata is None
    except TypeError:
        return False


def _buffer_taker(buffers: list[Any]) -> Callable[[pickle.PickleBuffer], bool]:
    def take(buffer: pickle.PickleBuffer) -> bool:
        if not (stays := (raw := buffer.raw()).nbytes < _BUFFER_BYTES):
            buffers.append(np.frombuffer(raw, np.uint8))
        return stays

    return take


def _is_plain_tensor(item: Any) -> bool:
    """torch's own pickles copy the whole storage twice."""
    torch = sys.modules["torch"]
    if type(item) is not torch.Tensor or not item.is_cpu or vars(item):
        return False
    try:
        return bool(to_torch(np.empty(0, from_torch(item, {}).dtype), torch).dtype == item.dtype)
    except TypeError:
        return False


def _goes_by_name(item: Any) -> bool:
    """True for most functions and classes, which this tells far sooner than cloudpickle does."""
    name = getattr(item, "__module__", None)
    if type(name) is not str or name == "__main__" or type(item) is ModuleType:
        return False
    return (
        getattr(sys.modules.get(name), "__dict__", {}).get(item.__qualname__) is item
        and _being_imported(name) is None
        and not cloudpickle.list_registry_pickle_by_value()
    )


def _being_imported(name: object) -> ModuleType | None:
    while type(name) is str and name not in ("", "__main__"):
        module = sys.modules.get(name)
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return module
        name = name.rpartition(".")[0]
    return None


# What a pickle calls as it is loaded. Stored bundles have these names.


class _Reading(threading.local):
    arrays: Any = ()


def _leaf(index: int) -> Any:
    return _reading.arrays[index]


def _array(index: int, is_turned: bool) -> Array:
    array = _as_numpy(_leaf(index))
    return array.T if is_turned else array


def _tensor(index: int, requires_grad: bool) -> Any:
    import torch

    array = _as_numpy(_leaf(index))
    tensor = to_torch(array if array.flags.writeable else array.copy(), torch)
    return tensor.requires_grad_() if requires_grad else tensor


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _as_numpy(leaf: Any) -> Array:
    """A bundle may have been attached as torch's tensors."""
    return from_torch(leaf, {}) if type(leaf) is not np.ndarray and is_torch(leaf) else leaf


# A function or a class is pickled once, and each receiver loads it once.

#: Its number, its pickle, and the arrays of that.
Definition = tuple[int, Any, list[Any]]


def define(item: Any, policy: Policy) -> Definition:
    if (known := _known(item)) is not None:
        return known
    pickler = _Pickler(_FOR_DEFINITIONS)
    data, arrays, _ = pickler.take_apart((item, ALIASES))
    content = policy.share(data) if policy.share and len(data) > _SHARED_BYTES else data
    _made[item] = (definition := (definitions.next_number(), content, arrays)), pickler.checks
    return definition


def defined(number: int, data: Any, arrays: list[Any]) -> Any:
    if (item := _loaded.get(number)) is None:
        item, _ = load(data, arrays, [])
        for oldest in list(_loaded)[:-_MOST_DEFINITIONS]:
            _loaded.pop(oldest, None)
        _loaded[number] = item
    return item


def forget_definitions() -> None:
    """So that a new process gets the globals as they are now, even those changed in place."""
    _made.clear()


def _known(item: Any) -> Definition | None:
    definition, checks = _made.get(item, (None, ()))
    for is_current in checks:
        if not is_current():
            return None
    return definition


def _begin_afresh() -> None:
    global _registering
    _registering = RLock()
    forget_definitions()


_reading = _Reading()
_made = weakref.WeakKeyDictionary[Any, tuple[Definition, Any]]()
_loaded: dict[int, Any] = {}
#: cloudpickle's list of modules to pickle by value is global.
_registering = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_afresh)
