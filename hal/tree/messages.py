"""A tree as a message: what the core's packing and unpacking leave to Python."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hal._native import Packed, Packer
from hal._native.terms import DICT, Maker, MalformedError
from hal._native.walking import contain
from hal.tree.arrays import to_torch
from hal.tree.dtypes import dtype_from_text, dtype_text
from hal.tree.flatten import Flat, refusing
from hal.tree.packed import MALFORMED
from hal.tree.records import check_class, check_keys, describe_class, maker_of, resolve_class
from hal.tree.text import from_json, to_json
from hal.tree.values import decode_scalar, encode_scalar

_T = TypeVar("_T")
_MOST_CLASS_BYTES = 1 << 20


class _Describer:
    scalar = staticmethod(encode_scalar)

    def __init__(self) -> None:
        self._classes = weakref.WeakKeyDictionary[type, bytes]()

    def dtype(self, dtype: np.dtype[Any], flat: Flat) -> bytes:
        try:
            return dtype_text(dtype)
        except TypeError:
            flat.check_dtypes()  # to name the leaf
            raise

    def record(self, cls: type) -> bytes:
        if (text := self._classes.get(cls)) is None:
            self._classes[cls] = text = to_json(describe_class(cls, pickled=True))
        return text


describer = _Describer()


def _refuse_tensors(flat: Flat, known: object) -> None:
    raise TypeError(f"{flat.label} has a tensor, which only a call's arguments and result can.")


_plain_packer = Packer(refusing(), describer, None, {}, _refuse_tensors)


def pack(tree: Any, label: str) -> Packed:
    """For a message with no references."""
    return _plain_packer.pack(tree, label, None)


def frozen(packed: Packed) -> Packed:
    """A private copy, which no longer refers to its sender's arrays."""
    packed.write(data := np.empty(packed.nbytes, np.uint8), 0)
    return Packed(data)


class Interpreter:
    """One for each sender, whose classes it remembers."""

    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._makers: dict[tuple[bytes, tuple[str | int, ...]], Maker] = {}
        self._class_bytes = 0

    def dtype(self, text: bytes) -> np.dtype[Any]:
        return _checked(dtype_from_text, text)

    def scalar(self, payload: bytes) -> Any:
        return _checked(decode_scalar, payload)

    def record(self, text: bytes, keys: tuple[str | int, ...]) -> Maker:
        if (make := self._makers.get((text, keys))) is None:
            self._class_bytes += len(text)
            if self._class_bytes > _MOST_CLASS_BYTES:
                self._makers, self._class_bytes = {}, 0
            self._makers[text, keys] = make = self._maker(text, keys)
        return make

    def torch(self, array: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            if not self._allow_pickle:
                return array
            import torch  # type: ignore[no-redef]
        # torch would let its user write to a bundle.
        if type(array) is not np.ndarray or not array.flags.writeable:
            raise MalformedError("a torch tensor is read-only, or no array at all")
        try:
            return to_torch(array, torch)
        except MALFORMED as error:
            raise MalformedError(repr(error)) from error

    def _maker(self, text: bytes, keys: tuple[str | int, ...]) -> Maker:
        description = _checked(from_json, text)
        _checked(check_class, description)
        _checked(check_keys, description, list(keys))
        kind = resolve_class(description, self._allow_pickle)
        if kind == DICT:
            return lambda children: contain(DICT, keys, children)
        make = maker_of(kind, keys)
        return lambda children: _checked(make, children)  # it may have no room for a field


def _checked(function: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return function(*arguments)
    except MALFORMED as error:
        raise MalformedError(error if type(error) is ValueError else repr(error)) from error
