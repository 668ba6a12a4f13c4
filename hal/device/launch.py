"""Checking a launch against its kernel and its device, and queueing it."""

import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.device.commands import copy, submit
from hal.device.context import Context, Span
from hal.device.kernel import Compiled, Kernel
from hal.device.tensor import Tensor
from hal.device.timeline import Timeline
from hal.errors import ClosedError
from hal.plugin import Binding, Buffer, Interface

_SCALAR_TYPES = (int, float, np.integer, np.floating, np.bool_)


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
    interface, read_count = compiled.interface, len(reads)
    scalars = _as_scalars(scalars, interface)
    tensors = (*reads, *writes)
    if interface is not None and (
        read_count != compiled.read_count or len(tensors) != len(compiled.buffers)
    ):
        raise _wrong_count(compiled, read_count, len(writes))

    limits = context.limits
    spans: list[Span] = []
    bindings: list[Binding] = []
    #: Tensors that the device cannot bind where they lie, each with its index and its stand-in.
    moved: list[tuple[int, Span, Span]] = []
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{_label(index, read_count)} must be a Tensor, not {type(tensor).__name__}. "
                "Put arrays on the device first, and give numbers as scalars=."
            )
        span, nbytes, dtype = tensor._span_on(context), tensor._nbytes, tensor._dtype
        if interface is not None:
            buffer = compiled.buffers[index]
            if dtype is not buffer.dtype or nbytes < buffer.min_bytes:
                _check_fit(_label(index, read_count), tensor, buffer)
        if nbytes > limits.max_binding_bytes:
            raise ValueError(
                f"{_label(index, read_count)} has {nbytes:,} bytes, but a kernel on "
                f"{context.info.id} can bind {limits.max_binding_bytes:,}. Launch on slices of it."
            )
        if span is None:
            span = context.allocate(1, "storage"), 0, 1
        elif span[1] % limits.alignment:
            original, span = span, (context.allocate(nbytes, "storage"), 0, nbytes)
            moved.append((index, original, span))
        block = span[0]
        spans.append(span)
        offset, written = block.offset + span[1], index >= read_count
        bindings.append((block.memory, offset, nbytes, dtype, tensor._shape, written))
    if 0 in sizes:
        context.check_open()
        return
    if compiled.picks is not None:
        bindings = [bindings[pick] for pick in compiled.picks]

    for _, original, spare in moved:
        copy(context, timeline, original, spare)
    arguments = compiled.value, sizes, bindings, scalars
    submit(
        context,
        timeline,
        (spans[:read_count], spans[read_count:], "hal_launch", arguments, compiled),
    )
    for index, original, spare in moved:
        if index >= read_count:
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


def _as_scalars(given: Any, interface: Interface | None) -> tuple[Any, ...]:
    if not isinstance(given, (tuple, list)):
        raise TypeError(f"scalars must be a list of numbers, not {given!r}.")
    scalars = tuple(given)
    for scalar in scalars:
        if not isinstance(scalar, _SCALAR_TYPES):
            raise TypeError(f"A scalar is an int, a float or a bool, not {scalar!r}.")
    if interface is not None:
        try:
            interface.scalars.pack(*scalars)
        except (struct.error, OverflowError, TypeError) as error:
            raise ValueError(
                f"The kernel's push constants are ({', '.join(interface.scalar_names)}), "
                f"which the scalars {scalars} do not fit: {error}."
            ) from None
    return scalars


def _check_fit(label: str, tensor: Tensor, buffer: Buffer) -> None:
    where = f"the kernel's buffer {buffer.name!r} at binding {buffer.binding}"
    if tensor.nbytes < buffer.min_bytes:
        raise ValueError(
            f"{label} has {tensor.nbytes} bytes, but {where} needs {buffer.min_bytes}."
        )
    dtype, declared = tensor.dtype, buffer.dtype
    if declared is None or dtype == declared or dtype.type is np.void:
        return
    if dtype.kind == "c" and declared == np.dtype(f"f{dtype.itemsize // 2}"):
        return
    # Words are how a kernel reaches the types that its language lacks.
    if declared == np.uint32 and buffer.stride % dtype.itemsize == 0:
        return
    raise TypeError(
        f"{label} is {dtype}, but {where} holds {declared}. "
        "Convert the array before putting it on the device."
    )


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
        "writes=. A buffer counts as written unless it is declared `readonly`."
    )
