"""Checking a launch against its kernel and its device, and queueing it."""

import operator
import struct
from typing import Any

import numpy as np

from hal._facade import Facade, inner_of
from hal.engine.blocks import Span
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.storage import View, view_of
from hal.errors import ClosedError
from hal.plugin import Binding, Buffer, Interface

_SCALAR_TYPES = (int, float, np.integer, np.floating)
#: SPIR-V's capability PhysicalStorageBufferAddresses.
_ADDRESSES = 5347
_new_tuple = tuple.__new__


class Launchable:
    """A backend's kernel, with what its launches are checked against.

    `own` is the interface of the form that the backend took, and `other` that of one that it left.
    """

    def __init__(
        self, engine: Engine, value: Any, own: Interface | None, other: Interface | None
    ) -> None:
        self.engine, self.value = engine, value
        self.interface = interface = own or other
        self.pack = interface.scalars.pack if interface else None
        self.follows_addresses = interface is not None and _ADDRESSES in interface.capabilities
        limits, buffers = engine.limits, list(interface.buffers if interface else ())
        self.alignment, self.size_step = limits.alignment, limits.size_step
        self.max_binding_bytes = limits.max_binding_bytes
        #: The buffers in the order of a launch's arguments: those that are read, then the rest.
        self.buffers = sorted(buffers, key=operator.attrgetter("writable"))
        self.read_count = len([buffer for buffer in buffers if not buffer.writable])
        #: For each: the dtype that needs no closer look, the least size, and the alignment.
        self.needs = [
            (_plain_dtype(buffer), buffer.min_bytes, max(buffer.alignment, limits.alignment))
            for buffer in self.buffers
        ]
        #: For each binding, the launch's argument that it takes, unless those are in order.
        self.picks: list[int] | None = None
        self.max_size: tuple[int, ...] = (1 << 63,) * 3
        if own is not None:
            if buffers != self.buffers:
                self.picks = list(map(self.buffers.index, buffers))
            x, y, z = zip(limits.max_workgroups, own.workgroup)
            # An invocation's index has 32 bits.
            self.max_size = tuple([min(most * size, 1 << 32) for most, size in (x, y, z)])


def launch(queue: Queue, given: Any, size: Any, reads: Any, writes: Any, scalars: Any) -> None:
    """It takes the arguments of `Stream.launch`, as the user gave them."""
    engine = queue.engine
    kernel = _kernel_of(given, engine)
    if type(size) is int and 0 < size <= kernel.max_size[0]:
        sizes: tuple[int, ...] = (size, 1, 1)
    else:
        sizes = _as_sizes(size, kernel)
    views = _views_of("reads", reads)
    read_count = len(views)
    views += _views_of("writes", writes)
    scalars = _as_scalars(scalars, kernel)
    is_checked = kernel.interface is not None
    if is_checked and (read_count != kernel.read_count or len(views) != len(kernel.buffers)):
        raise _wrong_count(kernel, read_count, len(views) - read_count)

    read_spans: list[Span] = []
    written_spans: list[Span] = []
    bindings: list[Binding] = []
    #: Each span that the device cannot bind where it lies, and its stand-in.
    moved: list[tuple[Span, Span]] = []
    needs_table = kernel.follows_addresses
    for index, view in enumerate(views):
        span, nbytes, alignment = view.span_on(engine), view.nbytes, kernel.alignment
        if is_checked:
            dtype, min_bytes, alignment = kernel.needs[index]
            if view.dtype is not dtype or nbytes < min_bytes:
                _check_fit(_label(index, read_count), view, kernel.buffers[index])
        if nbytes > kernel.max_binding_bytes:
            raise ValueError(
                f"{_label(index, read_count)} has {nbytes:,} bytes, but a kernel on "
                f"{engine.info.id} can bind {kernel.max_binding_bytes:,}. Launch on slices of it."
            )
        written = index >= read_count
        if (linked := view.storage.linked) is not None:  # an index table, itself only read
            read_spans += linked[0]
            (written_spans if written else read_spans).extend(linked[1])
            written = needs_table = False
        if span is None:
            span = engine.allocate(1, "storage").whole()
        elif span.start % alignment or (
            written and span.stop < span.block.nbytes and nbytes % kernel.size_step
        ):
            span = _stand_in(queue, span, moved)
        (written_spans if written else read_spans).append(span)
        memory, offset = span.block.memory, span.block.offset + span.start
        fields = memory, offset, nbytes, view.dtype, view.shape, view.strides, written
        bindings.append(_new_tuple(Binding, fields))
    if needs_table:
        raise ValueError(
            "The kernel follows addresses, which only an index table holds, but the launch has "
            "none. Make one with device.transfers.index_table()."
        )
    if 0 in sizes:
        engine.check_open()
        return
    if kernel.picks is not None:
        bindings = [bindings[pick] for pick in kernel.picks]

    moved_back = _copy_in(queue, moved, written_spans) if moved else moved
    arguments = kernel.value, sizes, bindings, scalars
    queue.submit(read_spans, written_spans, "hal_launch", arguments, kernel)
    for original, spare in moved_back:
        queue.copy(spare, original)


def spans_of(engine: Engine, reads: Any, writes: Any) -> tuple[list[Span], list[Span]]:
    """What a launch on these tensors would read and write."""
    read: list[Span] = []
    written: list[Span] = []
    for name, tensors, spans in (("reads", reads, read), ("writes", writes, written)):
        for view in _views_of(name, tensors):
            span, linked = view.span_on(engine), view.storage.linked
            if linked is not None:
                read += linked[0]
                spans += linked[1]
            if span is not None:
                (spans if linked is None else read).append(span)
    return read, written


