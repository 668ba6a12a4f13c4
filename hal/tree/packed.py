"""The packed form of a tree, the same in a bundle and in a call.

Four sections lie end to end: the arrays, the outline, the layout and the values.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Any

from hal.errors import CorruptDataError
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, Spec
from hal.tree.nodes import MAX_METADATA_BYTES, check_metadata
from hal.tree.outline import Outline, encode_outline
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


class Plan:
    """The writer's side: all that trees with the same structure, dtypes and shapes share."""

    __slots__ = ("description", "layout", "nbytes", "sizes")

    def __init__(self, outline: bytes, layout: Layout) -> None:
        """Raises TypeError for a dtype that cannot be stored."""
        self.layout = layout
        self.description = description = outline + layout.encode()
        if (size := len(description)) > MAX_METADATA_BYTES:
            check_metadata("The keys, dtypes and shapes", size)
        #: Of the arrays, the outline and the layout.
        self.sizes = layout.nbytes, len(outline), size - len(outline)
        #: Where the values start.
        self.nbytes = layout.nbytes + size

    @classmethod
    def of(cls, flat: Flat, specs: Iterable[Spec], outline: bytes | None = None) -> "Plan":
        try:
            return cls(outline or encode_outline(flat, for_worker=False), Layout.of(specs))
        except TypeError:
            flat.check_dtypes()  # to name the leaf
            raise


class Description:
    """The reader's side: an outline and a layout from outside, checked against each other."""

    __slots__ = ("_subject", "layout", "outline", "value_count")

    def __init__(
        self,
        subject: str,
        arrays_size: int,
        outline: bytes,
        layout: bytes,
        decode: Callable[[bytes], tuple[Outline, int, int]],
    ) -> None:
        """`decode` is `decode_outline`, with the reader's options."""
        self._subject = subject
        try:
            self.layout = found = Layout.decode(layout)
            if found.nbytes != arrays_size:
                raise ValueError(f"its arrays need {found.nbytes} bytes, not {arrays_size}")
            self.outline, array_count, self.value_count = decode(outline)
            if array_count != found.count:
                raise ValueError(f"it has {found.count} arrays, not {array_count}")
        except MALFORMED as error:
            raise self.damaged(error) from error

    def blocks(self, buffer: Array) -> list[tuple[Array, bool]]:
        try:
            return self.layout.blocks(buffer)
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
