"""The compiled core, or its plain twins where that is missing or switched off.

`core.pyx` gathers the .pxi files. The .py file of the same name does the same in the simplest way,
and has the docstrings. tests/native/test_twins.py holds the two equal.
"""

from typing import TYPE_CHECKING

from hal._locks import WITH_HAS_A_GAP, RLock
from hal._native.loading import load_core
from hal._threads import FREE_THREADED

#: Why this process runs on the plain twins, if it does.
why_plain = load_core()
compiled = why_plain is None

if compiled and not TYPE_CHECKING:
    from hal._native import core

    address_of, copy_array, views_of = core.address_of, core.copy_array, core.views_of
    Envelope, Packed, Packer, Signal = core.Envelope, core.Packed, core.Packer, core.Signal
    decode_values, encode_values = core.decode_values, core.encode_values
    Walk, Words, build = core.Walk, core.Words, core.build
    Lock = RLock if FREE_THREADED or WITH_HAS_A_GAP else core.Lock
else:
    from hal._native.arrays import address_of, copy_array, views_of
    from hal._native.envelopes import Envelope
    from hal._native.packing import Packed, Packer
    from hal._native.signals import Signal
    from hal._native.values import decode_values, encode_values
    from hal._native.walking import Walk, build
    from hal._native.words import Words

    Lock = RLock
    if FREE_THREADED and not TYPE_CHECKING:
        from hal._native.words import LockedWords as Words

__all__ = [
    "Envelope",
    "Lock",
    "Packed",
    "Packer",
    "Signal",
    "Walk",
    "Words",
    "address_of",
    "build",
    "compiled",
    "copy_array",
    "decode_values",
    "encode_values",
    "views_of",
    "why_plain",
]
