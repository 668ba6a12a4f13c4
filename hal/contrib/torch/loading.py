"""Loading a PyTorch module from attached tensors."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from hal.contrib.torch import pretrained, reports
from hal.tree.arrays import is_torch

_COUNTER = "num_batches_tracked"


def load_state_dict(module: Any, state: Mapping[str, Any], *, strict: bool = True) -> Any:
    """Make the tensors of `state` the module's own, with no copy. Returns what torch's does.

    Unlike `module.load_state_dict(state, assign=True)`, it keeps tied weights one parameter, takes
    non-persistent buffers too, and fits a checkpoint to a transformers model as `from_pretrained`
    does. Whatever stays on the meta device is among the missing keys, and if `strict` a parameter
    or a buffer that does is refused.
    """
    import torch

    if not isinstance(module, torch.nn.Module) or not isinstance(state, Mapping):
        raise TypeError(
            "load_state_dict takes a torch.nn.Module and a dict of tensors, not a "
            f"{type(module).__name__} and a {type(state).__name__}."
        )
    before, own = _tensors_of(module), module.state_dict()
    renamed = pretrained.names_for(module, state.keys(), before)
    loaded: Any = OrderedDict((renamed.get(key, key), value) for key, value in state.items())
    _follow_ties(module, before, loaded)
    _supply_buffers(module, own, loaded, torch)
    _make_parameters(module, loaded, torch)
    transient = _take_transient(module, own, loaded)
    # A tree does not carry the layers' versions, and some layers take none to mean the oldest.
    versions = getattr(state, "_metadata", None) or getattr(own, "_metadata", {})
    # Copies, since torch notes `assign` in them, and its next load of the state would obey that.
    loaded._metadata = {path: dict(each) for path, each in versions.items()}  # noqa: SLF001
    result = module.load_state_dict(loaded, strict=False, assign=True)
    for name, tensor in transient.items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, tensor)

    after = _tensors_of(module)
    hollow = [name for name, tensor in after.items() if tensor.is_meta]
    stale = reports.stale_attributes(module, before.values(), after.values())
    if strict:
        needless = pretrained.needless(module, result.unexpected_keys, renamed)
        unexpected = [key for key in result.unexpected_keys if key not in needless]
        if result.missing_keys or unexpected:
            raise reports.mismatch(module, state, result.missing_keys, unexpected)
        if hollow:
            raise reports.left_on_meta(hollow, own)
        if stale:
            warnings.warn(reports.left_behind(stale), stacklevel=2)
    result.missing_keys[:] = dict.fromkeys([*result.missing_keys, *hollow, *stale])
    return result


def _tensors_of(module: Any) -> dict[str, Any]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return parameters | dict(module.named_buffers(remove_duplicate=False))


def _follow_ties(module: Any, own: dict[str, Any], loaded: dict[str, Any]) -> None:
    """Give one tensor to all the names that have one in the module. A file may keep just one."""
    first: dict[int, str] = {}
    apart = set()
    for name in filter(loaded.__contains__, own):
        if isinstance(new := loaded[name], np.ndarray):
            raise TypeError(f"state[{name!r}] is a NumPy array. Attach with framework='torch'.")
        twin = first.setdefault(id(own[name]), name)
        if new is not loaded[twin] and not new.equal(loaded[twin]):
            if not pretrained.untie(module, name, twin):
                raise ValueError(
                    f"The module ties {name!r} to {twin!r}, but their values in the state differ. "
                    "Build it without that tie, or leave one of them out."
                )
            apart.add(name)
    for name, tensor in own.items():
        if id(tensor) in first and name not in apart:
            loaded[name] = loaded[first[id(tensor)]]


def _supply_buffers(module: Any, own: dict[str, Any], loaded: dict[str, Any], torch: Any) -> None:
    """Add those that a checkpoint need not have, on the device of the rest."""
    device = next((each.device for each in loaded.values() if is_torch(each)), "cpu")
    absent = {name: each for name, each in module.named_buffers() if name not in loaded}
    wanted = {name for name, each in absent.items() if each.is_meta and name not in own}
    for name, buffer in pretrained.computed_buffers(module, wanted, torch).items():
        loaded[name] = buffer.to(device)
    for name, old in absent.items():
        # Batch norms had no counter before torch 0.4.1, and many a ResNet is that old.
        if name.endswith(_COUNTER) and name.removesuffix(_COUNTER) + "running_mean" in loaded:
            loaded[name] = torch.zeros_like(old, device=device)


def _make_parameters(module: Any, loaded: dict[str, Any], torch: Any) -> None:
    """Left to itself, torch would make a parameter for each name."""
    made: dict[tuple[int, bool], Any] = {}
    for name, old in module.named_parameters(remove_duplicate=False):
        if name in loaded and is_torch(new := loaded[name]):
            # Empty tensors have no address to tell them apart, so they arrive tied.
            key = id(new if new.numel() else old), old.requires_grad
            loaded[name] = made.setdefault(key, torch.nn.Parameter(new, old.requires_grad))


def _take_transient(module: Any, own: dict[str, Any], loaded: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the non-persistent buffers, which torch would not load."""
    transient = {}
    for name, old in module.named_buffers(remove_duplicate=False):
        if name in loaded and name not in own:
            transient[name] = new = loaded.pop(name)
            if new.shape != old.shape:
                raise RuntimeError(  # as torch does for the others
                    f"There is a size mismatch for {name}: the state has {tuple(new.shape)}, and "
                    f"the module {tuple(old.shape)}. Build it as it was when published."
                )
    return transient
