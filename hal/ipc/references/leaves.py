"""The leaves of a message that do not travel in its slot.

Each leaves an empty array in its place, and is described by a tuple: what it is, its index among
the message's arrays, and its details. `ledger` adds what a link needs, and `resolver` reads them.
"""

import functools
import math
from collections.abc import Container, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal._native import Packer, address_of
from hal._native.terms import untie
from hal.ipc.references.remote import Kept, RemoteObject, Token
from hal.plugin import Export
from hal.tree.arrays import Array, DeviceArray
from hal.tree.flatten import Flat, place_of_leaf
from hal.tree.mappings import Mapping, mapping_of, sendable
from hal.tree.messages import describer

# A worker that never sees a tensor need not import `hal.device`.
if TYPE_CHECKING:
    from hal.device.context import Context
    from hal.device.lending import Loan
    from hal.device.tensor import Tensor

#: What a leaf may be. FROZEN is a bundle's array that had to be copied.
ARRAY, FROZEN, TENSOR, KEPT, HANDLE, EXPORT = range(6)
#: What it may lie in.
BUNDLE, SHARED, DEVICE = range(3)

_MOST_MAPPINGS = 64
_PLACEHOLDER = np.empty(0, np.uint8)


class Exported:
    """A leaf that carries an export as it is, for an isolated device's hooks."""

    def __init__(self, export: Export) -> None:
        self.export = export


class _Opaque(DeviceArray):
    def __init__(self, item: object) -> None:
        self.item = item

    def _place(self) -> Hashable:
        return id(self.item)


_OPAQUE = Kept, RemoteObject, Exported


def _as_leaf(item: object) -> DeviceArray | None:
    return _Opaque(item) if isinstance(item, _OPAQUE) else None


def _place_and_access(leaf: Any) -> Hashable:
    """A copy arrives writable whatever it was, but a reference keeps its flag."""
    mapping = type(leaf) is np.ndarray and mapping_of(leaf)
    return place_of_leaf(leaf), bool(mapping and mapping.export and leaf.flags.writeable)


class Source(NamedTuple):
    """Memory that leaves lie in."""

    kind: int
    #: Its death means that the peer should let go.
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
            elif hasattr(leaf, "_claim"):
                _check_tensor(leaf, flat, index)
                found.tensors[index] = leaf
            elif isinstance(leaf, _Opaque):
                item: Any = leaf.item
                found.objects[index] = item._live_token() if type(item) is RemoteObject else item
            else:
                leaf._check_host_access("sent", flat.path(index))
            arrays[index] = _PLACEHOLDER
        return found if found.leaves or found.tensors or found.objects else None

    def _add_array(self, index: int, array: Array, mapping: Mapping, known: Container[int]) -> bool:
        if mapping.export is None or not array.size or array.dtype.hasobject:
            return False
        number = mapping.serial
        if number not in self.sources:
            has_room = len(self.sources) < _MOST_MAPPINGS
            export = mapping.export() if has_room and number not in known else None
            if export is None and not (has_room and number in known):
                if not (mapping.is_constant or has_room):
                    raise ValueError(
                        f"A call can carry {_MOST_MAPPINGS} shared arrays and bundles, with any "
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
        groups: dict[Context, dict[int, Tensor]] = {}
        for index, tensor in self.tensors.items():
            groups.setdefault(tensor._claim.context, {})[index] = tensor
        self.tensors = {}
        # In one order, or two calls could each hold a device's tensors that the other waits for.
        for context in sorted(groups, key=id) if len(groups) > 1 else groups:
            tensors, name = list(groups[context].values()), context.info.id
            self._loans.append(loan := _loan_class()(context))
            places = loan.lend(tensors, by_event, deadline) if is_loan else loan.give(tensors)
            for (index, tensor), place in zip(groups[context].items(), places):
                number, offset = -1, 0
                if place is not None:
                    life, offset = place
                    memory = life.exportable
                    number = memory.serial
                    self.sources[number] = Source(DEVICE, life, memory.export, memory)
                self.leaves.append((TENSOR, index, number, offset, *_form_of(tensor), name))
            self.devices.append(tensors[0]._claim.device)
            if loan.event_token is not None:
                self.events.append((name, loan.event_token.hex()))

    def take_back(self, is_returned: bool, is_exposed: bool = False) -> None:
        """It may be called again after Ctrl-C, or by two threads."""
        for loan in self._loans:
            loan.end(is_returned, is_exposed)
        self._loans = []
        self.sources, self.objects, self.devices = {}, {}, []


#: Packs a call's arguments or its result.
packer = Packer(Flat, describer, _as_leaf, sendable, References.taken_from)


@functools.cache
def _loan_class() -> "type[Loan]":
    from hal.device.lending import Loan

    return Loan


def _check_tensor(tensor: "Tensor", flat: Flat, index: int) -> None:
    claim = tensor._claim
    if claim.freed or claim.context.refusal is not None:
        tensor._check_live(flat.path(index))
    if claim.linked is not None:
        raise TypeError(
            f"{flat.path(index)} is an index table, whose addresses mean nothing in another "
            "process. Pass its tensors, and make a table there."
        )
    if "hal_export" not in claim.context.hooks.present:
        raise TypeError(
            f"{flat.path(index)} is on {claim.context.info.id}, which cannot share memory between "
            "processes. Pass its .numpy() instead."
        )


def _form_of(tensor: "Tensor") -> tuple[Any, ...]:
    """Its dtype, shape, kind and order. A bound is written as its complement."""
    if tensor._arrangement is None:
        return tensor._dtype, tensor._shape, tensor._claim.kind, "C"
    spec = tensor.spec
    shape = tuple(size if isinstance(size, int) else ~size.bound for size in spec.shape)
    return spec.dtype, shape, spec.kind, spec.order
