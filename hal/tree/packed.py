"""The packed form of a tree in a bundle.

Four sections lie end to end: the arrays, the outline, the layout and the values.
"""

import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

from hal._native.terms import KEYS, MalformedError, check_metadata
from hal.errors import CorruptDataError
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, Spec
from hal.tree.outline import decode_outline, encode_outline
from hal.tree.values import decode_values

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
_MOST_REMEMBERED_ITEMS = 2048
_recent: "deque[tuple[object, Plan]]" = deque(maxlen=4)


class Plan:
    """The writer's side: all that trees with the same structure, dtypes and shapes share."""

    __slots__ = ("__weakref__", "description", "forms", "layout", "sizes")

    def __init__(self, flat: Flat, specs: Iterable[Spec]) -> None:
        self.layout = Layout.of(specs)
        try:
            layout = self.layout.encode()
        except TypeError:
            flat.check_dtypes()  # to name the leaf
            raise
        outline, self.forms = encode_outline(flat)
        self.description = outline + layout
        check_metadata(KEYS, len(self.description))
        #: Of the arrays, the outline and the layout.
        self.sizes = (self.layout.nbytes, len(outline), len(layout))


def plan_for(flat: Flat, specs: Iterable[Spec]) -> Plan:
    """A loop that publishes trees of one form makes one plan."""
    if flat.items > _MOST_REMEMBERED_ITEMS:
        return Plan(flat, specs)
    key = flat.node, flat.ties, (specs := tuple(specs))
    for known, plan in _recent.copy():
        if known == key:
            return plan
    plan = Plan(flat, specs)
    # A class may come to be described otherwise, and equal structured dtypes may differ in flags.
    if not plan.forms and not any(dtype.names for dtype, _ in specs):
        _recent.appendleft((key, plan))
    return plan


class Description:
    """The reader's side: an outline and a layout from outside, checked against each other."""

    __slots__ = ("_subject", "layout", "outline", "value_count")

    def __init__(self, subject: str, outline: bytes, layout: bytes, allow_pickle: bool) -> None:
        self._subject = subject
        try:
            self.layout = Layout.decode(layout)
            self.outline, array_count, self.value_count = decode_outline(outline, allow_pickle)
            if array_count != self.layout.count:
                raise ValueError(f"it has {self.layout.count} arrays, not {array_count}")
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
        return damaged(self._subject, error)


def damaged(subject: str, error: Exception) -> CorruptDataError:
    reason = error if type(error) in (ValueError, MalformedError) else repr(error)
    return CorruptDataError(f"{subject} has a description that is not valid: {reason}.")
