"""Being a consumer: taking another library's memory as a tensor."""

import contextlib
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from hal.engine.allocator import GRAIN
from hal.engine.arranged import view_for
from hal.engine.checks import device_dtype
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.shares import Share, Shares
from hal.engine.spec import TensorSpec
from hal.engine.storage import Storage, View
from hal.engine.strided import is_dense
from hal.interop import dlpack
from hal.interop.dlpack import ANY_STREAM, CPU, DEFAULT_STREAM, Described
from hal.tree.arrays import is_jax, is_torch

#: DLPack's types for pinned and for managed memory, with the types that those can pass for.
_ALIASES = {3: 1, 13: 2}
#: What a library raises for an array that it will not export.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


class _Keeper:
    """Keeps the other library's memory alive until the backend has let go of it."""

    def __init__(self, shares: Shares, share: Share, keeper: object) -> None:
        self._shares, self._share, self._keeper = shares, share, keeper

    def __del__(self) -> None:
        self._shares.drop(self._share)


def consume(engine: Engine, source: Any) -> View:
    array, keeper, stream = _ask(engine, source)
    # JAX's arrays are immutable, and its capsules are of a version that cannot say so.
    if array.is_read_only or is_jax(source):
        raise BufferError("The array is read-only, so it cannot be shared. Copy it with put().")
    return _wrap(engine, array, keeper, stream)


def consumer_for(queue: Queue) -> Callable[[Any], View | None] | None:
    """For a copy's sources: a function that views an array, if that keeps it off the host."""
    engine = queue.engine
    if engine.limits.dlpack_device in (None, CPU) or queue.timeline.captured is not None:
        return None
    seen: dict[Hashable, View] = {}

    def attempt(source: Any) -> View | None:
        try:
            array, *rest = _ask(engine, source.detach() if is_torch(source) else source)
            if (key := array[:4]) not in seen:
                seen[key] = _wrap(engine, array, *rest)
        except _REFUSALS as error:
            if isinstance(error, BufferError) and not hasattr(type(source), "__dlpack__"):
                raise TypeError(f"has no DLPack, and cannot be used in place. {error}") from None
            return None
        return seen[key] if seen[key].is_plain() else None

    return attempt


def _ask(engine: Engine, source: Any) -> tuple[Described, Any, Any]:
    """Describe an array, and return what keeps it alive and what names its library's stream."""
    engine.check_open()
    here = engine.limits.dlpack_device
    if here is None or "hal_borrow" not in engine.hooks.present:
        raise BufferError(f"{engine.info.id} cannot use another library's memory. Use put().")
    if hasattr(type(source), "__dlpack__"):
        return _ask_dlpack(source, here, engine.info.id)
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"A {type(source).__name__} has no DLPack, and no array interface.")
    if here[0] != dlpack.ARRAY_INTERFACE_TYPE:
        raise BufferError(f"The array is not on {engine.info.id}. Open the device that it is on.")
    if interface.get("mask") is not None:
        raise BufferError("The array has a mask, which a tensor would lose. Pass its parts.")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and (fields := interface.get("descr")) and fields[0][0]:
        dtype = np.dtype(fields)
    (address, is_read_only), strides = interface["data"], interface.get("strides")
    shape = tuple(interface["shape"])
    array = Described(address or 0, dtype, shape, strides and tuple(strides), is_read_only)
    return array, source, lambda: source.__cuda_array_interface__.get("stream") or ANY_STREAM


def _ask_dlpack(source: Any, here: tuple[int, int], name: str) -> tuple[Described, Any, Any]:
    kind, index = map(int, source.__dlpack_device__())
    kind = _ALIASES.get(kind, kind)
    if (CPU if kind == CPU[0] else (kind, index)) != here:
        raise BufferError(
            f"The array is on DLPack's device {kind, index}, not on {name}. Use put()."
        )
    if is_torch(source) and source.is_neg():
        raise BufferError("DLPack would lose the tensor's sign. Call its resolve_neg().")
    options = {} if here == CPU else {"stream": DEFAULT_STREAM}

    def export() -> Any:
        with _on_its_device(source):
            try:
                return source.__dlpack__(**options, max_version=(1, 1))
            except TypeError:  # a library from before DLPack 1
                return source.__dlpack__(**options)

    def stream() -> int:
        # Exporting has the library make that stream wait for whichever is now its current one.
        try:
            export()
        except Exception:  # the array has changed since, or been closed
            return ANY_STREAM
        return DEFAULT_STREAM

    capsule = export()
    return dlpack.describe(capsule), capsule, stream


def _on_its_device(source: Any) -> Any:
    """torch and CuPy export by the current device's stream, whichever device the array is on."""
    device = getattr(source, "device", None)
    if is_torch(source) and not source.is_cpu:
        return sys.modules["torch"].get_device_module(device).device(device)
    is_cupy = type(device).__module__.startswith("cupy")
    return device if is_cupy else contextlib.nullcontext()


def _wrap(engine: Engine, array: Described, keeper: object, stream: Callable[[], int]) -> View:
    dtype = array.dtype
    if device_dtype(dtype) != dtype:
        raise BufferError(f"The array's dtype, {dtype}, is not in native byte order. Use put().")
    spec = TensorSpec(array.shape, dtype, "device", _order_of(array))
    if not (nbytes := dtype.itemsize * math.prod(array.shape)):
        return view_for(Storage(engine, "device", None), 0, spec)
    # Offsets in a block stand for the alignment of addresses.
    skipped = array.address % GRAIN
    share = Share(0, skipped + nbytes, stream if "hal_outside" in engine.hooks.present else None)
    with engine.lock:
        engine.check_open()
        memory = engine.hooks.hal_borrow(array.address - skipped, share.stop)
        block = engine.adopt(memory, _Keeper(engine.shares, share, keeper))
        engine.shares.add(block, share)
    engine.wait_outside(share)
    return view_for(Storage(engine, "device", block), skipped, spec)


def _order_of(array: Described) -> tuple[int, ...]:
    """Its axes, slowest first."""
    shape, strides, axes = array.shape, array.strides, tuple(range(len(array.shape)))
    if not strides:
        return axes
    for order in (axes, tuple(sorted(axes, key=lambda axis: -strides[axis]))):
        if is_dense(shape, strides, array.dtype.itemsize, order):
            return order
    raise BufferError(
        f"The array, of shape {shape} and strides {strides}, has gaps, repeats or runs backwards, "
        "so it cannot be shared. Make it contiguous, or copy it with put()."
    )
