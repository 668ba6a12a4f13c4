"""Registering shared memory with a device, once, so that uploads from it need no staging.

A mapping is registered whole or not at all: a driver may refuse any library's copy that crosses
the edge of a registered range.
"""

from collections import Counter
from collections.abc import Iterable

from hal.device.context import Block, Context, Span
from hal.tree.arrays import Array
from hal.tree.mappings import Mapping, mapping_of

#: Below these, staging is as quick. The host must wait for a copy from a slot, which may change.
_BUNDLE_BYTES, _SLOT_BYTES = 512 << 10, 2 << 20
#: Pinning costs about what staging does, so a bundle is pinned once this much of it is wanted.
_BUNDLE_PART = 1 / 4


def expect(context: Context, arrays: Iterable[Array]) -> None:
    """Register at once each bundle that is worth it for these uploads together."""
    wanted: Counter[Mapping] = Counter()
    for array in arrays:
        if (mapping := _suitable(context, array)) and mapping.is_constant:
            wanted[mapping] += array.nbytes
    for mapping, nbytes in wanted.items():
        if nbytes >= _BUNDLE_PART * mapping.data.nbytes:
            _block_for(context, mapping, nbytes)


def find(context: Context, array: Array) -> tuple[Span, bool] | None:
    """Return the array's bytes as a copy can read them, and whether they never change."""
    mapping = _suitable(context, array)
    if mapping is None or (block := _block_for(context, mapping, array.nbytes)) is None:
        return None
    start = array.ctypes.data - mapping.address
    return (block, start, start + array.nbytes), mapping.is_constant


def _suitable(context: Context, array: Array) -> Mapping | None:
    if (
        array.nbytes < _BUNDLE_BYTES
        or "hal_register" not in context.hooks.present
        or not (array.flags.c_contiguous and array.dtype.isnative)
        or (mapping := mapping_of(array)) is None
    ):
        return None
    if not mapping.is_constant and (array.nbytes < _SLOT_BYTES or context.backlog.lanes):
        return None  # waiting behind a callback might never end
    return mapping


def _block_for(context: Context, mapping: Mapping, nbytes: int) -> Block | None:
    with context.lock:
        context.check_open()
        state = context.registered.get(mapping, 0)
        if not isinstance(state, int):
            return state
        data = mapping.data
        # A slot pays only if it is used again.
        if state + nbytes <= (_BUNDLE_PART if mapping.is_constant else 1) * data.nbytes:
            context.registered[mapping] = state + nbytes
            return None
        memory = context.hooks.hal_register(data)
        block = context.registered[mapping] = (
            None if memory is None else context.adopt(memory, data)
        )
        return block
