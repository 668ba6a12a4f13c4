"""Copying straight from one open device to another of the same backend."""

from hal.device.commands import COMMAND_BYTES, issue, order, pace, shares_of
from hal.device.context import Context, Span
from hal.device.copies import copy_arguments
from hal.device.timeline import Timeline

_Side = tuple[Context, Timeline, Span]


def copy(source: _Side, target: _Side) -> bool:
    """Queue the copy, or say False if it has to go through the host."""
    (other, theirs, read), (context, ours, written) = source, target
    backend = context.hooks.owner
    if not backend.has_peers or type(other.hooks.owner) is not type(backend):
        return False
    first, second = sorted((context, other), key=id)
    with first.lock, second.lock:
        first.check_open()
        second.check_open()
        # Callbacks and other libraries are waited for on the host, and failures are raised there.
        if context.backlog.lanes or other.backlog.lanes or shares_of([read, written]):
            return False
        order(theirs, [read], ())
        if theirs.is_doomed:
            return False
        issue(ours, (), (), "hal_wait", (other.hooks.hal_record(theirs.handle),))
        try:
            issue(ours, (), [written], "hal_copy", copy_arguments(read, written))
        finally:
            # To the source's tracker, this wait is the read: writes and frees come after it.
            issue(theirs, [read], (), "hal_wait", (ours.point_after(ours.queued)[1],))
    pace(context, ours, COMMAND_BYTES)
    return True
