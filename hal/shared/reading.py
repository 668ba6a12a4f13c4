"""From a bundle's bytes to the tree that a reader has asked for."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from hal._checks import did_you_mean
from hal._importing import import_late
from hal._native.terms import ARRAY, RefusedError, plain_key
from hal.errors import DeviceLostError, NotFoundError
from hal.plugin import Bytes
from hal.plugin.discovery import host_hooks
from hal.shared.arrays import bundle_bytes
from hal.shared.format import Memo, find_array, parse, placement_in
from hal.shared.resident.placement import GoneError
from hal.tree.arrays import Array, to_torch
from hal.tree.nodes import array_path
from hal.tree.outline import Outline

if TYPE_CHECKING:
    from hal.device.device import Device

Key: TypeAlias = str | int | tuple[str | int, ...]
#: The most names among which to look for one that was misspelt, so that a miss stays cheap.
_MOST_HINTS = 100


class Options(NamedTuple):
    path: list[str | int]
    framework: str
    allow_pickle: bool
    device: "Device | None"
    memo: Memo | None = None

    @classmethod
    def checked(cls, key: Key, framework: str, allow_pickle: bool, device: object) -> "Options":
        if framework not in ("numpy", "torch"):
            raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}.")
        try:
            path = list(map(plain_key, key if isinstance(key, tuple) else (key,)))
        except RefusedError:
            raise TypeError(
                f"key must be a str, an int, or a tuple of them, not {key!r}."
            ) from None
        checked = None if device is None else _resident().check_device(device)
        return cls(path, framework, allow_pickle, checked)

    def map(self, name: str) -> "Bytes | None":
        return host_hooks().hal_attach(name, self.framework == "torch" and self.device is None)


def read_newest(name: str, data: Bytes, options: Options) -> tuple[Bytes, Any]:
    """Return the tree, and the bytes that it came from: a later version's, if this one has gone."""
    while True:
        try:
            return data, _read(name, data, options)
        except (DeviceLostError, GoneError):
            if (placement := placement_in(data, name)) is None:
                raise
            if (newer := options.map(name)) is None:
                raise GoneError(*not_found(name, 0).args) from None
            if placement_in(data := newer, name) == placement:
                raise


def sketch(name: str) -> Any:
    """A bundle's tree. Arrays on a device are not read: stand-ins have their shapes and dtypes."""
    options = Options([], "numpy", False, None)
    if (data := options.map(name)) is None:
        raise not_found(name, 0)
    return _read(name, data, options, is_sketch=True)


def not_found(name: str, timeout: float) -> NotFoundError:
    waited = f" after {timeout:g} s" if timeout else ""
    infos = host_hooks().hal_list(_MOST_HINTS)
    hint = (
        did_you_mean(name, (info.name for info in infos if info.kind == "bundle"))
        or "A bundle goes with its publisher and last reader, unless it has persist=True."
    )
    return NotFoundError(f"There is no bundle {name!r}{waited}. {hint}")


def _read(name: str, data: Bytes, options: Options, is_sketch: bool = False) -> Any:
    subject, path = f"Bundle {name!r}", options.path
    if options.framework == "numpy" or options.device is not None:
        data = bundle_bytes(data)
    if path and (array := find_array(data, subject, path)) is not None:
        return _converted([array], Outline(ARRAY, None), options)[1][0]
    description, arrays, encoded = parse(data, subject, options.allow_pickle, options.memo)
    outline, values = description.outline, description.values(encoded)
    picks: Any = range(description.layout.count)
    if path:
        outline, picks, values = outline.part(path, arrays, values, f"In {name!r}, tree")
        arrays = arrays and [arrays[index] for index in picks]
    if arrays is None and is_sketch:
        specs = description.layout.specs()
        arrays = [np.broadcast_to(np.empty((), dtype), shape) for dtype, shape in specs]
    elif arrays is None:
        arrays = _resident().resident_tensors(subject, data, description, picks, options.device)
        if options.device is None:
            arrays = _resident().on_host(arrays, options.framework == "torch")
    outline, arrays = _converted(arrays, outline, options)
    try:
        return outline.build(arrays, values)
    except (AttributeError, TypeError, ValueError) as error:  # what its class cannot hold
        raise description.damaged(error) from error


def _converted(arrays: list[Any], outline: Outline, options: Options) -> tuple[Outline, list[Any]]:
    is_torch = options.framework == "torch"
    if is_torch:
        try:
            import torch
        except ImportError as error:
            raise ImportError("framework='torch' needs PyTorch: pip install torch") from error
    if options.device is not None:
        leaves = _resident().leaves_on(options.device, arrays, outline, options.framework)
        return Outline(outline.node, None), leaves
    return outline, _as_torch(arrays, outline, torch) if is_torch else arrays


def _as_torch(arrays: list[Array], outline: Outline, torch: Any) -> list[Any]:
    tensors: list[Any] = []
    try:
        for array in arrays:
            tensors.append(to_torch(array, torch))
    except TypeError as error:
        path = array_path(outline.node, outline.ties, "tree", len(tensors))
        raise TypeError(f"{path} {error} Attach the bundle as NumPy arrays.") from None
    return tensors


def _resident() -> Any:
    """A process that uses no device need not import `hal.device`."""
    return import_late("hal.shared.resident.reading")
