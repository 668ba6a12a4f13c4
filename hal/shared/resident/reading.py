"""A bundle's arrays as tensors of the reader's device, or a device's bundle as host arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.selection import device_for
from hal.device.tensor import Tensor
from hal.interop import producer
from hal.plugin import Bytes
from hal.shared.resident.placement import Placement
from hal.shared.resident.tensors import open_tensors
from hal.tree.arrays import Array
from hal.tree.nodes import array_path, pickled_leaves
from hal.tree.outline import Outline
from hal.tree.packed import Description


def check_device(device: object) -> Device:
    if not isinstance(device, Device):
        raise TypeError(f"device must come from hal.open(), not be {device!r}.")
    return device


def resident_tensors(
    subject: str, data: Bytes, description: Description, picks: Sequence[int], device: Device | None
) -> list[Tensor]:
    """Some of a bundle's arrays where they lie: on `device`, if that is the bundle's."""
    placement, specs = Placement.of(data, subject), description.layout.specs()
    assert placement is not None
    try:
        places = placement.places(specs)
    except ValueError as error:
        raise description.damaged(error) from None
    if not picks:
        return []
    if device is None or device.info.id != placement.device:
        device = device_for(placement.device)
    return open_tensors(device, subject, placement, data, [(places[n], specs[n]) for n in picks])


def on_host(sources: list[Any], is_writable: bool = False) -> list[Array]:
    if not sources or not isinstance(sources[0], Tensor):
        return sources
    arrays: list[Array] = sources[0].device.get(sources)
    for array in arrays:
        array.flags.writeable = is_writable
    return arrays


def leaves_on(device: Device, sources: list[Any], outline: Outline, framework: str) -> list[Any]:
    """Each array leaf, as a tensor. An object's arrays stay arrays, as its class expects."""
    indices = range(len(sources)) if outline.ties is None else outline.ties
    pickled = set(pickled_leaves(outline.node))
    leaves: list[Any] = [None] * len(indices)

    def bring(positions: list[int], move: Callable[[list[Any]], list[Any]]) -> None:
        distinct = list(dict.fromkeys(indices[position] for position in positions))
        moved = dict(zip(distinct, move([sources[index] for index in distinct])))
        for position in positions:
            leaves[position] = moved[indices[position]]

    plain = [position for position in range(len(indices)) if position not in pickled]
    bring(list(pickled), on_host)
    bring(plain, lambda chosen: _on_device(device, chosen))
    made: dict[int, Any] = {}
    for position in plain if framework == "torch" else ():
        if id(tensor := leaves[position]) not in made:
            try:
                made[id(tensor)] = _as_torch(tensor), tensor
            except BufferError as error:
                path = array_path(outline.node, None, "tree", position)
                raise TypeError(
                    f"{path} cannot be a torch tensor on {device.info.id}: {error} "
                    "Attach the bundle with no framework, or with no device."
                ) from None
        leaves[position] = made[id(tensor)][0]
    return leaves


def _on_device(device: Device, sources: list[Any]) -> list[Any]:
    if not sources or getattr(sources[0], "device", None) is device:
        return sources
    tensors: list[Tensor] = device.put(sources)
    if isinstance(sources[0], Tensor):
        device.synchronize()
        inner_of(sources[0].device).confirm()  # the copy is good only if its source lasted
    for view in map(inner_of, tensors):
        if view.storage.block is not None:
            view.storage.block.is_constant = True
    return tensors


def _as_torch(tensor: Tensor) -> Any:
    import torch

    try:
        return torch.from_dlpack(producer.unmarked_capsule(inner_of(tensor), tensor.numpy))
    except RuntimeError as error:
        raise BufferError(f"{str(error).rstrip('.')}.") from None
