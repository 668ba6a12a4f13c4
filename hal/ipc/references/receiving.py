"""Tensors from another process: borrowed until the reply, or copied out of an arena."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.selection import device_for
from hal.device.tensor import Tensor
from hal.engine.arranged import is_plain, view_for
from hal.engine.backlog import Entry
from hal.engine.blocks import Block, Span
from hal.engine.exportable import (
    copy_now,
    hand_over,
    import_block,
    take_over,
    wait_for_users,
    wait_to_hand_over,
)
from hal.engine.memory import Engine
from hal.engine.queue import Queue, issue
from hal.engine.spec import Bounded, TensorSpec
from hal.engine.storage import Storage, View
from hal.engine.strided import StridedView
from hal.errors import CorruptDataError, HalError
from hal.ipc.references.leaves import READ_ONLY, STRIDES
from hal.plugin import Export, reach_of
from hal.tree.arrays import Shape


class Imported:
    """Another process's allocation, which is opened on whichever device comes to need it."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._opened: tuple[Engine, Block] | None = None

    def block_on(self, engine: Engine) -> Block:
        if self._opened is None or self._opened[0] is not engine or engine.refusal is not None:
            self._opened = None
            self._opened = engine, import_block(engine, self._export, self._export)
        return self._opened[1]


class Arrival:
    """Where a tensor lies in another process's memory. In `shape`, `~n` means `Bounded(n)`."""

    def __init__(
        self, name: str, offset: int, dtype: np.dtype[Any], shape: Shape, kind: Any, order: Any
    ) -> None:
        self._name, self._offset, self._is_read_only = name, offset, kind == READ_ONLY
        kind = "device" if self._is_read_only else kind
        sizes = [size if size >= 0 else Bounded(~size) for size in shape]
        self._strides: Shape | None = None
        if order and order[0] == STRIDES:
            self._strides, order = tuple(map(operator.index, order[1])), "C"
            if len(self._strides) != len(shape) or min(shape) < 1 or not dtype.itemsize:
                raise ValueError("a tensor's strides do not suit its shape")
        self._spec = spec = TensorSpec(sizes, dtype, kind, order or "C")
        self._is_plain = is_plain(spec)

    def tensor(self, device: Device | None, source: Imported | None) -> Tensor:
        """`device` is the one that is preferred, of those with its id."""
        if device is None or inner_of(device).refusal is not None:
            device = device_for(self._name)
        offset, spec = self._offset, self._spec
        block = None if source is None else source.block_on(inner_of(device))
        if block is not None and self._is_read_only:
            block = _read_only_alias(inner_of(device), block)
        storage = Storage(inner_of(device), spec.kind, block)
        if (strides := self._strides) is not None:
            start, stop = reach_of(0, spec.dtype, spec.bounds, strides)
            view: View = StridedView(storage, offset - start, spec.dtype, spec.bounds, strides)
        elif self._is_plain:
            view = View(storage, offset, spec.dtype, spec.shape)  # type: ignore[arg-type]
        else:
            view = view_for(storage, offset, spec)
        nbytes = view.nbytes if strides is None else stop - start
        if offset < 0 or offset + nbytes > (0 if block is None else block.nbytes):
            raise CorruptDataError("A tensor that arrived lies outside its memory.")
        return Tensor(device, view)


def _read_only_alias(engine: Engine, block: Block) -> Block:
    """Return a read-only block over the same memory. Other tensors in it must stay writable."""
    with engine.lock:
        engine.check_open()
        piece = engine.allocator.adopt(block.memory, block, is_alias=True)
        (alias := Block(engine, piece, block.nbytes)).is_constant = True
        return alias


def follow_event(device: Device, token: bytes, tensors: list[Tensor]) -> None:
    """Order every use of the borrowed tensors after their lender's event."""
    engine = inner_of(device)
    if not (spans := _spans_of(tensors)):
        return
    with engine.lock:
        engine.check_open()
        if "hal_import_event" not in engine.hooks.present:
            raise TypeError(
                f"A worker must open {engine.info.id} without isolated= to borrow on it."
            )
        # Dropped under the lock, so that the backend is rid of it by the next record, and so
        # before the reply. After that, the lender may destroy its own.
        timeline, import_event = engine.exchange_timeline(), engine.hooks.hal_import_event
        issue(timeline, [], spans, "hal_wait", (import_event(token),))


def borrow(tensors: list[Tensor]) -> Callable[[], None]:
    """Return what gives them back, which must be called even if they have been freed."""
    return functools.partial(_give_back, tensors, _by_engine(tensors))


def take(tensors: list[Tensor]) -> None:
    """Before their first use, and after their lender's event."""
    for engine, spans in _by_engine(tensors).items():
        take_over(engine, spans)


def _by_engine(tensors: list[Tensor]) -> dict[Engine, list[Span]]:
    groups: dict[Engine, list[Span]] = {}
    for view in map(inner_of, tensors):
        if span := view.span():
            groups.setdefault(view.storage.engine, []).append(span)
    return groups


def _give_back(tensors: list[Tensor], groups: dict[Engine, list[Span]]) -> None:
    """Wait until this process is done with them. Raises the failure of a writer."""
    for tensor in tensors:
        tensor.free()
    while groups:
        engine, spans = groups.popitem()
        if engine.closed:
            continue
        try:
            if engine.shares.live:
                Queue(engine, engine.default_timeline()).wait_for_others((), spans)
            if engine.backlog.lanes:
                engine.backlog.with_turn(None, Entry(lambda: None, (), spans))
            wait_to_hand_over(engine, spans)
            _hand_back(engine, spans)
        except Exception:
            # The next loan starts afresh, so a failure must not stay with these bytes.
            for span in spans:
                _wait_and_forget(engine, span)
            with contextlib.suppress(HalError):
                _hand_back(engine, spans)
            raise


def _hand_back(engine: Engine, spans: list[Span]) -> None:
    if handed := hand_over(engine, spans):
        wait_for_users(engine, handed, False, may_skip=False)


def _wait_and_forget(engine: Engine, span: Span) -> None:
    with engine.lock:
        users = span.conflicts(True)
    engine.wait_for_all(users)
    with engine.lock:
        span.block.note(span.start, span.stop, {}, True)


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors into their devices' own memory, and wait, so that their sender may go on."""
    take(tensors)
    copies = []
    for tensor in tensors:
        view = inner_of(tensor)
        engine, kind, source = view.storage.engine, view.storage.kind, view.span()
        block = None if source is None else engine.allocate(source.nbytes, kind)
        offset = 0 if source is None else view.offset - source.start
        copies.append(Tensor(tensor.device, view.at(Storage(engine, kind, block), offset)))
        if block is not None and source is not None:
            with engine.lock:
                engine.check_open()
                copy_now(engine, source, block.whole())
    for copy in copies:
        wait_for_users(inner_of(copy.device), _spans_of([copy]), False, may_skip=False)
    return copies


def _spans_of(tensors: list[Tensor]) -> list[Span]:
    return [span for tensor in tensors if (span := inner_of(tensor).span())]