def _views_of(name: str, tensors: Any) -> list[View]:
    """Those of one tensor, or of a list. A bounded tensor is two: its items, and its sizes."""
    if not isinstance(tensors, (list, tuple)):
        if view_of(tensors) is None:
            raise TypeError(
                f"{name} must be a Tensor or a list of them, not {type(tensors).__name__}."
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


def _stand_in(queue: Queue, span: Span, moved: list[tuple[Span, Span]]) -> Span:
    for original, spare in moved:
        if _is_same(original, span):
            return spare
    moved.append((span, queue.engine.allocate(span.nbytes, "storage").whole()))
    return moved[-1][1]


def _copy_in(
    queue: Queue, moved: list[tuple[Span, Span]], written: list[Span]
) -> list[tuple[Span, Span]]:
    """Fill the stand-ins, and return those that the kernel writes."""
    changed = [pair for pair in moved if pair[1] in written]
    for original, _ in changed:
        for other in written + [pair[0] for pair in changed]:
            if other.overlaps(original) and not _is_same(other, original):
                raise ValueError(
                    f"Two tensors in writes= overlap, at offsets that {queue.engine.info.id} "
                    "cannot bind in place. Pass one tensor that covers both."
                )
    for original, spare in moved:
        queue.copy(original, spare)
    return changed


def _is_same(one: Span, other: Span) -> bool:
    return one.block is other.block and one.start == other.start and one.stop == other.stop


def _as_sizes(size: Any, kernel: Launchable) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, size if isinstance(size, tuple | list) else (size,)))
    except TypeError:
        raise TypeError(f"A launch's size is an int, or up to three ints, not {size!r}.") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"A launch's size has one to three axes, none negative, unlike {size}.")
    sizes += (1,) * (3 - len(sizes))
    if any(map(operator.gt, sizes, kernel.max_size)):
        raise ValueError(
            f"A launch of {sizes} is more than {kernel.engine.info.id} allows this kernel, "
            f"{kernel.max_size}. Use larger workgroups, more axes, or several launches."
        )
    return sizes


def _as_scalars(given: Any, kernel: Launchable) -> tuple[Any, ...]:
    if not isinstance(given, (tuple, list)):
        raise TypeError(f"scalars must be a list of numbers, not {given!r}.")
    scalars = tuple(given)
    for scalar in scalars:
        if not isinstance(scalar, _SCALAR_TYPES):
            if not isinstance(scalar, np.bool_):
                raise TypeError(f"A scalar is an int, a float or a bool, not {scalar!r}.")
            scalars = tuple([bool(each) if type(each) is np.bool_ else each for each in scalars])
    if kernel.pack is not None:
        try:
            kernel.pack(*scalars)
        except (struct.error, OverflowError, TypeError) as error:
            assert kernel.interface is not None
            raise ValueError(
                f"The kernel's scalars are ({', '.join(kernel.interface.scalar_names)}), "
                f"which {scalars} do not fit: {error}."
            ) from None
    return scalars


def _plain_dtype(buffer: Buffer) -> np.dtype[Any] | None:
    is_plain = buffer.dtype is not None and buffer.stride == buffer.dtype.itemsize
    return buffer.dtype if is_plain else None


def _check_fit(label: str, view: View, buffer: Buffer) -> None:
    dtype, spare = view.dtype, view.nbytes - buffer.min_bytes
    error: type[Exception] = ValueError
    if spare < 0:
        found, needed = f"has {view.nbytes} bytes", f"needs {buffer.min_bytes}"
    elif not _suits(dtype, buffer):
        found, error = f"is {dtype}", TypeError
        needed = f"holds {buffer.dtype}. Convert the array before putting it on the device"
    elif buffer.is_open_ended and spare % buffer.stride:
        found = f"has {view.nbytes} bytes"
        needed = f"takes whole elements of {buffer.stride} bytes. Pad it"
    elif buffer.is_padded and view.shape[-1:] == (3,):
        found = "has rows of 3"
        needed = "pads its elements, as with vec3. Pad the rows to 4, or use layout(scalar)"
    else:
        return
    where = f"the kernel's buffer {buffer.name!r} at binding {buffer.binding}"
    raise error(f"{label} {found}, but {where} {needed}.")


def _suits(dtype: np.dtype[Any], buffer: Buffer) -> bool:
    declared = buffer.dtype
    if declared is None or dtype == declared or dtype.type is np.void:
        return True
    if dtype.kind == "c" and declared.kind == "f":
        return dtype.itemsize == 2 * declared.itemsize
    # Words are how a kernel reaches the types that its language lacks.
    return bool(declared == np.uint32 and buffer.stride % dtype.itemsize == 0)


def _label(index: int, read_count: int) -> str:
    return f"reads[{index}]" if index < read_count else f"writes[{index - read_count}]"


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


def _wrong_count(kernel: Launchable, reads: int, writes: int) -> ValueError:
    names = [buffer.name for buffer in kernel.buffers]
    return ValueError(
        f"The kernel reads {names[: kernel.read_count]} and writes "
        f"{names[kernel.read_count :]}, but the launch has {reads} in reads= and {writes} in "
        "writes=. A buffer counts as written unless it is declared `readonly` or `const`, and a "
        "bounded tensor as two."
    )
