"""How much a launch runs: its size or its workgroups, and the memory that each of those shares."""

import operator
from typing import Any

import numpy as np

from hal.engine.blocks import Span
from hal.engine.items import copy_items, fill_items, gathered
from hal.engine.queue import Queue
from hal.engine.staging import download
from hal.engine.storage import View, new_view, view_of
from hal.plugin import Binding

_WORD = np.dtype(np.uint32)


def sizes_of(queue: Queue, kernel: Any, size: Any, groups: Any) -> tuple[int, ...] | View:
    """The invocations along three axes, or a view from which the device reads the workgroups."""
    if (size is None) == (groups is None):
        raise TypeError("A launch takes either a size, in invocations, or groups=, in workgroups.")
    if groups is None:
        sizes = _three("size", size)
    else:
        if (workgroup := kernel.workgroup or (kernel.form == "python" and (1, 1, 1))) is False:
            raise ValueError(
                f"groups= counts workgroups, but {kernel.name} has none of a fixed size. Give it "
                "one (in CUDA, define HAL_BLOCK), or launch it with a size."
            )
        if (view := view_of(groups)) is not None:
            if view.span_on(queue.engine) is None or not _holds_counts(view):
                raise ValueError(f"groups= takes a tensor of one to three uint32, not {view!r}.")
            if "indirect_launch" in queue.engine.limits.features:
                return view
            groups = _read(queue, view)
        sizes = tuple(map(operator.mul, _three("groups", groups), workgroup))
    if any(map(operator.gt, sizes, kernel.max_size)):
        raise ValueError(
            f"A launch of {sizes} is more than {kernel.engine.info.id} allows this kernel, "
            f"{kernel.max_size}. Use larger workgroups, more axes, or several launches."
        )
    return sizes


def bound(queue: Queue, view: View, reads: list[Span]) -> Binding:
    """Three counts for `hal_dispatch`, in memory that the kernel does not write."""
    counts = new_view(queue.engine, view.dtype, (3,), "device")
    if (given := view.nbytes // _WORD.itemsize) < 3:
        fill_items(queue, counts.index(slice(given, 3)), _WORD.type(1).tobytes())
    copy_items(queue, view, View(counts.storage, 0, view.dtype, view.shape))
    span = counts.span()
    assert span is not None
    reads.append(span)
    return Binding(span.block.memory, span.offset, span.nbytes, _WORD, (3,), None, False)


def as_shared_bytes(kernel: Any, given: Any) -> int:
    """It is 0 on a device whose kernels declare all of their shared memory."""
    if not isinstance(given, int | np.integer) or given < 0:
        raise ValueError(f"shared_bytes must be a number of bytes, not {given!r}.")
    limits = kernel.engine.limits
    if "dynamic_shared_memory" not in limits.features:
        return 0
    declared = kernel.interface.shared_bytes if kernel.interface else 0
    if declared + given > limits.max_shared_bytes:
        raise ValueError(
            f"The kernel declares {declared:,} bytes of shared memory and the launch adds "
            f"{given:,}, but {kernel.engine.info.id} allows {limits.max_shared_bytes:,} in all."
        )
    return int(given)


def _holds_counts(view: View) -> bool:
    is_words = view.dtype.kind in "iu" and view.dtype.itemsize == _WORD.itemsize
    return is_words and view.sizes is None and len(view.shape) <= 1 and view.nbytes <= 12


def _read(queue: Queue, view: View) -> list[int]:
    if queue.timeline.captured is not None:
        raise RuntimeError(
            f"{queue.engine.info.id} cannot take groups= from a tensor inside a capture, since the "
            "host has to read it. Launch the most that may be needed, and have the kernel check."
        )
    whole = gathered(queue, view).span()
    assert whole is not None
    download(queue, whole, (counts := np.empty(view.nbytes, np.uint8)))
    return list(counts.view(view.dtype).tolist())


def _three(name: str, given: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise TypeError(f"A launch's {name} is an int, or up to three, not {given!r}.") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"A launch's {name} has one to three axes, none negative, unlike {given}.")
    return sizes + (1,) * (3 - len(sizes))
