"""What `from_pretrained` does between a checkpoint and a model of the transformers library.

Such a model is known by its attributes, so the library is never imported.
"""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from hal.tree.arrays import is_torch

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def is_pretrained(module: Any) -> bool:
    return isinstance(getattr(type(module), "base_model_prefix", None), str)


def names_for(module: Any, keys: Collection[Any], own: Collection[str]) -> dict[str, str]:
    """The module's name for each key that it has under another, and that no other key claims."""
    prefix = f"{module.base_model_prefix}." if is_pretrained(module) else ""
    names: dict[str, str] = {}
    taken = set(keys)
    for key in keys:
        if isinstance(key, str) and key not in own:
            modern = re.sub(r"LayerNorm\.(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], key)
            for name in (modern, prefix + modern, modern.removeprefix(prefix)):
                if name in own and name not in taken:
                    names[key] = name
                    taken.add(name)
                    break
    return names


def needless(module: Any, unexpected: Iterable[str], renamed: dict[str, str]) -> set[str]:
    """Those keys that the model declares obsolete, and for a base model those of a task's head."""
    if not is_pretrained(module):
        return set()
    declared = (
        getattr(each, "_keys_to_ignore_on_load_unexpected", ()) for each in module.modules()
    )
    patterns = {pattern for patterns in declared for pattern in patterns or ()}
    # Each layer once stored these buffers, and a model now computes them.
    patterns |= {r"rotary_emb\.inv_freq$", r"attn\.masked_bias$"}
    prefix = f"{module.base_model_prefix}."
    if any(key.startswith(prefix) and not name.startswith(prefix) for key, name in renamed.items()):
        patterns.add(f"^(?!{re.escape(prefix)})")
    return {key for key in unexpected if any(re.search(pattern, key) for pattern in patterns)}


def untie(module: Any, name: str, twin: str) -> bool:
    """A checkpoint outranks its configuration, as flan-t5's must. False if the tie has to stay."""
    first, second = (module.get_submodule(each.rpartition(".")[0]) for each in (name, twin))
    if not is_pretrained(module) or first is second:
        return False
    getattr(module, "all_tied_weights_keys", {}).pop(name, None)
    return True


def computed_buffers(module: Any, wanted: Collection[str], torch: Any) -> dict[str, Any]:
    """Make those of the wanted non-persistent buffers that a model knows how to, on the CPU."""
    made: dict[str, Any] = {}
    for path, layer, model in _layers(module, "", None):
        names = [name for name, _ in layer.named_buffers(recurse=False) if path + name in wanted]
        if not names or model is None:
            continue
        # It initializes the layer's weights too, which must therefore have no values to lose.
        if all(each.is_meta for each in layer.state_dict().values() if is_torch(each)):
            with contextlib.suppress(Exception):  # they are then reported as still on meta
                first, second = (_initialized(layer, model, names, fill, torch) for fill in (0, 1))
                # What depends on the fill was not written, or is random.
                made |= {path + n: first[n] for n in first if first[n].equal(second[n])}
    return made


def _layers(layer: Any, path: str, model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each with the prefix of its names, and the innermost model that it is part of."""
    model = layer if is_pretrained(layer) else model
    yield path, layer, model
    for name, child in layer.named_children():
        yield from _layers(child, f"{path}{name}.", model)


def _initialized(layer: Any, model: Any, names: list[str], fill: int, torch: Any) -> dict[str, Any]:
    twin = copy.copy(layer)
    # Left shared, this dict would put the filled buffers into the layer itself.
    twin._buffers = dict(layer._buffers)  # noqa: SLF001
    with torch.device("cpu"), torch.no_grad():
        for name in names:
            setattr(twin, name, torch.full_like(getattr(layer, name), fill, device="cpu"))
        model._init_weights(twin)  # noqa: SLF001 (the hook that each model implements)
    return {name: buffer for name in names if not (buffer := getattr(twin, name)).is_meta}
