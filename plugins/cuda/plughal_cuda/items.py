"""What the kernel in items.cu takes."""

import math
import struct

from hal.plugin import Items

_TYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64"),
)
ITEM_TYPES = frozenset(_TYPES)
_AXES = 6
_LAYOUT = struct.Struct(f"={_AXES}I{2 * _AXES + 2}i")
#: The kernel loops, so this many threads do for any size.
_MOST_THREADS = 1 << 20


def launch_for(source: Items, target: Items) -> tuple[tuple[int, int, int], tuple[object, ...]]:
    """The size of its launch, and its values."""
    padding = (1,) * (_AXES - len(target.shape))
    sizes, read, written = (
        (*each[::-1], *padding) for each in (target.shape, source.strides, target.strides)
    )
    types = _TYPES.index(source.dtype.name), _TYPES.index(target.dtype.name)
    x = min(sizes[0], _MOST_THREADS if sizes[1] == 1 else 1 << 12)
    y = min(sizes[1], _MOST_THREADS // x, 0xFFFF)
    z = min(math.prod(sizes[2:]), _MOST_THREADS // (x * y), 0xFFFF)
    first, second = ((side.memory.address or 0) + side.offset for side in (source, target))
    return (x, y, z), (first, 0, second, 0, _LAYOUT.pack(*sizes, *read, *written, *types))
