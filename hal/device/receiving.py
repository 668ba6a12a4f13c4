"""Tensors from another process: borrowed until the reply, or copied out of an arena."""

from typing import Any

import numpy as np

from hal.device.arranged import is_plain, tensor_for
from hal.device.backlog import Entry
from hal.device.commands import issue, wait_for_others
from hal.device.context import Block, Context, Span
from hal.device.device import Device
from hal.device.exportable import copy_now, wait_for_users
from hal.device.selection import device_for
from hal.device.spec import Bounded, TensorSpec
from hal.device.tensor import Claim, Tensor
from hal.errors import CorruptDataError
from hal.plugin import Export, Kind
from hal.tree.arrays import Shape


class Imported:
    """Another process's allocation, which is opened on whichever device comes to need it."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._opened: tuple[Context, Block] | None = None

    def block_on(self, context: Context) -> Block:
        if self._opened is None or self._opened[0] is not context or context.refusal is not None:
            self._opened = None
            with context.lock:
                context.check_open()
                if "hal_import" not in context.hooks.present:
                    raise TypeError(f"{context.info.id} cannot take another process's tensors.")
                self._opened = (
                    context,
                    context.adopt(context.hooks.hal_import(self._export), self._export),
                )
        return self._opened[1]


class Arrival:
    """Where a tensor lies in another process's memory. A bound comes as its complement."""

    def __init__(
        self, name: str, offset: int, dtype: np.dtype[Any], shape: Shape, kind: Kind, order: Any
    ) -> None:
        self._name, self._offset = name, offset
        sizes = [size if size >= 0 else Bounded(~size) for size in shape]
        self._spec = spec = TensorSpec(sizes, dtype, kind, order or "C")
        self._is_plain = is_plain(spec)

    def tensor(self, device: Device | None, source: Imported | None) -> Tensor:
        """`device` is the one that is preferred, of those with its id."""
        if device is None or device._context.refusal is not None:
            device = device_for(self._name)
        offset, spec = self._offset, self._spec
        block = None if source is None else source.block_on(device._context)
        claim = Claim(device, spec.kind, block)
        if self._is_plain:
            tensor = Tensor(claim, offset, spec.dtype, spec.shape)  # type: ignore[arg-type]
        else:
            tensor = tensor_for(claim, offset, spec)
        if offset < 0 or offset + tensor._nbytes > (0 if block is None else block.nbytes):
            raise CorruptDataError("A tensor that arrived lies outside its memory.")
        return tensor


def follow_event(device: Device, token: bytes, tensors: list[Tensor]) -> None:
    """Order every use of the borrowed tensors after their lender's event."""
    context = device._context
    spans = _spans_of(tensors)
    with context.lock:
        context.check_open()
        if "hal_import_event" not in context.hooks.present:
            raise TypeError(
                f"A worker must open {context.info.id} without isolated= to borrow on it."
            )
        event = context.hooks.hal_import_event(token)
        issue(context.exchange_timeline(), (), spans, "hal_wait", (event,))


def give_back(tensors: list[Tensor]) -> None:
    """Wait until this process is done with borrowed tensors. Raises the failure of a writer."""
    groups: dict[Context, list[Span]] = {}
    for tensor in tensors:
        claim = tensor._claim
        if claim.lent is not None and not claim.context.closed:
            groups.setdefault(claim.context, []).append(claim.lent)
        claim.lent = None
        claim.free()
    for context, spans in groups.items():
        try:
            if context.shares.live:
                wait_for_others(context, context.default_timeline(), (), spans)
            if context.backlog.lanes:
                context.backlog.with_turn(None, Entry(lambda: None, (), spans))
            wait_for_users(context, spans, True, may_skip=False)
        except Exception:
            # The next loan starts afresh, so a failure must not stay with these bytes.
            for span in spans:
                _wait_and_forget(context, span)
            raise


def _wait_and_forget(context: Context, span: Span) -> None:
    block, start, stop = span
    with context.lock:
        users = block.conflicts(start, stop, True)
    context.wait_for_all(users)
    with context.lock:
        block.note_write(start, stop, {})


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors into their devices' own memory, and wait, so that their sender may go on."""
    copies = []
    for tensor in tensors:
        context, spec, nbytes = tensor._claim.context, tensor.spec, tensor.nbytes
        block = context.allocate(nbytes, spec.kind) if nbytes else None
        copies.append(tensor_for(Claim(tensor.device, spec.kind, block), 0, spec))
        if block is not None and (source := tensor._span()):
            with context.lock:
                context.check_open()
                copy_now(context, source, (block, 0, nbytes))
    for copy in copies:
        wait_for_users(copy._claim.context, _spans_of([copy]), False, may_skip=False)
    return copies


def _spans_of(tensors: list[Tensor]) -> list[Span]:
    return [span for tensor in tensors if (span := tensor._span())]
