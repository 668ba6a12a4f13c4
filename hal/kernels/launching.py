"""Checking a launch against its kernel and its device, and queueing it."""

import struct
from typing import Any

import numpy as np

from hal._facade import Facade, inner_of
from hal.engine.blocks import Span
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.storage import View, view_of
from hal.errors import ClosedError
from hal.kernels import fitting, grids
from hal.kernels.standins import StandIns
from hal.plugin import Binding

_SCALAR_TYPES = (int, float, np.integer, np.floating)
#: SPIR-V's capability PhysicalStorageBufferAddresses.
_ADDRESSES = 5347
_new_tuple = tuple.__new__


class Launchable:
    """A backend's kernel, with what its launches are checked against.

    `own` is the interface of the form that the backend took, and `other` that of one that it left.
    """

    def __init__(
        self, engine: Engine, value: Any, own: Any, other: Any, signature: Any, order: Any
    ) -> None:
        self.engine, self.value, self.signature = engine, value, signature
        self.interface = interface = own or other
        self.is_elaborate = signature.is_elaborate
        #: What `Device.kernel` was given, as `fitting.as_orders` leaves it.
        self.order = order
        self.pack = interface.scalars.pack if interface else None
        self.follows_addresses = interface is not None and _ADDRESSES in interface.capabilities
        limits = engine.limits
        self.alignment, self.size_step = limits.alignment, limits.size_step
        self.max_binding_bytes = limits.max_binding_bytes
        #: The buffers in the order of a launch's arguments: those that are read, then the rest.
        self.buffers = signature.buffers
        self.read_count = len([buffer for buffer in self.buffers if not buffer.writable])
        #: For each: the dtype that needs no closer look, the least size, and the alignment.
        self.needs = [fitting.needs_of(buffer, limits) for buffer in self.buffers]
        #: For each binding, the launch's argument that it takes, unless those are in order.
        self.picks: list[int] | None = None
        self.max_size: tuple[int, ...] = (1 << 63,) * 3
        if own is not None:
            if list(own.buffers) != self.buffers:
                self.picks = list(map(self.buffers.index, own.buffers))
            x, y, z = zip(limits.max_workgroups, own.workgroup)
            # An invocation's index has 32 bits.
            self.max_size = tuple([min(most * size, 1 << 32) for most, size in (x, y, z)])


def launch(
    queue: Queue,
    given: Any,
    size: Any,
    reads: Any,
    writes: Any,
    scalars: Any,
    groups: Any,
    shared_bytes: Any,
) -> None:
    """It takes the arguments of `Stream.launch`, as the user gave them."""
    engine = queue.engine
    kernel = _kernel_of(given, engine)
    if type(size) is int and groups is None and 0 < size <= kernel.max_size[0]:
        sizes: Any = (size, 1, 1)
    else:
        sizes = grids.sizes_of(queue, kernel, size, groups)
    if type(shared_bytes) is not int or shared_bytes:
        shared_bytes = grids.as_shared_bytes(kernel, shared_bytes)
    views: list[Any]
    if kernel.is_elaborate or isinstance(reads, dict) or isinstance(writes, dict):
        is_plain = False
    else:
        is_plain = _are_numbers(scalars)
    if is_plain:
        views = views_of("reads", reads)
        read_count = len(views)
        views += views_of("writes", writes)
        scalars = _as_scalars(scalars, kernel)
    else:
        views, read_count, scalars = kernel.signature.arrange(engine, reads, writes, scalars)
    is_checked = kernel.interface is not None
    if is_checked and (read_count != kernel.read_count or len(views) != len(kernel.buffers)):
        raise fitting.wrong_count(kernel.buffers, read_count, len(views) - read_count)

    read_spans: list[Span] = []
    written_spans: list[Span] = []
    bindings: list[Binding] = []
    stand_ins = None
    needs_table = kernel.follows_addresses
    for index, view in enumerate(views):
        if view is None:
            continue
        span, nbytes, alignment = view.span_on(engine), view.nbytes, kernel.alignment
        if is_checked:
            dtype, min_bytes, alignment = kernel.needs[index]
            if view.dtype is not dtype or nbytes < min_bytes:
                fitting.check_fit(fitting.label(index, read_count), view, kernel.buffers[index])
        if nbytes > kernel.max_binding_bytes:
            raise ValueError(
                f"{fitting.label(index, read_count)} has {nbytes:,} bytes, but a kernel on "
                f"{engine.info.id} can bind {kernel.max_binding_bytes:,}. Launch on slices of it."
            )
        written = index >= read_count
        if (linked := view.storage.linked) is not None:  # an index table, itself only read
            read_spans += linked[0]
            (written_spans if written else read_spans).extend(linked[1])
            written = needs_table = False
        order = None
        if view.arrangement is not None or kernel.order is not None:
            view, order = fitting.in_order(kernel, view, index, read_count)
            views[index] = view
        if span is None:
            span = engine.allocate(1, "storage").whole()
        elif (
            view.is_strided
            or span.start % alignment
            or (written and span.stop < span.block.nbytes and nbytes % kernel.size_step)
        ):
            fitting.report_copy(kernel, view, fitting.label(index, read_count), alignment)
            stand_ins = stand_ins or StandIns(queue)
            view = stand_ins.add(view, order, written)
            span = view.span_on(engine)
            assert span is not None
        (written_spans if written else read_spans).append(span)
        memory, offset = span.block.memory, span.block.offset + span.start
        fields = memory, offset, nbytes, view.dtype, view.shape, view.strides, written
        bindings.append(_new_tuple(Binding, fields))
    if needs_table:
        raise ValueError(
            "The kernel follows addresses, which only an index table holds, but the launch has "
            "none. Make one with device.transfers.index_table()."
        )
    is_indirect = type(sizes) is not tuple
    if not is_indirect and 0 in sizes:
        engine.check_open()
        return
    if kernel.picks is not None:
        bindings = [bindings[pick] for pick in kernel.picks]

    if stand_ins is not None:
        stand_ins.fill(views[read_count:])
    if is_indirect or shared_bytes:
        if is_indirect:
            sizes = grids.bound(queue, sizes, read_spans)
        arguments: Any = kernel.value, sizes, bindings, scalars, shared_bytes
        queue.submit(read_spans, written_spans, "hal_dispatch", arguments, kernel)
    else:
        arguments = kernel.value, sizes, bindings, scalars
        queue.submit(read_spans, written_spans, "hal_launch", arguments, kernel)
    if stand_ins is not None:
        stand_ins.copy_back()


