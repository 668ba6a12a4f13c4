"""The leaves of a message that do not travel in its slot.

Each leaves an empty array in its place, and is described by a tuple: what it is, its index among
the message's arrays, and its details. `ledger` adds what a link needs, and `resolver` reads them.
"""

import functools
import math
import weakref
from collections.abc import Container, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal._facade import inner_of
from hal._native import Packer, address_of
from hal._native.terms import untie
from hal.ipc.references.remote import Kept, RemoteObject, Token, token_of
from hal.plugin import Export
from hal.tree.arrays import Array, DeviceArray
from hal.tree.flatten import Flat, Pickling, place_of_leaf
from hal.tree.kinds import Strings, pickling
from hal.tree.mappings import MOST_MAPPINGS, Mapping, mapping_of, sendable
from hal.tree.messages import describer

# A worker that never sees a tensor need not import `hal.device`.
if TYPE_CHECKING:
    from hal.device.tensor import Tensor
    from hal.engine.memory import Engine
    from hal.engine.storage import View
    from hal.ipc.references.lending import Loan

#: What a leaf may be. FROZEN is a bundle's array that had to be copied.
ARRAY, FROZEN, TENSOR, KEPT, HANDLE, EXPORT = range(6)
#: What it may lie in.
BUNDLE, SHARED, DEVICE = range(3)
#: In place of the kind of a bundle's tensor.
READ_ONLY = "read-only"
#: In place of a tensor's order, before its strides.
STRIDES = "strides"

#: Each definition in shared memory uses a file descriptor.
_MOST_SHARED_DEFINITIONS = 16
_shared_definitions = weakref.WeakValueDictionary[int, Any]()
_PLACEHOLDER = np.empty(0, np.uint8)


class Exported:
    """A leaf that carries an export as it is, for an isolated device's hooks."""

    def __init__(self, export: Export) -> None:
        self.export = export


class _Opaque:
    def __init__(self, item: object) -> None:
        self.item = item

    def place(self) -> Hashable:
        return id(self.item)


_OPAQUE = Kept, RemoteObject, Exported


def _as_leaf(item: object) -> DeviceArray[Any] | None:
    return DeviceArray(_Opaque(item)) if isinstance(item, _OPAQUE) else None


def _place_and_access(leaf: Any) -> Hashable:
    """A copy arrives writable whatever it was, but a reference keeps its flag."""
    mapping = type(leaf) is np.ndarray and mapping_of(leaf)
    return place_of_leaf(leaf), bool(mapping and mapping.export and leaf.flags.writeable)


class Source(NamedTuple):
    """Memory that leaves lie in."""

    kind: int
    #: The peer is told to let go of the memory once this object has been collected.
    life: Any
    #: None if the link was thought to have shared it already.
    export: Export | None
    #: What must be kept until the peer has let go.
    hold: object = None


class References:
    def __init__(self) -> None:
        self.leaves: list[tuple[Any, ...]] = []
        #: By a number that no other memory of this process has.
        self.sources: dict[int, Source] = {}
        #: By index: tensors until they are lent or given, and then the rest.
        self.tensors: dict[int, Tensor] = {}
        self.objects: dict[int, Kept | Token | Exported] = {}
        self.devices: list[Any] = []
        self.events: list[tuple[str, str]] = []
        self._loans: list[Loan] = []

    @classmethod
    def taken_from(cls, flat: Flat, known: Container[int]) -> "References | None":
        """Leave an empty array in the place of each.

        `known` has the sources that the link has shared, which saves exporting them.
        """
        if flat.ties is not None:
            flat.arrays, flat.ties = untie(flat.leaves, _place_and_access)
        found, arrays = cls(), flat.arrays
        for index, leaf in enumerate(arrays):
            if type(leaf) is np.ndarray:
                mapping = leaf.base is not None and mapping_of(leaf)
                if not (mapping and found._add_array(index, leaf, mapping, known)):
                    continue
            elif hasattr(inner := inner_of(leaf), "storage"):
                _check_tensor(inner, flat, index)
                found.tensors[index] = leaf
            elif isinstance(inner, _Opaque):
                item: Any = inner.item
                found.objects[index] = token_of(item) if type(item) is RemoteObject else item
            else:
                inner.check_host_access("sent", flat.path(index))
            arrays[index] = _PLACEHOLDER
        return found if found.leaves or found.tensors or found.objects else None

    def _add_array(self, index: int, array: Array, mapping: Mapping, known: Container[int]) -> bool:
        if mapping.export is None or not array.size or array.dtype.hasobject:
            return False
        number = mapping.serial
        if number not in self.sources:
            has_room = len(self.sources) < MOST_MAPPINGS
            export = mapping.export() if has_room and number not in known else None
            if export is None and not (has_room and number in known):
                if not (mapping.is_constant or has_room):
                    raise ValueError(
                        f"A call can carry {MOST_MAPPINGS} shared arrays and bundles, with any "
                        "number of views of each. Make one large array, and pass parts of it."
                    )
                if not array.flags.writeable:
                    self.leaves.append((FROZEN, index))
                return False
            self.sources[number] = Source(
                BUNDLE if mapping.is_constant else SHARED, mapping, export
            )
        offset = address_of(array) - mapping.address
        layout = array.dtype, array.shape, array.strides, array.flags.writeable
        self.leaves.append((ARRAY, index, number, offset, *layout))
        return True

    def hand_over(self, is_loan: bool, by_event: bool = False, deadline: float = math.inf) -> None:
        """Wait for the tensors, and lend them or copy them, until `take_back`."""
        groups: dict[Engine, dict[int, Tensor]] = {}
        for index, tensor in self.tensors.items():
            groups.setdefault(inner_of(tensor).storage.engine, {})[index] = tensor
        self.tensors = {}
        # In one order, or two calls could each hold a device's tensors that the other waits for.
        for engine in sorted(groups, key=id) if len(groups) > 1 else groups:
            tensors, name = list(groups[engine].values()), engine.info.id
            self._loans.append(loan := _loan_class()(engine))
            views = list(map(inner_of, tensors))
            places = loan.lend(views, by_event, deadline) if is_loan else loan.give(views)
            for index, view, place in zip(groups[engine], views, places):
                number, offset = -1, 0
                if place is not None:
                    life, offset = place
                    memory = life.exportable
                    number = memory.serial
                    self.sources[number] = Source(DEVICE, life, memory.export, memory)
                self.leaves.append((TENSOR, index, number, offset, *_form_of(view), name))
            self.devices.append(tensors[0].device)
            if loan.event_token is not None:
                self.events.append((name, loan.event_token.hex()))

    def take_back(self, is_returned: bool, is_exposed: bool = False) -> None:
        """It may be called again after Ctrl-C, or by two threads."""
        for loan in self._loans:
            loan.end(is_returned, is_exposed)
        self._loans = []
        self.sources, self.objects, self.devices = {}, {}, []


