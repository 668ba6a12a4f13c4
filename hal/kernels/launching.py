"""Checking a launch against its kernel and its device, and queueing it."""

import operator
import struct
from typing import Any

import numpy as np

from hal._facade import Facade, inner_of
from hal.engine.blocks import Span
from hal.engine.queue import Queue
from hal.engine.storage import View, view_of
from hal.errors import ClosedError
from hal.kernels.compiling import Compiled
from hal.plugin import Binding, Buffer, Interface

_SCALAR_TYPES = (int, float, np.integer, np.floating)
_new_tuple = tuple.__new__


def launch(queue: Queue, kernel: Any, size: Any, reads: Any, writes: Any, scalars: Any) -> None:
    """It takes the arguments of `Stream.launch`, as the user gave them."""
    engine = queue.engine
    compiled = inner_of(kernel) if isinstance(kernel, Facade) else None
    if type(compiled) is not Compiled or compiled.engine is not engine:
        raise _wrong_kernel(kernel)
    if type(size) is int and 0 < size <= compiled.max_size[0]:
        sizes: tuple[int, ...] = (size, 1, 1)
    else:
        sizes = _as_sizes(size, compiled)
    views = views_of("reads", reads)
    read_count = len(views)
    views += views_of("writes", writes)
    interface = compiled.interface
    scalars = _as_scalars(scalars, interface)
    if interface is not None and (
        read_count != compiled.read_count or len(views) != len(compiled.buffers)
    ):
        raise _wrong_count(compiled, read_count, len(views) - read_count)

    limits = engine.limits
    read_spans: list[Span] = []
    written_spans: list[Span] = []
    bindings: list[Binding] = []
    #: Each span that the device cannot bind where it lies, and its stand-in.
    moved: list[tuple[Span, Span]] = []
    needs_table = compiled.follows_addresses
    for index, view in enumerate(views):
        span, nbytes, alignment = view.span_on(engine), view.nbytes, limits.alignment
        if interface is not None:
            buffer = compiled.buffers[index]
            alignment = max(alignment, buffer.alignment)
            if (
                view.dtype is not buffer.dtype
                or nbytes < buffer.min_bytes
                or buffer.stride != view.dtype.itemsize
            ):
                _check_fit(_label(index, read_count), view, buffer)
        if nbytes > limits.max_binding_bytes:
            raise ValueError(
                f"{_label(index, read_count)} has {nbytes:,} bytes, but a kernel on "
                f"{engine.info.id} can bind {limits.max_binding_bytes:,}. Launch on slices of it."
            )
        written = index >= read_count
        if (linked := view.storage.linked) is not None:  # an index table, itself only read
            read_spans += linked[0]
            (written_spans if written else read_spans).extend(linked[1])
            written = needs_table = False
        if span is None:
            span = engine.allocate(1, "storage").whole()
        elif span.start % alignment or (
            written and nbytes % limits.size_step and span.stop < span.block.nbytes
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
    if compiled.picks is not None:
        bindings = [bindings[pick] for pick in compiled.picks]

    moved_back = _copy_in(queue, moved, written_spans) if moved else moved
    arguments = compiled.value, sizes, bindings, scalars
    queue.submit(read_spans, written_spans, "hal_launch", arguments, compiled)
    for original, spare in moved_back:
        queue.copy(spare, original)


def views_of(name: str, tensors: Any) -> list[View]:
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


def _as_sizes(size: Any, compiled: Compiled) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, size if isinstance(size, tuple | list) else (size,)))
    except TypeError:
        raise TypeError(f"A launch's size is an int, or up to three ints, not {size!r}.") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"A launch's size has one to three axes, none negative, unlike {size}.")
    sizes += (1,) * (3 - len(sizes))
    if any(map(operator.gt, sizes, compiled.max_size)):
        raise ValueError(
            f"A launch of {sizes} is more than {compiled.engine.info.id} allows this kernel, "
            f"{compiled.max_size}. Use larger workgroups, more axes, or several launches."
        )
    return sizes


def _as_scalars(given: Any, interface: Interface | None) -> tuple[Any, ...]:
    if not isinstance(given, (tuple, list)):
        raise TypeError(f"scalars must be a list of numbers, not {given!r}.")
    scalars = tuple(given)
    for scalar in scalars:
        if not isinstance(scalar, _SCALAR_TYPES):
            if not isinstance(scalar, np.bool_):
                raise TypeError(f"A scalar is an int, a float or a bool, not {scalar!r}.")
            scalars = tuple(bool(each) if type(each) is np.bool_ else each for each in scalars)
    if interface is not None:
        try:
            interface.scalars.pack(*scalars)
        except (struct.error, OverflowError, TypeError) as error:
            raise ValueError(
                f"The kernel's scalars are ({', '.join(interface.scalar_names)}), "
                f"which {scalars} do not fit: {error}."
            ) from None
    return scalars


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


def _wrong_kernel(kernel: object) -> Exception:
    compiled = inner_of(kernel) if isinstance(kernel, Facade) else False
    if compiled is None:
        return ClosedError("The kernel has been freed.")
    if type(compiled) is not Compiled:
        return TypeError(f"launch takes a kernel from Device.kernel(), not {kernel!r}.")
    return ValueError(f"{kernel!r} belongs to another open device. Make it again on this one.")


def _wrong_count(compiled: Compiled, reads: int, writes: int) -> ValueError:
    names = [buffer.name for buffer in compiled.buffers]
    return ValueError(
        f"The kernel reads {names[: compiled.read_count]} and writes "
        f"{names[compiled.read_count :]}, but the launch has {reads} in reads= and {writes} in "
        "writes=. A buffer counts as written unless it is declared `readonly` or `const`, and a "
        "bounded tensor as two."
    )
