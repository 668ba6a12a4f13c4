"""Which calls are overdue.

A worker's timeout is for running, as the notes of each call tell. Waiting counts only while the
worker runs nothing and says nothing, as when it is stopped. A server's client counts all of its
wait, and the server may have a limit of its own on running.
"""

from math import inf
from time import monotonic

from hal.ipc.client.driver import Driver
from hal.ipc.client.state import ABANDONED, SENT, Call

#: For a coroutine that has been cancelled to end, before its process is killed.
GRACE_SECONDS = 1.0


def overdue(driver: Driver, is_shared: bool) -> tuple[list[Call], float]:
    """Return the calls that are overdue, and the time until another can be."""
    calls, now = driver.calls, monotonic()
    if now < calls.due:
        return [], calls.due - now
    with driver.lock:
        starts = {call: call.slot.envelope.since for call in calls.in_flight.values()}
        quiet_since = now if any(starts.values()) else driver.heard_at
        # Those that wait here for room wait for a batch, and not for a worker that is stopped.
        is_gathering = any(call.state is SENT and is_gentle(call) for call in starts)
        deadlines = {}
        for call in (*starts, *calls.queued):
            is_wanted, start = call.state is not ABANDONED, starts.get(call) or now
            since = call.since if is_wanted and call.since else inf
            if not is_shared:
                quiet = now if is_gathering and not is_gentle(call) else quiet_since
                since = min(start, max(since, quiet))
                deadlines[call] = since + call.timeout + call.grace
            elif is_wanted:
                deadlines[call] = min(since + call.timeout, start + driver.board.terms.call_timeout)
        calls.due = min(deadlines.values(), default=inf)
    late = [call for call, deadline in deadlines.items() if deadline <= now]
    return late, min([each for each in deadlines.values() if each > now], default=inf) - now


def is_gentle(call: Call) -> bool:
    """True for a coroutine, or a call waiting for its batch: it can be stopped with no kill."""
    return call.slot is not None and bool(call.slot.envelope.is_gentle)


def has_overrun(call: Call, limit: float) -> bool:
    slot = call.slot
    return slot is not None and 0 < slot.envelope.since <= monotonic() - limit
