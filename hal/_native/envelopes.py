"""A message in shared memory: its ticket, then its packed tree. The twin of envelopes.pxi.

Exactly one process can take the ticket. It is a POSIX semaphore on which nobody ever waits, which
gives Python the one atomic step that it needs, and the same one that compiled code takes.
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


class Envelope:
    def __init__(self, view: Array) -> None:
        if len(view) < ENVELOPE_BYTES or not view.flags.writeable:
            raise ValueError("The buffer has no room for a ticket.")
        self.view = view
        self._ticket = ctypes.c_void_p(address_of(view))
        self._last: Description | None = None

    def put(self, packed: Packed) -> None:
        """Write a message, with a new ticket."""
        packed.write(self.view, ENVELOPE_BYTES)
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
