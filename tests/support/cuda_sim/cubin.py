"""What a driver reads from a cubin: each kernel's parameters and its most threads."""

import math
import struct
from typing import NamedTuple

_INFO = ".nv.info."
_SIZED, _PARAMETER, _MAX_THREADS = 4, 0x17, 0x05
_RESERVED_BYTES = 1024


class Entry(NamedTuple):
    parameter_sizes: list
    max_threads: int
    shared_bytes: int


def entries(image):
    """By mangled name."""
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", image, 40),
        struct.unpack_from("<3H", image, 58),
    )
    sections = [struct.unpack_from("<I20xQQ", image, table + n * size) for n in range(count)]
    named = {}
    for name_at, start, length in sections:
        at = sections[names][1] + name_at
        named[image[at : image.index(0, at)].decode()] = start, length
    # From sm_90 on, a size counts the system's own part too, which no limit or attribute does.
    reserved = _RESERVED_BYTES if b".nv.reservedSmem" in image else 0
    return {
        name.removeprefix(_INFO): Entry(
            *_entry(image[start : start + length]),
            max(named.get(name.replace("info", "shared", 1), (0, 0))[1] - reserved, 0),
        )
        for name, (start, length) in named.items()
        if name.startswith(_INFO)
    }


def _entry(info):
    sizes, max_threads, at = {}, 1024, 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute == _PARAMETER:
            ordinal, flags = struct.unpack_from("<4xH2xI", info, at + 4)
            sizes[ordinal] = flags >> 18
        elif attribute == _MAX_THREADS:
            max_threads = math.prod(struct.unpack_from("<3I", info, at + 4))
        at += 4 + (length if form == _SIZED else 0)
    return [sizes[ordinal] for ordinal in range(len(sizes))], max_threads