def spans_of(engine: Engine, reads: Any, writes: Any) -> tuple[list[Span], list[Span]]:
    """What a launch on these tensors would read and write."""
    read: list[Span] = []
    written: list[Span] = []
    for name, tensors, spans in (("reads", reads, read), ("writes", writes, written)):
        for view in views_of(name, tensors):
            span, linked = view.span_on(engine), view.storage.linked
            if linked is not None:
                read += linked[0]
                spans += linked[1]
            if span is not None:
                (spans if linked is None else read).append(span)
    return read, written


def views_of(name: str, tensors: Any) -> list[View]:
    """Those of one tensor, or of a list. A bounded tensor is two: its items, and its sizes."""
    if not isinstance(tensors, (list, tuple)):
        if view_of(tensors) is None:
            raise TypeError(
                f"{name} must be a Tensor, or a list or dict of them, not {type(tensors).__name__}."
            )
        tensors = (tensors,)
    found: list[View] = []
    for index, tensor in enumerate(tensors):
        view = view_of(tensor)
        if view is None:
            raise TypeError(
                f"{name}[{index}] must be a Tensor, not {type(tensor).__name__}. "
                "Put arrays on the device first, and give numbers as scalars=."
            )
        if view.sizes is None:
            found.append(view)
        else:
            found += view.padded(), view.sizes
    return found


def _are_numbers(scalars: Any) -> bool:
    if not isinstance(scalars, (tuple, list)):
        return False
    for scalar in scalars:  # noqa: SIM110 (compiled, a loop is quicker)
        if not isinstance(scalar, _SCALAR_TYPES):
            return False
    return True


def _as_scalars(given: Any, kernel: Launchable) -> tuple[Any, ...]:
    scalars = tuple(given)
    if kernel.pack is not None:
        try:
            kernel.pack(*scalars)
        except (struct.error, OverflowError, TypeError) as error:
            raise ValueError(
                f"The kernel's scalars are ({', '.join(kernel.interface.scalar_names)}), "
                f"which {scalars} do not fit: {error}."
            ) from None
    return scalars


def _kernel_of(given: object, engine: Engine) -> Launchable:
    inner = inner_of(given) if isinstance(given, Facade) else False
    if inner is None:
        raise ClosedError("The kernel has been freed.")
    if not isinstance(inner, Launchable):
        raise TypeError(f"launch takes a kernel from Device.kernel(), not {given!r}.")
    kernel = inner
    if kernel.engine is not engine:
        raise ValueError(f"{given!r} belongs to another open device. Make it again on this one.")
    return kernel
