"""The packed form of a tree, the same in a bundle and in a call.

Four sections lie end to end: the arrays, the outline, the layout and the values.
"""

import struct
from collections.abc import Hashable
from typing import Any, TypeVar

from hal.errors import CorruptDataError
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, Spec, spec_of
from hal.tree.outline import decode_outline, encode_outline
from hal.tree.values import decode_values, encode_values

#: What parsing malformed input can raise.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)

_T = TypeVar("_T")


class Cache(dict[Hashable, _T]):
    """Starts afresh when full, so that a hit needs no bookkeeping."""

    _ENTRY_BYTES = 1024
    _CAPACITY_BYTES = 1 << 20
    _used = 0

    def add(self, key: Hashable, value: _T, nbytes: int) -> _T:
        weight = nbytes + self._ENTRY_BYTES
        if self._used + weight > self._CAPACITY_BYTES:
            self.clear()
            self._used = 0
        self._used += weight
        self[key] = value
        return value


class Plan:
    """The writer's side: all that trees with the same structure, dtypes and shapes share."""

    __slots__ = ("description", "layout", "nbytes", "sizes")

    def __init__(self, flat: Flat, specs: tuple[Spec, ...], for_worker: bool) -> None:
        self.layout = Layout.of(specs)
        try:
            layout = self.layout.encode()
        except TypeError:
            flat.check_dtypes()  # to name the leaf
            raise
        outline = encode_outline(flat, for_worker)
        self.description = outline + layout
        #: Of the arrays, the outline and the layout.
        self.sizes = (self.layout.nbytes, len(outline), len(layout))
        #: Where the values start.
        self.nbytes = sum(self.sizes)


_plans: Cache[Plan] = Cache()


def plan_for_bundle(flat: Flat) -> tuple[Plan, bytes]:
    """Return the plan and the values' section."""
    return Plan(flat, tuple(map(spec_of, flat.arrays)), False), encode_values(flat.values)


def plan_for_call(flat: Flat) -> tuple[Plan, bytes]:
    """The same, from a cache: calls repeat their shapes."""
    specs = tuple(map(spec_of, flat.arrays))
    key = (flat.node, specs, flat.ties, tuple(flat.torch) if flat.torch else None)
    plan = _plans.get(key)
    if plan is None:
        plan = Plan(flat, specs, True)
        _plans.add(key, plan, len(plan.description))
    return plan, encode_values(flat.values) if flat.values else b""


class Description:
    """The reader's side: an outline and a layout from outside, checked against each other."""

    __slots__ = ("_subject", "layout", "outline", "value_count")

    def __init__(
        self, subject: str, arrays_size: int, outline: bytes, layout: bytes, allow_pickle: bool
    ) -> None:
        self._subject = subject
        try:
            self.layout = Layout.decode(layout)
            if self.layout.nbytes != arrays_size:
                raise ValueError(f"its arrays need {self.layout.nbytes} bytes, not {arrays_size}")
            self.outline, array_count, self.value_count = decode_outline(outline, allow_pickle)
            if array_count != len(self.layout.offsets):
                raise ValueError(f"it has {len(self.layout.offsets)} arrays, not {array_count}")
        except MALFORMED as error:
            raise self.damaged(error) from error

    def views(self, buffer: Array) -> list[Array]:
        try:
            return self.layout.views(buffer)
        except (OverflowError, ValueError) as error:  # an empty array with an absurd dimension
            raise self.damaged(error) from error

    def values(self, data: bytes) -> list[Any]:
        try:
            values = decode_values(data)
            if len(values) != self.value_count:
                raise ValueError(f"it has {len(values)} values, not {self.value_count}")
        except MALFORMED as error:
            raise self.damaged(error) from error
        return values

    def damaged(self, error: Exception) -> CorruptDataError:
        reason = error if type(error) is ValueError else repr(error)
        return CorruptDataError(f"{self._subject} has a description that is not valid: {reason}.")
