"""Whether a launch's tensors fit their kernel's buffers: in number, dtype, size and order."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.engine.arranged import view_for
from hal.engine.spec import TensorSpec
from hal.engine.storage import View
from hal.engine.strided import lies_in
from hal.plugin import Limits
from hal.tree.arrays import Shape

if TYPE_CHECKING:
    from hal.plugin import Buffer

_log = logging.getLogger("hal.kernels")


def needs_of(buffer: "Buffer", limits: Limits) -> tuple[np.dtype[Any] | None, int, int]:
    is_plain = buffer.dtype is not None and buffer.stride == buffer.dtype.itemsize
    device = limits.uniform_alignment if buffer.is_uniform else limits.alignment
    return buffer.dtype if is_plain else None, buffer.min_bytes, max(buffer.alignment, device)


def label(index: int, read_count: int) -> str:
    return f"reads[{index}]" if index < read_count else f"writes[{index - read_count}]"


def wrong_count(buffers: Sequence["Buffer"], reads: int, writes: int) -> ValueError:
    read, written = ([b.name for b in buffers if b.writable == way] for way in (False, True))
    return ValueError(
        f"The kernel reads {read} and writes {written}, but the launch has {reads} in reads= and "
        f"{writes} in writes=. A buffer counts as written unless it is declared `readonly` or "
        "`const`, and a bounded tensor as two."
    )


def check_fit(label: str, view: View, buffer: "Buffer") -> None:
    dtype, spare = view.dtype, view.nbytes - buffer.min_bytes
    error: type[Exception] = ValueError
    if spare < 0:
        found, needed = f"has {view.nbytes} bytes", f"needs {buffer.min_bytes}"
    elif not _suits(dtype, buffer):
        found, error = f"is {dtype}", TypeError
        needed = f"holds {buffer.dtype}. Convert it with astype()"
    elif buffer.is_open_ended and spare % buffer.stride:
        found = f"has {view.nbytes} bytes"
        needed = f"takes whole elements of {buffer.stride} bytes. Pad it"
    elif buffer.is_padded and view.shape[-1:] == (3,):
        found = "has rows of 3"
        needed = "pads its elements, as with vec3. Pad the rows to 4, or use layout(scalar)"
    else:
        return
    where = f"the kernel's buffer {buffer.name!r} at {buffer.origin or f'binding {buffer.binding}'}"
    raise error(f"{label} {found}, but {where} {needed}.")


def _suits(dtype: np.dtype[Any], buffer: "Buffer") -> bool:
    declared = buffer.dtype
    if declared is None or dtype == declared or dtype.type is np.void:
        return True
    if dtype.kind == "c" and declared.kind == "f":
        return dtype.itemsize == 2 * declared.itemsize
    # Words are how a kernel reaches the types that its language lacks.
    return bool(declared == np.uint32 and buffer.stride % dtype.itemsize == 0)


def as_orders(order: Any) -> dict[object, Any] | None:
    """`order=` by each buffer's name. What is under None holds for all."""
    if order is None:
        return None
    if not isinstance(order, Mapping) and order not in ("C", "F"):
        raise ValueError(f"order must be 'C', 'F', or a dict of them by name, not {order!r}.")
    orders = dict(order) if isinstance(order, Mapping) else {None: order}
    for each in orders.values():
        TensorSpec((1,) * (len(each) if isinstance(each, tuple | list) else 1), "u1", order=each)
    return orders


def in_order(kernel: Any, view: View, index: int, read_count: int) -> tuple[View, Shape | None]:
    """Check a view against the order that its buffer has. Return both, the view as it is bound."""
    orders, rank = kernel.order or {}, len(view.shape)
    names = [name for name in kernel.signature.names_of(index) if name in orders]
    if (declared := orders.get(names[0] if names else None)) is None:
        if not (view.is_strided or kernel.sees_strides or lies_in(view, range(rank))):
            _report(
                kernel,
                "order",
                f"{label(index, read_count)} is in the order {view.spec().order}, which the kernel "
                "cannot see. Declare the order that it expects, with Device.kernel(order=).",
            )
        return view, None
    if not isinstance(declared, str) and len(declared) != rank:
        raise ValueError(f"{label(index, read_count)} has {rank} axes, unlike order={declared}.")
    spec = TensorSpec(view.shape, view.dtype, view.storage.kind, declared)
    assert spec.order is not None
    if lies_in(view, spec.order):
        return view_for(view.storage, view.offset, spec), spec.order
    if view.is_strided:
        return view, spec.order
    raise ValueError(
        f"{label(index, read_count)} is in the order {view.spec().order}, but the kernel declares "
        f"{declared!r}. Give it .copy({declared!r}), or allocate it in that order."
    )


def report_copy(kernel: Any, view: View, label: str, alignment: int) -> None:
    if view.is_strided:
        cause = "is a view with strides"
    elif view.offset % alignment:
        cause = f"does not start at a multiple of {alignment} bytes (dev.limits.alignment)"
    else:
        cause = f"is not whole words of {kernel.engine.limits.size_step} bytes"
    _report(kernel, cause, f"{label} {cause}, so it is copied for each launch.")


def _report(kernel: Any, problem: str, message: str) -> None:
    if problem not in kernel.reported:
        kernel.reported.add(problem)
        _log.warning("In a launch of %s, %s", kernel.name, message)
