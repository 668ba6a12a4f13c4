"""Loading a PyTorch module from attached tensors."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from hal.tree.arrays import is_torch


def load_state_dict(module: Any, state: Mapping[str, Any], *, strict: bool = True) -> Any:
    """Make the tensors of `state` the module's own, with no copy. Returns what torch's does.

    Unlike `module.load_state_dict(state, assign=True)`, it keeps tied weights one parameter, takes
    non-persistent buffers too, and if `strict` refuses to leave one on the meta device.
    """
    import torch

    if not isinstance(module, torch.nn.Module) or not isinstance(state, Mapping):
        raise TypeError(
            "load_state_dict takes a torch.nn.Module and a dict of tensors, not a "
            f"{type(module).__name__} and a {type(state).__name__}."
        )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    buffers = dict(module.named_buffers(remove_duplicate=False))
    loaded: Any = OrderedDict(state)
    _follow_ties(parameters | buffers, loaded)
    # Left to itself, torch would make a parameter for each name.
    made: dict[tuple[int, bool], Any] = {}
    for name, old in parameters.items():
        if is_torch(new := loaded.get(name)):
            # Empty tensors have no address to tell them apart, so they arrive tied.
            key = id(new if new.numel() else old), old.requires_grad
            loaded[name] = made.setdefault(key, torch.nn.Parameter(new, old.requires_grad))
    own = module.state_dict()
    transient = {name: loaded.pop(name) for name in buffers if name in loaded and name not in own}
    for name, tensor in transient.items():
        if tensor.shape != buffers[name].shape:
            raise RuntimeError(  # as torch does for the others
                f"There is a size mismatch for {name}: the state has {tuple(tensor.shape)}, and "
                f"the module {tuple(buffers[name].shape)}. Build it as it was when published."
            )
    # A tree does not carry the layers' versions, and some layers take none to mean the oldest.
    versions = getattr(state, "_metadata", None) or getattr(own, "_metadata", None)
    loaded._metadata = versions  # noqa: SLF001 (torch's own name for them)
    result = module.load_state_dict(loaded, strict=strict, assign=True)
    for name, tensor in transient.items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, tensor)
    if strict and (empty := [name for name, buffer in module.named_buffers() if buffer.is_meta]):
        raise ValueError(
            f"The buffer {empty[0]!r} is still on the meta device, since a state_dict leaves out "
            "non-persistent ones. Publish `model.state_dict() | dict(model.named_buffers())`."
        )
    return result


def _follow_ties(own: dict[str, Any], loaded: dict[str, Any]) -> None:
    """Give one tensor to all the names that have one in the module. A file may keep just one."""
    first: dict[int, str] = {}
    for name in filter(loaded.__contains__, own):
        if isinstance(new := loaded[name], np.ndarray):
            raise TypeError(f"state[{name!r}] is a NumPy array. Attach with framework='torch'.")
        twin = first.setdefault(id(own[name]), name)
        if new is not loaded[twin] and not new.equal(loaded[twin]):
            raise ValueError(
                f"The module ties {name!r} to {twin!r}, but their values in the state differ. "
                "Build it without that tie, or leave one of them out."
            )
    for name, tensor in own.items():
        if id(tensor) in first:
            loaded[name] = loaded[first[id(tensor)]]
