"""A message in shared memory: a ticket, notes, and a packed tree. The twin of envelopes.pxi.

Exactly one process can take the ticket. It is a POSIX semaphore on which nobody ever waits, which
gives Python the one atomic step that it needs, and the same one that compiled code takes.

By the notes, the two sides of a call tell each other things without a message, which the serving
side could not read while it runs the method. Each note has one writer.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from hal._native.arrays import address_of
from hal._native.packing import Packed
from hal._native.terms import ENVELOPE_BYTES, Array, Interpreter
from hal._native.unpacking import Description, copy_description

_libc = ctypes.PyDLL(None)  # none of these blocks, so they keep the interpreter's lock
#: A description of up to this size is kept, since a loop's messages tend to have the same one.
_MOST_KEPT_BYTES = 16 << 10
#: Where each note lies.
_SINCE, _BADGE, _IS_GIVEN_UP, _IS_GENTLE, _TAKEN, _END = 32, 40, 44, 45, 46, 48
_NO_NOTES = bytes(_END - _SINCE)


class Envelope:
    def __init__(self, view: Array) -> None:
        if len(view) < ENVELOPE_BYTES or not view.flags.writeable:
            raise ValueError("The buffer has no room for a ticket.")
        self.view = view
        self._ticket = ctypes.c_void_p(address_of(view))
        self._bytes = data = view.data
        self._since = data[_SINCE:_BADGE].cast("d")
        self._badge = data[_BADGE:_IS_GIVEN_UP].cast("I")
        self._last: Description | None = None

    def put(self, packed: Packed) -> None:
        """Write a message, with a new ticket and no notes."""
        packed.write(self.view, ENVELOPE_BYTES)
        self._bytes[_SINCE:_END] = _NO_NOTES
        _libc.sem_init(self._ticket, 1, 1)

    def read(
        self,
        interpreter: Interpreter,
        lease: Callable[[int], Array | None],
        resolve: Callable[[list[Any]], None] | None,
    ) -> Any:
        """Return the message's tree, as `Description.read` does."""
        text, found = copy_description(self.view, ENVELOPE_BYTES), self._last
        if found is None or found.text != text or found.interpreter is not interpreter:
            found = Description(text, self.view, ENVELOPE_BYTES, interpreter)
            self._last = found if len(text) <= _MOST_KEPT_BYTES else None
        return found.read(lease, resolve)

    def take_ticket(self) -> bool:
        """Say whether it was still there."""
        return bool(_libc.sem_trywait(self._ticket) == 0)

    def has_ticket(self) -> bool:
        count = ctypes.c_int()
        _libc.sem_getvalue(self._ticket, ctypes.byref(count))
        return count.value > 0

    def note_start(self, since: float) -> None:
        self._since[0] = since

    def note_badge(self, badge: int) -> None:
        self._badge[0] = badge

    def note_giving_up(self) -> None:
        self._bytes[_IS_GIVEN_UP] = True

    def note_gentle(self, is_gentle: bool) -> None:
        self._bytes[_IS_GENTLE] = is_gentle

    def note_taken(self, taken: int) -> None:
        self._bytes[_TAKEN] = taken

    @property
    def since(self) -> float:
        """When the call, or the work on its next item, began. It is 0 while that is not running."""
        return self._since[0]

    @property
    def badge(self) -> int:
        """Which of a named server's clients made it, or 0."""
        return self._badge[0]

    @property
    def is_given_up(self) -> bool:
        return self._bytes[_IS_GIVEN_UP] != 0

    @property
    def is_gentle(self) -> bool:
        """Will it stop soon once it is given up, with no need to kill its process?"""
        return self._bytes[_IS_GENTLE] != 0

    @property
    def taken(self) -> int:
        """How many parts of the reply its caller has taken, modulo 256."""
        return self._bytes[_TAKEN]
