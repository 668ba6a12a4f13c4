"""Containers that stand for something else: an object's pickle, odd keys, a registered class."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from hal._importing import import_late
from hal._native.terms import PLAIN_TYPES, DeviceArray
from hal.errors import HalError


@functools.cache
def pickling() -> Any:
    """The module, which a process that sends only arrays never needs."""
    return import_late("hal.tree.pickling")


class StandIn:
    """Its subclasses are the kinds of such nodes, and have no instances."""

    form: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]

    @classmethod
    def make(cls, children: list[Any]) -> Any:
        raise NotImplementedError


class Pickled(StandIn):
    form, keys = "pickle", ("pickle", "arrays", "buffers")

    @classmethod
    def make(cls, children: list[Any]) -> Any:
        try:
            return pickling().load(*children)
        except MemoryError:
            raise
        except Exception as error:
            raise HalError(
                f"An object could not be unpickled: {type(error).__name__}: {error}. Its class "
                "must be importable in this process, and able to take its own pickle."
            ) from error


class Pairs(StandIn):
    """A dict that has a key which is neither a str nor an int."""

    form, keys = "pairs", ("keys", "values")
    mapping: ClassVar[Any] = dict

    @classmethod
    def make(cls, children: list[Any]) -> Any:
        return cls.mapping(zip(*children, strict=True))


class OrderedPairs(Pairs):
    form, mapping = "ordered pairs", OrderedDict


class Strings(StandIn):
    """An array of objects that are all strings, as ONNX Runtime and pandas have them."""

    form, keys = "strings", ("shape", "items")

    @staticmethod
    def children_of(item: Any) -> tuple[Any, ...] | None:
        """None for any other item."""
        if type(item) is not np.ndarray or item.dtype != object:
            return None
        items = item.ravel().tolist()
        is_text = {str, np.str_}.issuperset(map(type, items))
        return (item.shape, list(map(str, items))) if is_text else None

    @classmethod
    def make(cls, children: list[Any]) -> Any:
        shape, items = children
        if type(items) is not list or not {str}.issuperset(map(type, items)):
            raise ValueError("an array of strings holds something else")
        return np.array(items, object).reshape(shape)


class Registered(StandIn):
    """A subclass has the name of the class that it stands for."""

    form, keys = "registered", ("tree",)
    flatten: ClassVar[Any]
    unflatten: ClassVar[Any]

    @classmethod
    def make(cls, children: list[Any]) -> Any:
        try:
            return cls.unflatten(*children)
        except Exception as error:
            name = type(error).__name__
            raise HalError(f"The unflatten of {cls.__qualname__} raised {name}: {error}") from error


BY_FORM: dict[str, type[StandIn]] = {
    kind.form: kind for kind in (Pickled, Pairs, OrderedPairs, Strings)
}
#: By the class, and by its module and name.
registered: dict[Any, type[Registered]] = {}
#: The classes that go by pickle, whatever they look like.
kept_whole: set[type] = set()


def register(
    cls: type,
    flatten: Callable[[Any], Any] | None = None,
    unflatten: Callable[[Any], Any] | None = None,
) -> None:
    """Say how instances of `cls` travel in trees.

    `flatten(instance)` gives a tree, and `unflatten(tree)` an instance. That needs no pickle, and
    the receiver registers the class too. With neither, the class and its subclasses go by pickle,
    where they would have arrived as a dict, a list, a tuple or an array.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}.")
    if cls in {*PLAIN_TYPES, object, dict, list, tuple, np.ndarray} or issubclass(cls, DeviceArray):
        raise TypeError(f"{cls.__name__} cannot be registered: trees are made of it.")
    if flatten is None and unflatten is None:
        registered.pop(cls, None)
        kept_whole.add(cls)
        return
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError("register takes both flatten and unflatten as functions, or neither.")
    kind = registered_kind(cls.__module__, cls.__qualname__, flatten, unflatten)
    registered[cls] = registered[cls.__module__, cls.__qualname__] = kind


def registered_kind(module: str, name: str, flatten: Any, unflatten: Any) -> type[Registered]:
    members = {"flatten": staticmethod(flatten), "unflatten": staticmethod(unflatten)}
    names = {"__module__": module, "__qualname__": name}
    return type(name.rpartition(".")[2], (Registered,), members | names)
