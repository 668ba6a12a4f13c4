"""Where on its device each array of a bundle lies, as docs/formats.md describes it."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from hal._pids import namespace_of
from hal.errors import CorruptDataError, NotFoundError
from hal.plugin import Bytes, Mark
from hal.plugin.discovery import host_hooks
from hal.shared.format import placement_in
from hal.shared.marks import wait_for_mark
from hal.tree.layout import Spec
from hal.tree.packed import MALFORMED, damaged
from hal.tree.text import from_json, to_json

#: No device asks for a coarser alignment of a binding.
_ALIGNMENT = 256
#: Every Vulkan driver allows an allocation of this size. A larger array has one to itself.
_ALLOCATION_BYTES = 1 << 30


class GoneError(NotFoundError):
    """Nobody has a bundle's memory any more, though its description could still be attached."""


class Placement(NamedTuple):
    #: Random text, by which the processes that have its memory are found.
    id: str
    device: str
    #: Each allocation's size, and how many of the arrays it has.
    sizes: list[int]
    counts: list[int]
    #: True if the memory is lost when its holder process ends, even while others have it open.
    is_mortal: bool
    #: The id of its holder, if it has one, and the namespace in which that is so.
    holder: int = 0
    namespace: int = 0

    @classmethod
    def plan(cls, device: str, specs: Sequence[Spec], is_mortal: bool) -> "Placement":
        sizes: list[int] = []
        counts: list[int] = []
        for size in map(_room_for, specs):
            if not sizes or (size and sizes[-1] and sizes[-1] + size > _ALLOCATION_BYTES):
                sizes.append(0)
                counts.append(0)
            sizes[-1] += size
            counts[-1] += 1
        sizes = [max(size, _ALIGNMENT) for size in sizes]
        return cls(os.urandom(12).hex(), device, sizes, counts, is_mortal)

    @classmethod
    def of(cls, data: Bytes, subject: str) -> "Placement | None":
        """None for a bundle that has its arrays itself."""
        if (text := placement_in(data, subject)) is None:
            return None
        try:
            found = cls(**from_json(text))
            kinds = [type(field) for field in (*found, *found.sizes, *found.counts)]
            if kinds != [str, str, list, list, bool, int, int] + [int, int] * len(found.sizes):
                raise ValueError("its placement has a field of the wrong type")
            is_named = found.id.isalnum() and found.device.rpartition(":")[2].isdecimal()
            if not is_named or min([1, *found.sizes, *found.counts]) < 1:
                raise ValueError("its placement has a field that is out of range")
        except MALFORMED as error:
            raise damaged(subject, error) from error
        return found

    def encode(self) -> bytes:
        return to_json(self._asdict())

    def held_by(self, pid: int) -> "Placement":
        return self._replace(holder=pid, namespace=namespace_of())

    @property
    def visible_holder(self) -> int | None:
        return self.holder if self.holder and self.namespace == namespace_of() else None

    def places(self, specs: Sequence[Spec]) -> list[tuple[int, int]]:
        """Each array's allocation and offset. Raises ValueError if they do not fit."""
        if sum(self.counts) != len(specs):
            raise ValueError(f"it places {sum(self.counts)} arrays, not {len(specs)}")
        found: list[tuple[int, int]] = []
        for index, (size, count) in enumerate(zip(self.sizes, self.counts)):
            end = 0
            for spec in specs[len(found) : len(found) + count]:
                found.append((index, end))
                end += _room_for(spec)
            if end > size:
                raise ValueError(f"its arrays need {end} bytes of an allocation of {size}")
        return found


class Claim:
    """Tells whether a name still leads to one bundle on a device."""

    def __init__(self, name: str, id: str) -> None:
        self._name, self._id = name, id
        self._mark: Mark | None = None

    def holds(self) -> bool:
        if (mark := wait_for_mark(self._name, None, 0)) is None or mark == self._mark:
            return mark is not None
        if (data := host_hooks().hal_attach(self._name, False)) is not None:
            with contextlib.suppress(CorruptDataError):
                if (found := Placement.of(data, "")) is not None and found.id == self._id:
                    self._mark = mark
        return mark == self._mark


def _room_for(spec: Spec) -> int:
    nbytes = spec[0].itemsize * math.prod(spec[1])
    return nbytes + -nbytes % _ALIGNMENT
