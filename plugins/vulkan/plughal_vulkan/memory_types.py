"""Which of a device's memory types each kind of tensor goes in."""

from collections.abc import Sequence
from typing import NamedTuple

from hal.plugin import Kind

# VkMemoryPropertyFlagBits. A type with any other bit (lazily allocated, protected, or AMD's
# uncached debugging types) is left alone.
LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap_bytes: int


def candidates(types: Sequence[MemoryType], kind: Kind) -> list[MemoryType]:
    """The types to try, best first."""
    plain = [each for each in types if each.flags <= LOCAL | VISIBLE | COHERENT | CACHED]
    if kind == "host":
        # The host reads uncached memory dozens of times more slowly, which outweighs flushing.
        # A local type that is visible may be a window of 256 MiB onto a discrete GPU.
        return sorted(
            (each for each in plain if each.flags & VISIBLE),
            key=lambda each: (~each.flags & CACHED, ~each.flags & COHERENT, each.flags & LOCAL),
        )
    # Never the host's memory: a tensor that spilled there would slow its kernels in silence.
    local = [each for each in plain if each.flags & LOCAL]
    wants_map = kind == "device"
    return sorted(
        local,
        key=lambda each: (
            not (wants_map and _is_quick_to_map(each)),
            -each.heap_bytes,
            each.flags & VISIBLE,
        ),
    )


def is_mapped(memory_type: MemoryType, kind: Kind, staged: bool) -> bool:
    return kind == "host" or (kind == "device" and not staged and _is_quick_to_map(memory_type))


def _is_quick_to_map(memory_type: MemoryType) -> bool:
    """True of a GPU that shares the host's memory and its caches."""
    return memory_type.flags == LOCAL | VISIBLE | COHERENT | CACHED
