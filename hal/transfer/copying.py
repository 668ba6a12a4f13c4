"""Copying one tensor to another, which may be on another device."""

import numpy as np

from hal.engine.arranged import view_for
from hal.engine.blocks import Span, shares_of
from hal.engine.items import copy_items, gathered
from hal.engine.queue import (
    COMMAND_BYTES,
    Queue,
    check_writable,
    copy_arguments,
    issue,
    order,
    queue_for,
)
from hal.engine.staging import download, upload
from hal.engine.storage import View, new_view

#: A copy between devices passes through this much host memory at a time.
_RELAY_BYTES = 16 << 20


def need_host(source: View, target: View) -> bool:
    """Say whether a copy must go through the host, which alone can learn a bounded view's shape."""
    is_bounded = source.sizes is not None or target.sizes is not None
    return is_bounded and source.arrangement != target.arrangement


def copy(queue: Queue, source: View, target: View) -> None:
    """The queue is of the target's device, and the views do not need the host."""
    if source.shape != target.shape or source.dtype != target.dtype:
        raise ValueError(
            f"The source is {source.dtype} {source.shape}, but the target is "
            f"{target.dtype} {target.shape}. They must be the same."
        )
    if source.arrangement != target.arrangement or source.is_strided:
        copy_items(queue, _on_device(queue, source), target)
        return
    read, written = source.span(), target.span()
    if read is None or written is None:
        return
    if source.storage.engine is queue.engine:
        queue.copy(read, written)
        return
    theirs = queue_for(source.storage.engine, None)
    check_writable([written])
    queue.check_not_captured()
    theirs.check_not_captured()
    if _copy_from_peer(theirs, read, queue, written):
        return
    relay = np.empty(min(read.nbytes, _RELAY_BYTES), np.uint8)
    for done in range(0, read.nbytes, _RELAY_BYTES):
        part = relay[: read.nbytes - done]
        download(theirs, read.part(done, part.size), part)
        upload(queue, written.part(done, part.size), part)


def _on_device(queue: Queue, view: View) -> View:
    """The view, or a copy of it if it is on another device than the queue."""
    if (engine := view.storage.engine) is queue.engine:
        return view
    queue.check_not_captured()
    if view.is_strided:
        view = gathered(queue_for(engine, None), view)
    storage = new_view(queue.engine, view.dtype, view.shape, "storage").storage
    copy(queue, view, made := view_for(storage, 0, view.spec()))
    return made


def _copy_from_peer(source: Queue, read: Span, target: Queue, written: Span) -> bool:
    """Queue a copy between two devices of one backend, or say False if the host must relay it."""
    other, theirs, engine, ours = source.engine, source.timeline, target.engine, target.timeline
    backend = engine.hooks.owner
    if not backend.has_peers or type(other.hooks.owner) is not type(backend):
        return False
    first, second = sorted((engine, other), key=id)
    with first.lock, second.lock:
        first.check_open()
        second.check_open()
        # Callbacks and other libraries are waited for on the host, and failures are raised there.
        if engine.backlog.lanes or other.backlog.lanes or shares_of([read, written]):
            return False
        order(theirs, [read], [])
        if theirs.is_doomed:
            return False
        issue(ours, [], [], "hal_wait", (other.hooks.hal_record(theirs.handle),))
        try:
            issue(ours, [], [written], "hal_copy", copy_arguments(read, written))
        finally:
            # To the source's tracker, this wait is the read: writes and frees come after it.
            issue(theirs, [read], [], "hal_wait", (ours.point_after(ours.queued)[1],))
    target.pace(COMMAND_BYTES)
    return True
