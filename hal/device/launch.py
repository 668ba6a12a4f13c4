"""Checking a launch against its kernel and its device, and queueing it."""

import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.device.commands import Command, submit
from hal.device.context import Context, Span
from hal.device.copies import copy
from hal.device.kernel import Compiled, Kernel
from hal.device.tensor import Tensor
from hal.device.timeline import Timeline
from hal.errors import ClosedError
from hal.plugin import Binding, Buffer, Interface

_SCALAR_TYPES = (int, float, np.integer, np.floating)


def launch(
    context: Context,
    timeline: Timeline,
    kernel: Kernel,
    size: Any,
    reads: Tensor | Sequence[Tensor],
    writes: Tensor | Sequence[Tensor],
    scalars: Sequence[Any],
) -> None:
    compiled = kernel._compiled if isinstance(kernel, Kernel) else None
    if compiled is None or compiled.context is not context:
        raise _wrong_kernel(kernel)
    if type(size) is int and 0 < size <= compiled.max_size[0]:
        sizes: tuple[int, ...] = (size, 1, 1)
    else:
        sizes = _as_sizes(size, compiled)
    if type(reads) is not list and type(reads) is not tuple:
        reads = _as_tensors("reads", reads)
    if type(writes) is not list and type(writes) is not tuple:
        writes = _as_tensors("writes", writes)
    tensors = (*reads, *writes)
    for tensor in tensors:
        if type(tensor) is not Tensor:
            reads, writes = _unpacked("reads", reads), _unpacked("writes", writes)
            tensors = (*reads, *writes)
            break
    interface, read_count = compiled.interface, len(reads)
    scalars = _as_scalars(scalars, interface)
    if interface is not None and (
        read_count != compiled.read_count or len(tensors) != len(compiled.buffers)
    ):
        raise _wrong_count(compiled, read_count, len(writes))

    limits = context.limits
    read_spans: list[Span] = []
    written_spans: list[Span] = []
    bindings: list[Binding] = []
    #: Stand-ins for the tensors that the device cannot bind where they lie.
    moved: dict[Span, Span] = {}
    needs_table = compiled.follows_addresses
    for index, tensor in enumerate(tensors):
        span, nbytes, dtype = tensor._span_on(context), tensor._nbytes, tensor._dtype
        alignment = limits.alignment
        if interface is not None:
            buffer = compiled.buffers[index]
            if buffer.alignment > alignment:
                alignment = buffer.alignment
            if (
                dtype is not buffer.dtype
                or nbytes < buffer.min_bytes
                or buffer.stride != tensor._dtype.itemsize
            ):
                _check_fit(_label(index, read_count), tensor, buffer)
        if nbytes > limits.max_binding_bytes:
            raise ValueError(
                f"{_label(index, read_count)} has {nbytes:,} bytes, but a kernel on "
                f"{context.info.id} can bind {limits.max_binding_bytes:,}. Launch on slices of it."
            )
        written = index >= read_count
        if (linked := tensor._claim.linked) is not None:  # an index table, itself only read
            read_spans += linked[0]
            (written_spans if written else read_spans).extend(linked[1])
            written = needs_table = False
        if span is None:
            span = context.allocate(1, "storage"), 0, 1
        elif span[1] % alignment or (
            written and nbytes % limits.size_step and span[2] < span[0].nbytes
        ):
            if span not in moved:
                moved[span] = context.allocate(nbytes, "storage"), 0, nbytes
            span = moved[span]
        block = span[0]
        (written_spans if written else read_spans).append(span)
        offset, strides = block.offset + span[1], tensor._strides()
        bindings.append(
            Binding(block.memory, offset, nbytes, dtype, tensor._shape, strides, written)
        )
    if needs_table:
        raise ValueError(
            "The kernel follows addresses, which only an index table holds, but the launch has "
            "none. Make one with device.transfers.index_table()."
        )
    if 0 in sizes:
        context.check_open()
        return
    if compiled.picks is not None:
        bindings = [bindings[pick] for pick in compiled.picks]

    arguments = compiled.value, sizes, bindings, scalars
    command = read_spans, written_spans, "hal_launch", arguments, compiled
    if moved:
        _submit_moved(context, timeline, command, moved)
    else:
        submit(context, timeline, command)


def _submit_moved(
    context: Context, timeline: Timeline, command: Command, moved: dict[Span, Span]
) -> None:
    written = {original: spare for original, spare in moved.items() if spare in command[1]}
    for block, start, stop in written:
        for other in (*written, *command[1]):
            if (
                other[0] is block
                and other[1] < stop
                and start < other[2]
                and other[1:] != (start, stop)
            ):
                raise ValueError(
                    f"Two tensors in writes= overlap, at offsets that {context.info.id} cannot "
                    "bind in place. Pass one tensor that covers both."
                )
    for original, spare in moved.items():
        copy(context, timeline, original, spare)
    submit(context, timeline, command)
    for original, spare in written.items():
        copy(context, timeline, spare, original)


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
            f"A launch of {sizes} is more than {compiled.context.info.id} allows this kernel, "
            f"{compiled.max_size}. Use larger workgroups, more axes, or several launches."
        )
    return sizes


def _as_tensors(name: str, tensors: Any) -> tuple[Tensor, ...]:
    if isinstance(tensors, Tensor):
        return (tensors,)
    if isinstance(tensors, tuple | list):
        return tuple(tensors)
    raise TypeError(f"{name} must be a Tensor or a list of them, not {type(tensors).__name__}.")


def _unpacked(name: str, tensors: Sequence[Any]) -> list[Tensor]:
    """A bounded tensor is two arguments of a kernel: its items, and its sizes."""
    found: list[Tensor] = []
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name}[{index}] must be a Tensor, not {type(tensor).__name__}. "
                "Put arrays on the device first, and give numbers as scalars=."
            )
        found += [tensor] if tensor.sizes is None else [tensor.padded, tensor.sizes]
    return found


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


def _check_fit(label: str, tensor: Tensor, buffer: Buffer) -> None:
    dtype, spare = tensor._dtype, tensor._nbytes - buffer.min_bytes
    error: type[Exception] = ValueError
    if spare < 0:
        found, needed = f"has {tensor.nbytes} bytes", f"needs {buffer.min_bytes}"
    elif not _suits(dtype, buffer):
        found, error = f"is {dtype}", TypeError
        needed = f"holds {buffer.dtype}. Convert the array before putting it on the device"
    elif buffer.is_open_ended and spare % buffer.stride:
        found = f"has {tensor.nbytes} bytes"
        needed = f"takes whole elements of {buffer.stride} bytes. Pad it"
    elif buffer.is_padded and tensor._shape[-1:] == (3,):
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
    if not isinstance(kernel, Kernel):
        return TypeError(f"launch takes a kernel from Device.kernel(), not {kernel!r}.")
    if kernel._compiled is None:
        return ClosedError("The kernel has been freed.")
    return ValueError(f"{kernel!r} belongs to another open device. Make it again on this one.")


def _wrong_count(compiled: Compiled, reads: int, writes: int) -> ValueError:
    names = [buffer.name for buffer in compiled.buffers]
    return ValueError(
        f"The kernel reads {names[: compiled.read_count]} and writes "
        f"{names[compiled.read_count :]}, but the launch has {reads} in reads= and {writes} in "
        "writes=. A buffer counts as written unless it is declared `readonly` or `const`, and a "
        "bounded tensor as two."
    )
