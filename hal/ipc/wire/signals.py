"""Signals: the few bytes that go through a channel to announce each message.

A signal repeats its sender's whole state (what it has read, leases and owns) instead of reporting
changes. So one that is lost, to Ctrl-C at the wrong moment, is made good by the next.

| field | meaning |
| --- | --- |
| `number` | the call that it makes or answers |
| `sequence`, `index` | which of the sender's messages it announces, and that message's slot |
| `seen` | the last of the receiver's messages that the sender has read |
| `masks` | two of equal size: the sender's slots that exist, and the receiver's that it leases |
| `epoch` | when it changes, the receiver replaces its slots, since word of one may have been lost |
| `token` | the slot's export token, if the slot is new |
| `name` | the method's name, or a few words |
"""

from hal._native import Signal

#: Requests. CALL_ON is a call of its first argument's method. A PING never waits for a thread, and
#: nor does a NUDGE, which only has the serving side look at the notes of the client's calls.
START, CALL, CALL_ON, PING, NUDGE = range(5)
#: Replies. A PONG's tree has the client's calls that have yet to be answered, each with the count
#: of its parts so far. A stream is an empty PART, then a PART for each item, and then its reply.
RESULT, ERROR, PONG, PART = range(5, 9)
#: The rest have no slot. FAILED is a message that could not be written or read, and an exception
#: stands in for its tree. WITHDRAWN is a call that was taken back before it began, or a coroutine
#: that was cancelled. WELCOME's number is how many calls the server takes at once, and its name is
#: how many threads that has. TRACE asks the serving side to join a trace.
FAILED, WITHDRAWN, NUDGED, WELCOME, GOODBYE, TRACE = range(9, 15)
#: Why a named server says goodbye.
STOPPED, FULL, OUT_OF_DESCRIPTORS, HAS_REPLICAS = range(4)

#: In place of a name, each message of a stream has one byte. That counts the parts before it, so
#: that a loss is noticed, and may ask for a nudge when it has been read, or when it has been taken.
COUNT_MASK, NUDGE_IF_READ, NUDGE_IF_TAKEN = 63, 64, 128

#: The most that a method's name takes of a backend's 250 bytes.
MAX_NAME_BYTES = 118
#: How many calls a client sends ahead of those that the server's threads can be running.
CALLS_AHEAD = 7
#: What a channel may have to hold besides calls or their replies, such as pings.
SPARE_SIGNALS = 8
#: The most calls in flight on one link, and the most unread messages of its streams. With leases
#: and pings, each needs one of 256 slots.
MOST_CALLS, MOST_PARTS = 207, 16

#: The flags: has the message a parcel, and is the first descriptor its slot's? The other bits are
#: the protocol's version, since a server and its client may be of different releases.
HAS_PARCEL, HAS_SLOT_DESCRIPTOR, VERSION = 1, 2, 4 << 2


def heading_of(data: bytes) -> tuple[int | None, int, bytes]:
    """Its kind, call number and name. The kind is None if it is cut short."""
    signal = Signal()
    return (signal.kind, signal.number, signal.name) if signal.decode(data) else (None, 0, b"")


def trace_notice(key: int) -> bytes:
    """The one signal that says nothing of its sender's state."""
    signal = Signal()
    signal.flags, signal.kind, signal.number = VERSION, TRACE, key
    return signal.encode()


#: In place of a method's name, it asks for the attribute that the argument names or, with a
#: second argument, whether that can be called.
GET = "<get>"
#: And this asks for nothing, and is left out of the statistics.
PROBE = "<probe>"
