"""Being a producer: giving a tensor's memory to another library."""

from collections.abc import Callable
from typing import Any

from hal.engine.blocks import Span
from hal.engine.memory import Engine
from hal.engine.queue import queue_for
from hal.engine.shares import Share
from hal.engine.staging import read_in_place, with_turn
from hal.engine.storage import View
from hal.interop import dlpack
from hal.interop.dlpack import ANY_STREAM, CPU, DEFAULT_STREAM, Described
from hal.tree.arrays import Array
from hal.tree.dtypes import is_extension


class _Keeper:
    """While it lives, so does its block, even past `close`."""

    def __init__(self, engine: Engine, span: Span, stream: int) -> None:
        has_streams = "hal_outside" in engine.hooks.present
        self._engine = engine
        self._share = Share(
            span.start, span.stop, (lambda: stream) if has_streams else None, span.block
        )
        engine.shares.add(span.block, self._share)

    def __del__(self) -> None:
        engine = self._engine
        engine.shares.drop(self._share)
        if engine.closed or engine.shares.lapsed:
            engine.tidy()


def device_of(view: View) -> tuple[int, int]:
    view.check_live()
    span, engine = view.span(), view.storage.engine
    device = engine.limits.dlpack_device
    if view.sizes is not None:
        raise BufferError(f"DLPack cannot describe the bounded {view!r}. Use its .padded.")
    if engine.hooks.owner.pid is not None:
        raise BufferError(f"DLPack cannot describe {view!r}, which is isolated. Use .numpy().")
    if min(view.strides or (0,)) < 0:  # torch would abort the process
        raise BufferError(f"Not every library takes {view!r}, which runs backwards. Copy it.")
    if view.storage.kind != "storage":
        if span is None:
            return CPU if view.storage.kind == "host" else device or CPU
        if span.block.view is not None:
            return CPU
        if device is not None and span.block.memory.view is None:
            return device
    raise BufferError(
        f"DLPack cannot describe {view!r}, which no other library can use in place. "
        "Use a tensor of kind 'host', or copy this one."
    )


def capsule(
    view: View,
    stream: Any,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
    to_host: Callable[[], Array],
    duplicate: Callable[[], View],
) -> Any:
    """What `__dlpack__` returns. The last two arguments make a copy, if one is called for."""
    try:
        device = device_of(view)
    except BufferError:
        if view.storage.kind == "storage" or not (copy or (wanted == CPU and copy is None)):
            raise
        device = CPU
        copy = True
    if wanted == CPU and device != CPU and copy is not False:
        device, copy = CPU, True
    if wanted not in (None, device):
        raise BufferError(f"{view!r} is on DLPack's device {device}, not {wanted}. Copy it there.")
    if device == CPU:
        if stream not in (None, ANY_STREAM):
            raise BufferError(f"{view!r} is exported as CPU memory, which has no stream.")
        if copy or not view.nbytes:
            made = dlpack.capsule_of(to_host(), max_version)
            return dlpack.mark_copied(made) if copy else made
        stream = DEFAULT_STREAM  # pinned memory may be read by a copy that is still queued
    else:
        if not (stream is None or (isinstance(stream, int) and stream >= ANY_STREAM)):
            raise ValueError(f"stream must be None, -1, or a stream's number, not {stream!r}.")
        if copy:
            view = duplicate()
        stream = stream or DEFAULT_STREAM
    if view.is_read_only() and (max_version or (0, 0)) < (1, 0):
        raise BufferError(
            f"{view!r} is read-only, which DLPack before 1.0 cannot say. Pass its .copy()."
        )
    array, keeper = _share(view, stream)
    made = dlpack.capsule_for(array, device, keeper, max_version)
    if view.is_read_only():
        return dlpack.mark_read_only(made)
    return dlpack.mark_copied(made) if copy else made


def unmarked_capsule(view: View, to_host: Callable[[], Array]) -> Any:
    """For a library that has no read-only arrays, and is trusted not to write."""
    if (device := device_of(view)) == CPU and not view.nbytes:
        return dlpack.capsule_of(to_host(), None)
    array, keeper = _share(view, DEFAULT_STREAM)
    return dlpack.capsule_for(array, device, keeper, None)


def array_interface(view: View) -> tuple[dict[str, Any], object]:
    """Return it, and what must be kept for as long as a consumer may use it."""
    dtype = view.dtype
    try:
        if view.is_freed() or device_of(view)[0] != dlpack.ARRAY_INTERFACE_TYPE:
            raise BufferError(f"{view!r} is not in memory that this interface describes.")
        if is_extension(dtype):
            raise BufferError(f"This interface cannot describe the dtype {dtype}. Use DLPack.")
    except BufferError as error:
        raise AttributeError(str(error)) from None
    # It has no deleter: a consumer keeps the object that it came from. Nor does it name a stream.
    array, keeper = _share(view, ANY_STREAM)
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "strides": array.strides,
        "data": (array.address, view.is_read_only()),
        "stream": None,
    }, keeper


def _share(view: View, stream: int) -> tuple[Described, _Keeper | None]:
    """Wait for all that is queued on the tensor, so that the consumer may use any stream."""
    engine, span = view.storage.engine, view.span()
    (queue := queue_for(engine, None)).check_not_captured()
    if span is None:
        return Described(0, view.dtype, view.shape, view.strides), None
    if not span.block.is_constant:  # which has no writer, and may have thousands of exports
        queue.wait_for_others((), (span,))
    with engine.lock:
        engine.check_open()
        keeper = _Keeper(engine, span, stream)
    # The other library may write, so readers are waited for as well as writers.
    with_turn(queue, span, True, None)
    read_in_place(queue, span, None)
    block = span.block
    base = block.memory.address if block.view is None else block.view.ctypes.data
    assert base is not None
    return Described(
        base + block.offset + view.offset, view.dtype, view.shape, view.strides
    ), keeper
