"""Registering shared memory with a device, once, so that uploads from it need no staging.

A mapping is registered whole or not at all: a driver may refuse any library's copy that crosses
the edge of a registered range.
"""

from collections import Counter
from collections.abc import Iterable

from hal.engine.blocks import Block, Span
from hal.engine.memory import Engine
from hal.plugin import Memory
from hal.tree.arrays import Array
from hal.tree.mappings import Mapping, mapping_of

#: Below these, staging is as quick. The host must wait for a copy from a slot, which may change.
_BUNDLE_BYTES, _SLOT_BYTES = 512 << 10, 2 << 20
#: Pinning costs about what staging does, so a bundle is pinned once this much of it is wanted.
_BUNDLE_PART = 1 / 4


def expect(engine: Engine, arrays: Iterable[Array]) -> None:
    """Before some uploads, register each bundle of which they will together read enough."""
    wanted: Counter[Mapping] = Counter()
    for array in arrays:
        if (mapping := _suitable(engine, array)) and mapping.is_constant:
            wanted[mapping] += array.nbytes
    for mapping, nbytes in wanted.items():
        if nbytes >= _BUNDLE_PART * mapping.data.nbytes:
            _block_for(engine, mapping, nbytes)


def find(engine: Engine, array: Array) -> tuple[Span, bool] | None:
    """Return the array's bytes as a copy can read them, and whether they never change."""
    mapping = _suitable(engine, array)
    if mapping is None or (block := _block_for(engine, mapping, array.nbytes)) is None:
        return None
    start = array.ctypes.data - mapping.address
    return Span(block, start, start + array.nbytes), mapping.is_constant


def _suitable(engine: Engine, array: Array) -> Mapping | None:
    if (
        array.nbytes < _BUNDLE_BYTES
        or "hal_register" not in engine.hooks.present
        or not (array.flags.c_contiguous and array.dtype.isnative)
        or (mapping := mapping_of(array)) is None
    ):
        return None
    if not mapping.is_constant and (array.nbytes < _SLOT_BYTES or engine.backlog.lanes):
        return None  # waiting behind a callback might never end
    return mapping


def _block_for(engine: Engine, mapping: Mapping, nbytes: int) -> Block | None:
    with engine.lock:
        engine.check_open()
        state = engine.registered.get(mapping, 0)
        if not isinstance(state, int):
            return state
        data = mapping.data
        # A slot pays only if it is used again.
        if state + nbytes <= (_BUNDLE_PART if mapping.is_constant else 1) * data.nbytes:
            engine.registered[mapping] = state + nbytes
            return None
        engine.registered[mapping] = None  # so other threads stage meanwhile

    def adopt(memory: Memory | None) -> Block | None:
        engine.registered[mapping] = block = None if memory is None else engine.adopt(memory, data)
        return block

    return engine.call_slow_hook("hal_register", (data,), adopt)
