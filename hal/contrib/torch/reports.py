"""What a load has left undone, and how to put that right."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hal.contrib.torch.pretrained import is_pretrained
from hal.tree.arrays import is_torch

_MOST_NAMES = 8
_WHOLE_STATE = "`model.state_dict() | dict(model.named_buffers())`"
#: Beside a parameter with such an ending, the plain attribute is made anew on each call.
_DERIVED = "_g", "_orig"


def stale_attributes(module: Any, before: Iterable[Any], after: Iterable[Any]) -> list[str]:
    """Tensors that are neither parameters nor buffers, and are on meta or in replaced memory."""
    replaced = set(map(_memory_of, before)).difference(map(_memory_of, after), [0])
    attributes = _attributes(module)
    return [name for name, each in attributes if each.is_meta or _memory_of(each) in replaced]


def _memory_of(tensor: Any) -> int:
    """The same for all views of one storage. 0 if it has none."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, ValueError):  # a sparse or a lazy one
        return 0


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    for path, layer in module.named_modules():
        for name, value in vars(layer).items():
            is_derived = is_torch(value) and any(hasattr(layer, name + end) for end in _DERIVED)
            if name in ("_parameters", "_buffers") or is_derived:
                continue
            place = f"{path}.{name}".lstrip(".")
            items: Any = [(None, value)]
            if isinstance(value, dict | list | tuple):
                items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items:
                if is_torch(item):
                    yield place if key is None else f"{place}[{key!r}]", item


def mismatch(
    module: Any, state: Mapping[Any, Any], missing: Sequence[str], unexpected: Sequence[str]
) -> RuntimeError:
    """In the words of torch's own error, which programs look for."""
    parts = [f"Error(s) in loading state_dict for {type(module).__name__}:"]
    for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
        if names:
            quoted = ", ".join(f'"{name}"' for name in names)
            parts.append(f"{kind} key(s) in state_dict: {quoted}.")
    return RuntimeError("\n\t".join([*parts, _remedy(module, state, missing, unexpected)]))


def _remedy(
    module: Any, state: Mapping[Any, Any], missing: Sequence[str], unexpected: Sequence[str]
) -> str:
    if not missing:
        return "If the module is meant to do without those, leave them out or pass strict=False."
    name = missing[0]
    for key, part in state.items():
        if isinstance(part, Mapping) and any(str(each).endswith(name) for each in part):
            return f"The weights are in state[{key!r}]. Pass that, or attach with key={key!r}."
    for key in unexpected:
        if key.endswith(f".{name}"):
            prefix = key.removesuffix(name)
            return (
                f"The state's keys begin with {prefix!r}. Pass "
                f"`{{key.removeprefix({prefix!r}): tensor for key, tensor in state.items()}}`."
            )
        if name.endswith(f".{key}"):
            return f"The state is that of a part. Load it into {name.removesuffix(f'.{key}')!r}."
    if is_pretrained(module):
        return (
            "from_pretrained initializes a head that a checkpoint lacks, and converts other "
            f"layouts. Load the model with it once, and publish {_WHOLE_STATE}."
        )
    return "Add the missing tensors to the state, or build the module as it was when saved."


def left_on_meta(names: Sequence[str], own: Mapping[str, Any]) -> ValueError:
    if hollow := [name for name in names if name in own]:
        return ValueError(
            f"The state has no values for {_listed(hollow)}: its own tensors are on the meta "
            "device. Take it from a module that has been loaded."
        )
    others = f" So are {_listed(names[1:])}." if names[1:] else ""
    return ValueError(
        f"The buffer {names[0]!r} is still on the meta device, since a state_dict leaves out "
        f"non-persistent ones.{others} Publish {_WHOLE_STATE}, or add each to the state by name."
    )


def left_behind(names: Sequence[str]) -> str:
    return (
        f"No state can replace {_listed(names)}: a tensor that is neither a parameter nor a buffer "
        "stays on the meta device, or keeps the old weights. Register each as a buffer, or set it "
        "after loading."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else ""
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more
