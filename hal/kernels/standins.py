"""Copies that stand in for the tensors which a launch cannot bind where they lie."""

from collections.abc import Hashable
from typing import Any, TypeAlias

from hal.engine.arranged import view_for
from hal.engine.items import copy_items
from hal.engine.queue import Queue
from hal.engine.spec import TensorSpec
from hal.engine.storage import View, new_view
from hal.engine.strided import may_overlap
from hal.tree.arrays import Shape

_Key: TypeAlias = tuple[Hashable, Shape | None]


class StandIns:
    """Those of one launch."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        #: Each tensor and its stand-in, by where the tensor lies and the order that it is put in.
        self._pairs: dict[_Key, tuple[View, View]] = {}
        self._written: dict[_Key, None] = {}

    def add(self, view: View, order: Shape | None, is_written: bool) -> View:
        """Return the view's stand-in. That of a view with strides is in `order`, or in C order."""
        order = (order or tuple(range(len(view.shape)))) if view.is_strided else None
        key = _place(view), order
        if key not in self._pairs:
            storage = new_view(self._queue.engine, view.dtype, view.shape, "storage").storage
            if view.is_strided:
                spare = view_for(storage, 0, TensorSpec(view.shape, view.dtype, order=order))
            else:
                spare = view.at(storage, 0)
            self._pairs[key] = view.kept(), spare
        if is_written:
            self._written[key] = None
        original, spare = self._pairs[key]
        return spare if original.is_strided else view.at(spare.storage, 0)

    def fill(self, written: list[Any]) -> None:
        """`written` are all of the views in `writes`, as they are bound or given to `add`."""
        linked = [span for each in written for span in (each.storage.linked or ((), ()))[1]]
        for key in self._written:
            view = self._pairs[key][0]
            span = view.span()
            assert span is not None
            others = [each for each in written if _place(each) != key[0]]
            others += [view for other in self._written if other != key and other[0] == key[0]]
            if any(may_overlap(view, each) for each in others) or any(map(span.overlaps, linked)):
                raise ValueError(
                    f"Two tensors in writes= overlap, where {self._queue.engine.info.id} cannot "
                    "bind them in place. Pass one tensor that covers both."
                )
        for original, spare in self._pairs.values():
            copy_items(self._queue, original, spare)

    def copy_back(self) -> None:
        for key in self._written:
            original, spare = self._pairs[key]
            copy_items(self._queue, spare, original)


def _place(view: View) -> Hashable:
    span = view.span()
    if span is None or not view.is_strided:
        return span and (span.block, span.start, span.stop)
    return span.block, view.offset, view.dtype, view.shape, view.strides
