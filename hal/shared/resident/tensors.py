"""Tensors over a bundle's memory."""

import weakref
from collections.abc import Sequence

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.tensor import Tensor
from hal.engine.blocks import Block
from hal.engine.exportable import import_block, take_over
from hal.engine.memory import Engine
from hal.engine.storage import Storage, View
from hal.errors import CorruptDataError, HalError
from hal.plugin import Bytes
from hal.shared.resident.placement import GoneError, Placement
from hal.shared.resident.supply import Supply, lost
from hal.tree.layout import Spec


class _Reader:
    """Lives until the device has freed its imports, and keeps the bundle live for as long."""

    def __init__(
        self, engine: Engine, subject: str, placement: Placement, supply: Supply, data: Bytes
    ) -> None:
        self._engine, self._supply, self._data = weakref.ref(engine), supply, data
        self._subject, self._placement = subject, placement
        if placement.is_mortal:
            engine.depend_on(self)

    def check(self) -> None:
        if not self._supply.is_alive():
            raise lost(self._subject, self._placement)

    def __del__(self) -> None:
        # Work that has finished may have read the memory after it had gone.
        if (engine := self._engine()) is not None and not self._supply.is_alive():
            engine.note_loss(lost(self._subject, self._placement))


def open_tensors(
    device: Device,
    subject: str,
    placement: Placement,
    data: Bytes,
    wanted: Sequence[tuple[tuple[int, int], Spec]],
) -> list[Tensor]:
    """Return a read-only tensor for each place and spec. `data` is the bundle's description."""
    engine = inner_of(device)
    engine.check_open()
    if (supply := Supply.find(placement, subject, is_reader=True)) is None:
        raise gone(subject, placement)
    reader, blocks = _Reader(engine, subject, placement, supply, data), {}
    hook = "hal_import_private" if "hal_import_private" in engine.hooks.present else "hal_import"
    for index in sorted({index for (index, _), _ in wanted}):
        try:
            blocks[index] = block = import_block(engine, supply.exports[index], reader, hook)
        except HalError:
            reader.check()
            raise
        if block.nbytes < placement.sizes[index]:
            raise CorruptDataError(f"{subject} has less memory than it says. Publish it again.")
        block.is_constant = True
        take_over(engine, [block.whole()])
    return [tensor_at(device, blocks[index], offset, spec) for (index, offset), spec in wanted]


def gone(subject: str, placement: Placement) -> HalError:
    if placement.holder:
        return lost(subject, placement)
    return GoneError(
        f"{subject} has gone from {placement.device}, with its publisher and its readers. "
        "Publish it again, with persist=True if it is to outlast them."
    )


def tensor_at(device: Device, block: Block, offset: int, spec: Spec) -> Tensor:
    view = View(Storage(inner_of(device), "device", None), offset, *spec)
    if view.nbytes:
        view.storage.block = block
    return Tensor(device, view)
