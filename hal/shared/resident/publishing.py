"""Putting a bundle's arrays on a device, and keeping them there until the publisher lets go."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.tensor import Tensor
from hal.engine.blocks import Block
from hal.engine.checks import device_dtype
from hal.engine.exportable import hand_over, import_block, wait_for_users
from hal.engine.memory import Engine
from hal.engine.queue import queue_for
from hal.errors import OutOfMemoryError
from hal.plugin.discovery import host_hooks
from hal.shared.format import HEADER_BYTES, describe_resident
from hal.shared.resident import holder
from hal.shared.resident.placement import Claim, Placement
from hal.shared.resident.reading import check_device
from hal.shared.resident.supply import Supply, lost
from hal.shared.resident.tensors import tensor_at
from hal.transfer.putting import borrower_for
from hal.tree.flatten import Flat
from hal.tree.layout import Spec


class _Published(NamedTuple):
    draft: object
    claim: Claim
    supply: Supply


#: By the id of its draft, each bundle that this process has published and not let go of.
_published: dict[int, _Published] = {}
os.register_at_fork(after_in_child=_published.clear)


def take_apart(
    tree: Any, walk: type[Flat], device: Device
) -> tuple[Flat, Callable[[list[Tensor]], object]]:
    """Return it with what writes its arrays. Those on the device do not pass through the host."""
    queue = queue_for(inner_of(check_device(device)), None)
    flat = walk(tree, "tree", borrower_for(queue))
    flat.check_dtypes()
    for index, leaf in enumerate(flat.arrays if flat.has_tensors else ()):
        if isinstance(leaf, Tensor) and leaf.sizes is not None:
            flat.arrays[index] = leaf.numpy()  # only the host can learn its real shape
        elif isinstance(leaf, Tensor):
            inner_of(leaf).check_live(flat.path(index))
    return flat, lambda tensors: device.put(flat.arrays, tensors)


def publish(
    name: str,
    flat: Flat,
    specs: Sequence[Spec],
    fill: Callable[[list[Tensor]], object],
    device: Device,
    replace: bool,
    persist: bool,
) -> tuple[int, object]:
    """Return the bundle's size and its draft. `fill` writes a tensor for each of `specs`."""
    engine, hooks, subject = inner_of(check_device(device)), host_hooks(), f"Bundle {name!r}"
    with engine.lock:
        remedy = "Publish it with no device, and attach it with one."
        engine.optional_hook("hal_export", "cannot share memory between processes", remedy=remedy)
    queue_for(engine, None).check_not_captured()
    specs = [(device_dtype(dtype), shape) for dtype, shape in specs]
    is_mortal = bool(specs) and not engine.hooks.owner.exports_outlive
    placement = Placement.plan(device.info.id, specs, is_mortal)
    describe = describe_resident(flat, specs)  # which checks the tree before any work is done
    draft = hooks.hal_create(name, HEADER_BYTES, replace)
    try:
        with contextlib.ExitStack() as stack:
            if is_mortal:
                pid = stack.enter_context(holder.starting(name, placement, persist))
                placement = placement.held_by(pid)
                if (supply := Supply.find(placement, subject)) is None:
                    raise lost(subject, placement)
                blocks = [import_block(engine, export, supply) for export in supply.exports]
            else:
                blocks = _allocate(engine, placement, subject)
            _fill(device, blocks, placement, specs, fill)
            if not is_mortal:
                with engine.lock:
                    engine.check_open()
                    exports = [engine.hooks.hal_export(block.memory) for block in blocks]
                supply = Supply(placement.id, exports)
                if persist and specs:
                    pid = stack.enter_context(holder.starting(name, placement, persist))
                    placement = placement.held_by(pid)
            assert supply is not None
            if not supply.is_alive():
                raise lost(subject, placement)
            data = describe(placement.encode())
            hooks.hal_extend(draft, data.nbytes)
            hooks.hal_write(draft, 0, [data])
            hooks.hal_commit(draft, persist)
            if not persist:
                _published[id(draft)] = _Published(draft, Claim(name, placement.id), supply)
    except BaseException:
        let_go(draft)
        hooks.hal_release(draft)
        raise
    finally:
        blocks, exports, supply = [], [], None  # or a traceback would keep the memory
    return data.nbytes + sum(placement.sizes), draft


def let_go(draft: object) -> None:
    _published.pop(id(draft), None)


def review() -> None:
    """Let go of the memory of the bundles that have lost their names."""
    for each in list(_published.values()):
        if not each.claim.holds():
            let_go(each.draft)


def _allocate(engine: Engine, placement: Placement, subject: str) -> list[Block]:
    blocks: list[Block] = []
    try:
        for size in placement.sizes:
            blocks.append(engine.allocate_exportable(size, "device"))
    except OutOfMemoryError as error:
        blocks.clear()
        needed = f"{sum(placement.sizes):,} bytes of {placement.device}"
        raise OutOfMemoryError(f"{subject} needs {needed}. {error}") from None
    return blocks


def _fill(
    device: Device,
    blocks: list[Block],
    placement: Placement,
    specs: Sequence[Spec],
    fill: Callable[[list[Tensor]], object],
) -> None:
    engine, places = inner_of(device), placement.places(specs)
    tensors = [tensor_at(device, blocks[n], at, spec) for (n, at), spec in zip(places, specs)]
    try:
        fill(tensors)
        if engine.backlog.lanes:
            queue_for(engine, None).finish()
        wait_for_users(engine, [block.whole() for block in blocks], True, may_skip=False)
        wait_for_users(engine, hand_over(engine, map(Block.whole, blocks)), True, may_skip=False)
        engine.confirm()
    finally:
        for tensor in tensors:
            tensor.free()
        blocks = []
