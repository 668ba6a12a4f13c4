"""Turning the references in a message into arrays, tensors and objects."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.errors import ClosedError, CorruptDataError
from hal.ipc.references.leaves import (
    ARRAY,
    BUNDLE,
    DEVICE,
    EXPORT,
    FROZEN,
    HANDLE,
    KEPT,
    SHARED,
    TENSOR,
    Exported,
)
from hal.ipc.references.ledger import FORGET, READ, RELEASE, Ledger
from hal.ipc.references.remote import Token
from hal.plugin import Descriptor, Export, reach_of
from hal.plugin.discovery import host_hooks
from hal.shared.arrays import bundle_bytes, import_shared
from hal.tree.dtypes import decode_dtype
from hal.tree.packed import MALFORMED
from hal.tree.text import from_json

# A worker that never sees a tensor need not import `hal.device`.
if TYPE_CHECKING:
    from hal.device.tensor import Tensor

_CACHED_BYTES = 4096


@functools.cache
def _receiving() -> Any:
    from hal.ipc.references import receiving

    return receiving


_OPENERS: dict[int, Callable[[Export], Any]] = {
    BUNDLE: lambda export: bundle_bytes(host_hooks().hal_follow(export)),
    SHARED: import_shared,
    DEVICE: lambda export: _receiving().Imported(export),
}


class Resolver:
    def __init__(self, ledger: Ledger, objects: dict[int, object] | None) -> None:
        self._ledger = ledger
        #: The objects that a server keeps for this client. None on a client's side.
        self._objects = objects
        self._sources: dict[int, Any] = {}
        #: On a client's side, the server's host memory that earlier results still lie in.
        self._in_use = weakref.WeakValueDictionary[int, Any]()
        #: On a server's side, ends the loan of the last message's tensors.
        self.give_back: Callable[[], None] | None = None
        #: On a client's side, makes a handle from a token and the name of a type.
        self.make_handle: Callable[[Token, str], object] | None = None

    def open(self, text: bytes, descriptors: Sequence[Descriptor]) -> Callable[[list[Any]], None]:
        """Act on a parcel's news, and return what replaces the placeholders among its arrays."""
        try:
            news, new, leaves, events = (_cached if len(text) < _CACHED_BYTES else _parse)(text)
        except MALFORMED as error:
            raise _damaged(error) from error
        objects = self._objects
        sources = {} if objects is None else self._sources
        for what, number in news:
            if what == FORGET:
                sources.pop(number, None)
            elif what == RELEASE and objects is not None:
                objects.pop(number, None)
        for number, kind, token, place in new:
            if number not in sources:
                if (source := self._in_use.get(number)) is None:
                    source = _OPENERS[kind](_export(token, place, descriptors))
                    if objects is None and kind != DEVICE:
                        self._in_use[number] = source
                sources[number] = source
        return functools.partial(self._resolve, leaves, events, sources, descriptors)

    def _resolve(
        self,
        leaves: list[tuple[Any, ...]],
        events: Any,
        sources: dict[int, Any],
        descriptors: Sequence[Descriptor],
        arrays: list[Any],
    ) -> None:
        objects = self._objects
        tensors: dict[int, Tensor] = {}
        try:
            for what, index, *details in leaves:
                if what == TENSOR:
                    number, name, make = details
                    device = self._ledger.devices.get(name) if objects is None else None
                    source = None if number < 0 else sources[number]
                    arrays[index] = tensors[index] = make(device, source)
                elif what == ARRAY:
                    number, end, offset, dtype, shape, strides, is_writable = details
                    if end > len(source := sources[number]):
                        raise ValueError("an array lies outside its memory")
                    arrays[index] = array = np.ndarray(shape, dtype, source, offset, strides)
                    if not is_writable:
                        array.flags.writeable = False
                elif what == FROZEN:
                    arrays[index].flags.writeable = False
                elif what == EXPORT:
                    arrays[index] = Exported(_export(*details, descriptors))  # type: ignore[call-arg]
                else:
                    arrays[index] = self._object(what, *details)
        except MALFORMED as error:
            raise _damaged(error) from error
        if tensors:
            self._take(tensors, events, arrays)

    def close(self) -> None:
        self._sources.clear()
        self.make_handle = self.give_back = None
        if self._objects is not None:
            self._objects.clear()

    def _take(self, tensors: dict[int, "Tensor"], events: Any, arrays: list[Any]) -> None:
        receiving, found = _receiving(), list(tensors.values())
        if self._objects is None:
            self._ledger.tell(READ)  # the server keeps their memory until it hears
            for index, copy in zip(tensors, receiving.copies_of(found)):
                arrays[index] = copy
            return
        self.give_back = receiving.borrow(found)
        for name, token in events:
            if ordered := [tensor for tensor in found if tensor.device.info.id == name]:
                receiving.follow_event(ordered[0].device, token, ordered)
        receiving.take(found)

    def _object(self, what: int, token: int, type_name: str = "") -> object:
        if what == KEPT and self.make_handle is not None:
            return self.make_handle(Token(token, self._ledger), type_name)
        if what != HANDLE or self._objects is None:
            raise ValueError("a leaf is of an unknown kind")
        if token not in self._objects:
            raise ClosedError("The server has no object for a handle in this call. Get a new one.")
        return self._objects[token]


def _export(token: bytes, place: int, descriptors: Sequence[Descriptor]) -> Export:
    return Export(token, descriptors[place] if 0 <= place < len(descriptors) else None)


def _parse(text: bytes) -> tuple[Any, ...]:
    news, new, leaves, events = from_json(text)
    if not {kind for _, kind, _, _ in new} <= _OPENERS.keys():
        raise ValueError("some memory is of an unknown kind")
    return (
        [(what, int(number)) for what, number in news],
        [(int(number), kind, bytes.fromhex(token), int(at)) for number, kind, token, at in new],
        [(what, int(index), *_details(what, *rest)) for what, index, *rest in leaves],
        [(name, bytes.fromhex(token)) for name, token in events],
    )


_cached = functools.lru_cache(maxsize=256)(_parse)


def _details(what: int, *details: Any) -> tuple[Any, ...]:
    if what == TENSOR:
        number, offset, dtype, shape, kind, order, name = details
        arrival = _receiving().Arrival(
            str(name), int(offset), decode_dtype(dtype), shape, kind, order
        )
        return int(number), str(name), arrival.tensor
    if what == ARRAY:
        number, offset, dtype, shape, strides, is_writable = details
        shape, strides = tuple(map(int, shape)), tuple(map(int, strides))
        offset, dtype = int(offset), decode_dtype(dtype)
        # NumPy checks this too, but in numbers that overflow.
        start, end = reach_of(offset, dtype, shape, strides)
        if start < 0 or len(strides) != len(shape) or min(shape, default=1) < 1:
            raise ValueError("an array lies outside its memory")
        return int(number), end, offset, dtype, shape, strides, is_writable
    if what == EXPORT:
        token, place = details
        return bytes.fromhex(token), int(place)
    return (int(details[0]), *map(str, details[1:2])) if details else ()


def _damaged(error: Exception) -> CorruptDataError:
    return CorruptDataError(f"A message refers to something in a way that is not valid: {error!r}.")