class _WithoutPickles(Flat):
    __slots__ = ()
    leaves_process = True
    remedy = "To send it as a pickle, pass allow_pickle=True on both sides."

    def as_object(self, item: Any, reason: str | None) -> tuple[Any, Any, Any]:
        if (children := Strings.children_of(item)) is None:
            return super().as_object(item, reason)
        return Strings, Strings.keys, children


class _ForCalls(Pickling):
    __slots__ = ()
    #: The origin of the process that will read it, if that is known.
    receiver: str | None = None

    def dump(self, item: Any) -> Any:
        return pickling().dump(item, pickling().Policy(True, is_reference, share, self.receiver))


def is_reference(item: object) -> bool:
    return isinstance(item, _OPAQUE) or (
        isinstance(item, DeviceArray) and hasattr(inner_of(item), "storage")
    )


def share(data: bytes) -> Array | bytes:
    from hal.shared.arrays import shared_array

    if len(_shared_definitions) >= _MOST_SHARED_DEFINITIONS:
        return data
    (array := shared_array(len(data), np.uint8))[:] = np.frombuffer(data, np.uint8)
    _shared_definitions[id(array)] = array
    return array


def _packer_of(walk: type[Flat]) -> Packer:
    return Packer(walk, describer, _as_leaf, sendable, References.taken_from)


def packer_for_parent(origin: str) -> Packer:
    return _packer_of(type("Flat", (_ForCalls,), {"__slots__": (), "receiver": origin}))


#: Each packs a call's arguments or its result. They are by whether pickles are allowed.
packers = {
    False: _packer_of(_WithoutPickles),
    True: _packer_of(_ForCalls),
}


@functools.cache
def _loan_class() -> "type[Loan]":
    from hal.ipc.references.lending import Loan

    return Loan


def _check_tensor(view: "View", flat: Flat, index: int) -> None:
    storage = view.storage
    if storage.freed or storage.engine.refusal is not None:
        view.check_live(flat.path(index))
    if storage.linked is not None:
        raise TypeError(
            f"{flat.path(index)} is an index table, whose addresses mean nothing in another "
            "process. Pass its tensors, and make a table there."
        )
    if "hal_export" not in storage.engine.hooks.present:
        raise TypeError(
            f"{flat.path(index)} is on {storage.engine.info.id}, which cannot share memory between "
            "processes. Pass its .numpy() instead."
        )


def _form_of(view: "View") -> tuple[Any, ...]:
    """Return its dtype, shape, kind, and order or strides. `Bounded(n)` is written as `~n`."""
    kind = READ_ONLY if view.is_read_only() else view.storage.kind
    if view.arrangement is None:
        return view.dtype, view.shape, kind, "C"
    if view.is_strided:
        return view.dtype, view.shape, kind, (STRIDES, view.strides)
    spec = view.spec()
    shape = tuple(size if isinstance(size, int) else ~size.bound for size in spec.shape)
    return spec.dtype, shape, kind, spec.order
